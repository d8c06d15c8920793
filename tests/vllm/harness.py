"""Starts the proxy and real engines, and talks to them."""

import contextlib
import json
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import requests

RIG = Path(__file__).parent / "rig"
VENV = Path(os.environ["RIG_VENV"])
PROXY = os.environ["RIG_PROXY"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TIMEOUT = 300
ENGINE_FLAGS = [
    "--enable-prompt-tokens-details",
    "--enable-tokenizer-info-endpoint",
    "--enable-scale-out",
    "--enable-auto-tool-choice",
    "--tool-call-parser=hermes",
]
NAMES = ["Gizmo", "Biscuit", "Pepper", "Mango", "Ziggy", "Waffles", "Pickle", "Nacho", "Olive"]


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
    def __init__(self, port, model=MODEL, pid=None):
        self.port, self.model, self.pid = port, model, pid
        self.url = f"http://127.0.0.1:{port}"

    def get(self, path):
        return requests.get(self.url + path, timeout=TIMEOUT)

    def post(self, path, **body):
        return requests.post(self.url + path, json={"model": self.model} | body, timeout=TIMEOUT)

    def complete(self, **body):
        return self.post("/v1/completions", **{"temperature": 0, "max_tokens": 6} | body)

    def metric(self, name):
        found = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self.get("/metrics").text, re.MULTILINE)
        assert found, f"no {name}"
        return sum(map(float, found))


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
def engines(state, base_port, *flags):
    argv = [sys.executable, RIG / "up.py", "--venv", VENV, "--state", state]
    argv += ["--base-port", base_port, "--timeout", 1200, *flags, "--", *ENGINE_FLAGS]
    environment = os.environ | {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "VLLM_SERVER_DEV_MODE": "1"}
    with running(argv, stdout=subprocess.PIPE, env=environment) as rig:
        line = rig.stdout.readline()
        assert line, f"the engines did not start; see {state}"
        facts = json.loads(line)
        yield {
            role: [Server(engine["port"], facts["model"], engine["pid"]) for engine in facts[role]]
            for role in ("prefill", "decode", "reference")
        }


class Fleet(Server):
    """The proxy, with its engines."""

    def __init__(self, port, mode, state, started):
        super().__init__(port, started["decode"][0].model)
        self.mode, self.state = mode, state
        self.prefills, self.decodes = started["prefill"], started["decode"]
        self.references = started["reference"]

    def moved(self):
        """The KV bytes that have been copied between engines."""
        return sum(int(file.read_text() or 0) for file in self.state.glob("*.moved"))

    def cli(self, *args):
        argv = [PROXY, *args, "--url", self.url]
        return subprocess.run(argv, capture_output=True, text=True, timeout=1200, check=False)

    def assert_no_blocks_held(self):
        def is_empty(engine):
            # An idle engine takes no step, and so neither frees blocks nor updates its gauges.
            assert engine.complete(prompt="a", max_tokens=1).status_code == 200
            return engine.metric("vllm:kv_cache_usage_perc") == 0

        eventually("the proxy is idle", lambda: self.metric("moriio_proxy_rank_requests") == 0)
        for engine in self.prefills + self.decodes:
            eventually(f"{engine.port} holds no blocks", lambda engine=engine: is_empty(engine))


@contextlib.contextmanager
def fleet(state, mode, *flags, port=21000):
    log = state / "proxy.log"
    argv = [PROXY, "--host=127.0.0.1", f"--port={port}", f"--service-discovery-port={port + 1}"]
    # Far longer than any test, so that only a real release frees a block.
    argv += ["--access-log", "--defer-timeout-secs=3600"]
    flags += ("--extra-config", '{"defer_timeout": 3600}')
    with (
        log.open("w") as output,
        running(argv, stdout=output),
        engines(state, port + 100, "--mode", mode, "--discovery-port", port + 1, *flags) as started,
    ):
        count = len(started["prefill"] + started["decode"])
        eventually("all register", lambda: log.read_text().count("Registered ") == count)
        yield Fleet(port, mode, state, started)
