"""Measures an interactive tenant beside a batch that saturates real vLLM engines in paced mode.

    benchmarks/run tenants
    benchmarks/run tenants --paced batch_tokens=2048 -- --scheduling-policy priority

The runs are each tenant alone, and then both: with the interactive one at a better priority,
with a target as well, at the same priority, and with one key for both. Arguments after `--` go to
every `vllm serve`. Exits 1 if a request failed.
"""

import asyncio
import contextlib
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from random import Random

import aiohttp
from compare import REQUEST_SECONDS
from figures import Column, Result, print_results, print_setup, publish, spread
from paced.client import Client
from paced.fleet import Fleet, fleet_running, parse_with_engine_options
from paced.workloads import RandomPrompts, Request
from rig import Ports, free_ports, parser_for, prepare, proxy_running, scratch_directory

TENANTS = {"batch": 1, "urgent": 0, "equal": 1}  # With their priorities. A name is its key too.
# The interactive tenant's key, and whether the batch runs.
RUNS = {
    "interactive alone": ("urgent", False),
    "batch alone": (None, True),
    "better priority": ("urgent", True),
    "target": ("urgent", True),
    "same priority": ("equal", True),
    "one key": ("batch", True),
}
BATCH = RandomPrompts(input=4096, output=64, concurrency=64, count=1e9)
INTERACTIVE = RandomPrompts(input=1024, output=64, concurrency=1, count=1e9, seed=2)
COLUMNS: list[Column] = [
    ("interactive TTFT p50 s", "ttft_s.p50", 1), ("p99", "ttft_s.p99", 1),
    ("requests", "requests", 1), ("prompt tokens/s, all", "tokens_per_s", 1),
]  # fmt: skip


async def interact(client: Client, requests: Iterator[Request], rate: float, end: float) -> None:
    rng = Random(1)
    async with asyncio.TaskGroup() as group:
        while time.monotonic() < end:
            group.create_task(client.send(next(requests)))
            await asyncio.sleep(rng.expovariate(rate))


async def drive(fleet: Fleet, port: int, run: str, opts: Namespace) -> Result:
    key, has_batch = RUNS[run]
    async with contextlib.AsyncExitStack() as stack:

        async def client_with(key: str | None) -> Client:
            http = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, force_close=True),
                timeout=aiohttp.ClientTimeout(total=REQUEST_SECONDS),
                headers={"Authorization": f"Bearer {key}"},
            )
            return Client(await stack.enter_async_context(http), port)

        batch, interactive = await client_with("batch"), await client_with(key)
        warm_up = opts.warm_up if has_batch else 0
        end = time.monotonic() + warm_up + opts.seconds
        async with asyncio.TaskGroup() as group:
            if has_batch:
                bulk = BATCH.requests(fleet.setting)
                group.create_task(batch.saturate(bulk, BATCH.concurrency, end))
            await asyncio.sleep(warm_up)
            before, start = fleet.totals("prefill")["prompt_tokens"], time.monotonic()
            if key:
                requests = INTERACTIVE.requests(fleet.setting)
                group.create_task(interact(interactive, requests, opts.rate, end))
            await asyncio.sleep(end - time.monotonic())
            tokens = fleet.totals("prefill")["prompt_tokens"] - before
            seconds = time.monotonic() - start
    return {
        "ttft_s": spread(reply.ttft_s for reply in interactive.replies),
        "requests": len(interactive.replies),
        "tokens_per_s": tokens / fleet.setting.pace.size / seconds,
        "failed": batch.errors.total() + interactive.errors.total(),
    }


def measure(fleet: Fleet, ports: Ports, run: str, opts: Namespace) -> Result:
    fleet.reset_caches()
    tables = (
        f'[[tenant]]\nname = "{name}"\nkey = "{name}"\npriority = {priority}\n'
        + (
            f"target_ttft_ms = {opts.target_ttft_ms}\n"
            if (run, name) == ("target", "urgent")
            else ""
        )
        for name, priority in TENANTS.items()
    )
    (fleet.state / "tenants.toml").write_text("".join(tables))
    with proxy_running("ours", ports, fleet.state, opts) as proxy:
        fleet.wait_until_used_by(proxy)
        return asyncio.run(drive(fleet, ports.http, run, opts))


def options() -> Namespace:
    parser = parser_for(__doc__, base_port=27000, mocks=False)
    add = parser.add_argument
    add("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    add("--seconds", type=float, default=60, help="measured in each run")
    add("--warm-up", type=float, default=12, help="seconds for the batch to fill the fleet")
    add("--rate", type=float, default=2, help="interactive requests a second")
    add("--target-ttft-ms", type=int, default=1000, help="the interactive tenant's, in one run")
    add("--prefills", type=int, default=2)
    add("--decodes", type=int, default=1)
    return parse_with_engine_options(parser)


def main() -> int:
    opts = options()
    prepare(opts, ["ours"])
    ports = next(free_ports(opts.base_port, 0, 0))
    with scratch_directory() as state, fleet_running(ports, state, opts) as fleet:
        opts.flags = [*opts.flags, "--config", state / "tenants.toml"]
        # Every pair makes its handshake before anything is measured.
        greeting = Namespace(**vars(opts) | {"seconds": 2, "rate": 8})
        measure(fleet, ports, "interactive alone", greeting)
        runs = {run: measure(fleet, ports, run, opts) for run in opts.runs}
    setup = {"mode": opts.mode, "paced": str(opts.pace), "vllm": " ".join(opts.vllm_args)}

    def report() -> None:
        print_results("run", COLUMNS, list(runs.items()))
        print_setup(setup)

    publish({"setup": setup, "runs": runs}, report, opts.json)
    return int(any(run["failed"] for run in runs.values()))


if __name__ == "__main__":
    sys.exit(main())
