"""Starts the proxy and real engines, and talks to them."""

import collections
import contextlib
import itertools
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
import requests

RIG = Path(__file__).parent / "rig"
VENV = Path(os.environ["RIG_VENV"])
PROXY = os.environ["RIG_PROXY"]
NEWEST = os.environ["RIG_NEWEST"]
RELEASES = sorted(set(os.environ["RIG_RELEASES"].split()))
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 1024
TIMEOUT = 300
# Far longer than any test, so that only a real release frees a block.
DEFER_TIMEOUT = 3600
USAGE = {"stream": True, "stream_options": {"include_usage": True}}
BOTH_WAYS = pytest.mark.parametrize("how", [{}, USAGE], ids=["whole", "stream"])
ENGINE_FLAGS = [
    "--enable-prompt-tokens-details",
    "--enable-tokenizer-info-endpoint",
    "--enable-auto-tool-choice",
    "--tool-call-parser=hermes",
]
NAMES = ["Gizmo", "Biscuit", "Pepper", "Mango", "Ziggy", "Waffles", "Pickle", "Nacho", "Olive"]


def minor(release):
    return int(release.split(".")[1])


def is_newest(minor_version, _mode):
    return minor_version == minor(NEWEST)


def story(filler=1):
    """A prompt with a new beginning and a new answer, so that no cache hides a lost transfer."""
    padding = "Every morning she buys sunflower seeds and reads the paper while the kettle boils. "
    return (
        f"Note {random.randrange(10**9)}. Anna keeps a green parrot named {random.choice(NAMES)} "
        f"in her kitchen. {padding * filler}The name of Anna's parrot is"
    )


def eventually(what, condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)


class Server:
    def __init__(self, port, model):
        self.port, self.model = port, model
        self.url = f"http://127.0.0.1:{port}"

    def get(self, path):
        return requests.get(self.url + path, timeout=TIMEOUT)

    def post(self, path, **body):
        return requests.post(self.url + path, json={"model": self.model} | body, timeout=TIMEOUT)

    def complete(self, **body):
        return self.post("/v1/completions", **{"temperature": 0, "max_tokens": 6} | body)

    def chat(self, **body):
        return self.post("/v1/chat/completions", **{"temperature": 0, "max_tokens": 6} | body)

    def metric(self, name):
        """The sum of a metric's series. The name may end in the labels of one."""
        found = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self.get("/metrics").text, re.MULTILINE)
        assert found, f"no {name}"
        return sum(map(float, found))


class Engine(Server):
    def __init__(self, facts, model, state, rig):
        super().__init__(facts["port"], model)
        self.name, self.rig = facts["name"], rig
        self.address, self.log = f"127.0.0.1:{self.port}", state / f"{self.name}.log"
        self.note_process(facts)

    def note_process(self, facts):
        self.pid, self.node_pids = facts["pid"], facts["node_pids"]
        self.kv_ports = facts.get("handshake_port"), facts.get("notify_port")

    def restart(self, *, new_handshake_port):
        """Kills it if it still runs, and returns when its next life answers."""
        option = "new-handshake-port" if new_handshake_port else ""
        print("restart", self.name, option, file=self.rig.stdin, flush=True)
        self.note_process(json.loads(self.rig.stdout.readline()))
        eventually(f"{self.name} has started", self.is_alive)

    def core_pid(self):
        """The process that schedules and runs the model, apart from the API server."""
        return int(re.findall(r"\(EngineCore\w* pid=(\d+)\)", self.log.read_text())[-1])

    def is_alive(self):
        try:
            return self.get("/health").status_code == 200
        except requests.ConnectionError:
            return False

    def blocks_in_use(self):
        total = int(re.search(r'num_gpu_blocks="(\d+)"', self.get("/metrics").text)[1])
        return round(self.metric("vllm:kv_cache_usage_perc") * total)


