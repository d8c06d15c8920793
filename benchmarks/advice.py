"""Follows the advice of `moriio-proxy report` on real vLLM engines in paced mode.

    benchmarks/run advice
    benchmarks/run advice --cases prefill decode --mode WRITE

Each case drains a larger fleet down to a layout, keeps a fixed number of requests in flight, and
reads the report. Then it does the same on the layout that the report suggested. Exits 1 if a
request failed, the report named the wrong side, or the gain is over 20% from its forecast.
"""

import asyncio
import json
import subprocess
import sys
import time
from argparse import Namespace
from typing import NamedTuple

import aiohttp
from compare import REQUEST_SECONDS
from figures import Column, Result, print_results, print_setup, publish
from paced.client import Client
from paced.fleet import Fleet, fleet_running, parse_with_engine_options
from paced.workloads import RandomPrompts
from rig import (
    HOST,
    Ports,
    free_ports,
    parser_for,
    prepare,
    proxy_running,
    scratch_directory,
)

TOLERANCE = 0.2


class Layout(NamedTuple):
    prefills: int
    decodes: int

    def __str__(self) -> str:
        return f"{self.prefills}P{self.decodes}D"


class Case(NamedTuple):
    limit: str
    layout: Layout
    load: RandomPrompts


CASES = {
    "prefill": Case("prefill", Layout(2, 2), RandomPrompts(8192, 128, 32, count=1e9)),
    "prefill-1k-out": Case("prefill", Layout(1, 2), RandomPrompts(8192, 1024, 24, count=1e9)),
    "decode": Case("decode", Layout(3, 1), RandomPrompts(2048, 1024, 160, count=1e9)),
    "idle": Case("neither", Layout(2, 2), RandomPrompts(1024, 256, 2, count=1e9)),
}
COLUMNS: list[Column] = [
    ("prefill full %", "report.prefill.full", 100), ("decode full %", "report.decode.full", 100),
    ("forecast gain", "report.advice.gain", 1), ("measured gain", "gain", 1),
]  # fmt: skip


async def drive(fleet: Fleet, port: int, load: RandomPrompts, opts: Namespace) -> Result:
    """Counts generated tokens, since long requests end in waves."""
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=REQUEST_SECONDS)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
        client, end = Client(http, port), time.monotonic() + opts.warm_up + opts.seconds
        async with asyncio.TaskGroup() as group:
            group.create_task(client.saturate(load.requests(fleet.setting), load.concurrency, end))
            await asyncio.sleep(opts.warm_up)
            before, start = fleet.steps("decode")["sequences"], time.monotonic()
            await asyncio.sleep(end - start)
            rate = (fleet.steps("decode")["sequences"] - before) / (time.monotonic() - start)
    return {"tokens_per_s": rate, "failed": client.errors.total()}


def measure(fleet: Fleet, ports: Ports, case: Case, opts: Namespace) -> Result:
    fleet.reset_caches()
    with proxy_running("ours", ports, fleet.state, opts) as proxy:
        fleet.wait_until_used_by(proxy)
        fleet.drain_down_to(*case.layout, ports.http)
        run = asyncio.run(drive(fleet, ports.http, case.load, opts))
        command = [opts.ours, "report", "--url", f"{HOST}:{ports.http}"]
        subprocess.run(command, stdout=sys.stderr, check=True)
        return run | {"report": json.loads(subprocess.check_output([*command, "--json"]))}


def follow(fleet: Fleet, ports: Ports, case: Case, opts: Namespace) -> Result:
    run = measure(fleet, ports, case, opts)
    advice = run["report"]["advice"]
    run |= {"advised": None, "gain": None, "holds": advice["limit"] == case.limit}
    if advice["gain"] is None:
        return run | {"holds": run["holds"] and case.limit == "neither"}
    advised = Layout(advice["prefills"], advice["decodes"])
    if advised.prefills > opts.prefills or advised.decodes > opts.decodes:
        sys.exit(f"cannot try {advised}: raise --prefills or --decodes")
    after = measure(fleet, ports, case._replace(layout=advised), opts)
    gain = after["tokens_per_s"] / run["tokens_per_s"]
    return run | {
        "advised": str(advised),
        "after": after,
        "gain": gain,
        "holds": run["holds"] and abs(gain / advice["gain"] - 1) <= TOLERANCE,
        "failed": run["failed"] + after["failed"],
    }


def options() -> Namespace:
    parser = parser_for(__doc__, base_port=27000, mocks=False)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--seconds", type=float, default=30, help="measured in each run")
    add("--warm-up", type=float, default=12, help="seconds for the requests to fill the fleet")
    add("--prefills", type=int, default=3, help="the most that a layout can have")
    add("--decodes", type=int, default=2)
    return parse_with_engine_options(parser)


def main() -> int:
    opts = options()
    prepare(opts, ["ours"])
    ports = next(free_ports(opts.base_port, 0, 0))
    with scratch_directory() as state, fleet_running(ports, state, opts) as fleet:
        # Every pair makes its handshake before anything is measured.
        whole = Case(
            "neither", Layout(opts.prefills, opts.decodes), RandomPrompts(512, 16, 16, 1e9)
        )
        measure(fleet, ports, whole, Namespace(**vars(opts) | {"warm_up": 0, "seconds": 4}))
        runs = {name: follow(fleet, ports, CASES[name], opts) for name in opts.cases}
    setup = {"mode": opts.mode, "paced": str(opts.pace)}

    def title(name: str, run: Result) -> str:
        return (
            f"{name}: {run['report']['advice']['limit']}, {CASES[name].layout} -> {run['advised']}"
        )

    def report() -> None:
        print_results("case", COLUMNS, [(title(name, run), run) for name, run in runs.items()])
        print_setup(setup)

    publish({"setup": setup, "runs": runs}, report, opts.json)
    return int(any(run["failed"] or not run["holds"] for run in runs.values()))


if __name__ == "__main__":
    sys.exit(main())
