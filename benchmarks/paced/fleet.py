"""Starts the rig's engines in paced mode, and reads what they have done."""

import contextlib
import json
import os
import re
import signal
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import up
from huggingface_hub import hf_hub_download
from pace import Pace
from rig import HOST, Ports, Proxy, counter, fetch, running, wait_for

from .workloads import QUARTER, Setting

PING_SECONDS = 3
# The columns of a line in `<instance>.steps`.
STEP = ("seconds", "prompt_tokens", "sequences", "kv_tokens", "stalled")
ENGINE_FLAGS = (
    "--enable-scale-out",  # vllm-router's cache_aware needs /render.
    "--stream-interval=16",  # Streaming each token would cost the most CPU.
    "--disable-uvicorn-access-log",
)


@dataclass(frozen=True)
class Fleet:
    setting: Setting
    state: Path
    ports: dict[str, int]  # By instance name.

    def reset_caches(self) -> None:
        for name, port in self.ports.items():
            for _ in range(90):  # It is refused until all blocks are free.
                if json.loads(fetch(port, "/reset_prefix_cache", "{}") or "{}").get("success"):
                    break
                time.sleep(1)
            else:
                sys.exit(f"{name} is down, or still holds blocks")

    def wait_until_used_by(self, proxy: Proxy) -> None:
        """Ours first checks each pair, as it would long before a real fleet's first client."""
        time.sleep(PING_SECONDS + 1)
        last_busy = time.monotonic()

        def is_quiet() -> bool:
            nonlocal last_busy
            if proxy.total("rank_requests"):
                last_busy = time.monotonic()
            return time.monotonic() > last_busy + 1

        wait_for("the first checks", is_quiet, proxy.process, proxy.log, 0.1, seconds=300)

    def drain_down_to(self, prefills: int, decodes: int, proxy_port: int) -> None:
        for role, count in (("prefill", prefills), ("decode", decodes)):
            for name in [name for name in self.ports if name.startswith(role)][count:]:
                if fetch(proxy_port, f"/workers/{HOST}:{self.ports[name]}/drain", "{}") is None:
                    sys.exit(f"cannot drain {name}")

    def files(self, role: str, suffix: str) -> str:
        paths = (self.state / f"{name}.{suffix}" for name in self.ports if name.startswith(role))
        return "".join(path.read_text(errors="replace") for path in paths)

    def steps(self, role: str) -> dict[str, float]:
        """The sums of all the steps of one role's instances."""
        steps = [line.split() for line in self.files(role, "steps").splitlines()]
        sums = {name: sum(float(step[at]) for step in steps) for at, name in enumerate(STEP)}
        return sums | {"steps": len(steps)}

    def totals(self, role: str) -> dict[str, float]:
        """What the instances of one role have done since they started."""
        ports = (port for name, port in self.ports.items() if name.startswith(role))
        metrics = "".join(fetch(port, "/metrics") or "" for port in ports)
        return self.steps(role) | {
            "hits": counter(metrics, "prefix_cache_hits"),
            "queries": counter(metrics, "prefix_cache_queries"),
            "preemptions": counter(metrics, "num_preemptions"),
            "expired": sum(map(int, re.findall(r"Reaped (\d+) deferred", self.files(role, "log")))),
        }


def one_token_words(model: str) -> list[str]:
    tokenizer = json.loads(Path(hf_hub_download(model, "tokenizer.json")).read_text())
    tokens = (token for token in tokenizer["model"]["vocab"] if re.fullmatch("Ġ[A-Za-z]+", token))
    return sorted((" " + token[1:] for token in tokens), key=len)


def parse_with_engine_options(parser: ArgumentParser) -> Namespace:
    """Adds the pace and vLLM's arguments, which `fleet_running` reads."""
    names = ", ".join(vars(Pace()))
    parser.add_argument("--paced", default="", metavar="NAME=NUMBER,...", help=f"any of {names}")
    parser.add_argument("vllm_args", nargs="*")
    opts = parser.parse_args()
    opts.pace = Pace.parse(opts.paced, QUARTER)
    return opts


@contextlib.contextmanager
def fleet_running(ports: Ports, state: Path, opts: Namespace) -> Iterator[Fleet]:
    argv = [
        sys.executable, up.__file__, "--venv", sys.prefix, "--state", state,
        "--paced", opts.pace, "--mode", opts.mode.lower(),
        "--prefill", opts.prefills, "--decode", opts.decodes,
        "--discovery-port", ports.discovery, "--base-port", ports.fleet,
        "--", *ENGINE_FLAGS, *opts.vllm_args,
    ]  # fmt: skip
    env = os.environ | {"VLLM_SERVER_DEV_MODE": "1"}  # For /reset_prefix_cache.
    log = state / "up.log"

    def announced() -> list[str]:
        return re.findall(r'^(\{"mode".*)\n', log.read_text(errors="replace"), re.M)

    with running(argv, log, env, stop=signal.SIGTERM) as process:
        wait_for("the engines", announced, process, log, 0.5, seconds=660)
        facts = json.loads(announced()[0])
        setting = Setting(facts["model"], one_token_words(facts["model"]), opts.pace, opts.prefills)
        instances = facts["prefill"] + facts["decode"]
        yield Fleet(setting, state, {one["name"]: one["port"] for one in instances})