def send_legs(prefill, decode, *, named, **body):
    """Does a router's work by hand, as 0.20 to 0.22 need it, and returns decode's reply.

    The id is always in the header. `named` puts it in the body too.
    """
    nonce = uuid.uuid4().hex

    def send(engine, second_slot, params, **limits):
        first, second = (
            "host:127.0.0.1,handshake:{},notify:{}".format(*side.kv_ports)
            for side in (prefill, second_slot)
        )
        name = f"___prefill_addr_{first}___decode_addr_{second}_{nonce}"
        leg = {"model": MODEL, "kv_transfer_params": params} | body | limits
        leg |= {"request_id": name} if named else {}
        url = f"{engine.url}/v1/completions"
        return requests.post(url, json=leg, headers={"X-Request-Id": name}, timeout=TIMEOUT)

    params = {"do_remote_decode": True, "transfer_id": f"tx-{nonce}"}
    params |= {"remote_engine_id": None, "remote_block_ids": None}
    [reply] = chunks(send(prefill, decode, params, max_tokens=1, ignore_eos=True))
    # WRITE decode looks for its prefill in the second slot, and READ decode ignores that slot.
    return send(decode, prefill, reply["kv_transfer_params"])


def chunks(reply):
    assert reply.status_code == 200, reply.text
    if reply.headers["content-type"].startswith("application/json"):
        return [reply.json()]
    data = [line[6:] for line in reply.text.split("\n") if line.startswith("data: ")]
    assert data.count("[DONE]") == 1 and data[-1] == "[DONE]"
    return [json.loads(event) for event in data[:-1]]


def outcome(reply):
    """Each choice's output and finish reason, and the token counts."""
    choices, usage = {}, None
    for chunk in chunks(reply):
        for choice in chunk["choices"]:
            message = choice.get("message") or choice.get("delta") or {}
            text = choice.get("text") or message.get("content") or ""
            text += "".join(f"{token} " for token in choice.get("token_ids") or [])
            before, _ = choices.get(choice["index"], ("", None))
            choices[choice["index"]] = (before + text, choice["finish_reason"])
        usage = chunk.get("usage") or usage
    return choices, usage and [usage[f"{k}_tokens"] for k in ("prompt", "completion", "total")]


@contextlib.contextmanager
def running(argv, **options):
    with subprocess.Popen([str(word) for word in argv], text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def engines(state, release, base_port, *flags):
    argv = [sys.executable, RIG / "up.py", "--venv", VENV, "--state", state]
    if release != NEWEST:
        argv += ["--overlay", VENV.with_name(f"vllm-{release}")]
    argv += ["--base-port", base_port, "--timeout", 1200, "--commands", *flags, "--", *ENGINE_FLAGS]
    if minor(release) >= 30:
        argv.append("--enable-scale-out")
    environment = os.environ | {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "VLLM_SERVER_DEV_MODE": "1"}
    with running(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as rig:
        line = rig.stdout.readline()
        assert line, f"the engines did not start; see {state}"
        facts = json.loads(line)
        started = {
            role: [Engine(engine, facts["model"], state, rig) for engine in facts[role]]
            for role in ("prefill", "decode", "reference")
        }
        for engine in itertools.chain(*started.values()):
            assert engine.get("/version").json()["version"] == release
        yield started


class Fleet(Server):
    """The proxy, with its engines."""

    def __init__(self, port, release, mode, state, started):
        super().__init__(port, started["decode"][0].model)
        self.minor, self.mode, self.state = minor(release), mode, state
        self.prefills, self.decodes = started["prefill"], started["decode"]
        self.references = started["reference"]
        self.prefill_serves_alone = mode == "read" or self.minor >= 28
        self.prefill_never_frees = mode == "read" and self.minor <= 22
        # Blocks that an engine has lost in a way that its release is known for.
        self.lost = collections.Counter()

    def moved(self):
        """The KV bytes that have been copied between engines."""
        return sum(int(file.read_text() or 0) for file in self.state.glob("*.moved"))

    @contextlib.contextmanager
    def corrupting(self, prefill, decode):
        """The pair's transfers succeed and copy nothing."""
        control = self.state / f"drop.{prefill.name}.{decode.name}"
        control.touch()
        try:
            yield
        finally:
            control.unlink()

    def cli(self, *args):
        argv = [PROXY, *args, "--url", self.url]
        return subprocess.run(argv, capture_output=True, text=True, timeout=1200, check=False)

    def held(self, engine):
        """An idle engine neither frees blocks nor updates its gauges, so this gives it a step."""
        if engine in self.prefills and self.mode == "write" and self.minor <= 22:
            # A plain request would hang it, and a prompt of one token would hang decode.
            # The leg's own block may still be counted.
            chunks(send_legs(engine, self.decodes[0], named=True, prompt="a b", max_tokens=1))
            return max(engine.blocks_in_use() - 1, 0)
        # Before 0.33 a decode cannot take a plain request, and is read as its last step left it.
        if engine in self.prefills or self.minor >= 33:
            chunks(engine.complete(prompt="a", max_tokens=1))
        return engine.blocks_in_use()

    def proved(self):
        """Returns once the first checks are over, whose requests a test would take for its own."""
        links = len(self.prefills) * len(self.decodes)
        # Each gets a short and a long one, but for a prefill that would keep the long one's blocks.
        first = links * (1 if self.prefill_never_frees else 2)
        eventually("all are checked", lambda: self.metric("moriio_proxy_checks_total") >= first)
        self.wait_until_idle()
        return self

    def wait_until_idle(self):
        eventually("the proxy is idle", lambda: self.metric("moriio_proxy_rank_requests") == 0)

    def assert_no_blocks_held(self, after_rejection=False):
        self.wait_until_idle()
        if after_rejection and self.minor <= 27:
            # If decode saw the leg, the proxy dares not release it: a second release is fatal.
            self.lost |= collections.Counter({x: self.held(x) for x in self.prefills})
        for engine in self.decodes + ([] if self.prefill_never_frees else self.prefills):
            eventually(
                f"{engine.port} holds no blocks",
                lambda engine=engine: self.held(engine) <= self.lost[engine],
            )

    def assert_unharmed(self, plain):
        """A request queues behind whatever would kill an engine, so this needs no wait."""
        prompt = story()
        assert outcome(self.complete(prompt=prompt)) == outcome(plain.complete(prompt=prompt))
        assert all(engine.is_alive() for engine in self.prefills + self.decodes)


def connected_engines(state, release, mode, port, *flags):
    """Engines that ping the proxy on `port`."""
    flags += ("--extra-config", json.dumps({"defer_timeout": DEFER_TIMEOUT}))
    flags += ("--mode", mode, "--discovery-port", port + 1)
    return engines(state, release, port + 100, *flags)


@contextlib.contextmanager
def proxy(log, port, *flags):
    argv = [PROXY, "--host=127.0.0.1", f"--port={port}", f"--service-discovery-port={port + 1}"]
    argv += ["--access-log", *flags]
    environment = os.environ | {"XDG_STATE_HOME": str(log.with_suffix(".state"))}
    with log.open("w") as output, running(argv, stdout=output, env=environment) as process:
        yield process


def wait_until_registered(log, started):
    count = len(started["prefill"] + started["decode"])
    eventually("all register", lambda: log.read_text().count("Registered ") == count)


@contextlib.contextmanager
def fleet(state, release, mode, *flags, port=21000):
    log = state / "proxy.log"
    with (
        proxy(log, port) as process,
        connected_engines(state, release, mode, port, *flags) as started,
    ):
        wait_until_registered(log, started)
        proved = Fleet(port, release, mode, state, started).proved()
        proved.reload = lambda: process.send_signal(signal.SIGHUP)
        yield proved
