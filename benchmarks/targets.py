"""Measures latency targets on real vLLM engines in paced mode.

    benchmarks/run targets
    benchmarks/run targets --cases lend-decodes lend-prefills --mode WRITE

A "lend" case runs one load through a proxy with no targets, and through one that has them. A "fit"
case reads what `report` says would fit, and then sends requests at rates around that. Exits 1 if a
request failed, targets lowered the good requests, or a forecast is over 15% from the sweep's peak.
"""

import asyncio
import json
import math
import subprocess
import sys
import time
from argparse import Namespace
from dataclasses import replace
from random import Random
from typing import NamedTuple

import aiohttp
from compare import REQUEST_SECONDS
from figures import Column, Result, print_results, print_setup, publish
from paced.client import Client
from paced.fleet import Fleet, fleet_running, parse_with_engine_options
from paced.workloads import RandomPrompts
from rig import HOST, Ports, free_ports, parser_for, prepare, proxy_running, scratch_directory

TOLERANCE = 0.15
STEP, MOST_RUNS = 0.15, 8  # Of a sweep, as a share of the forecast.


class Case(NamedTuple):
    prefills: int
    decodes: int
    input: int
    output: int
    # So many in flight, or else so many a minute at random times.
    users: int = 0
    rate: float = 0
    ttft_ms: int = 2000
    tpot_ms: int = 50

    def flags(self) -> list[str]:
        return [f"--target-ttft-ms={self.ttft_ms}", f"--target-tpot-ms={self.tpot_ms}"]


CASES = {
    "lend-decodes": Case(1, 2, 4096, 1024, users=36),
    "lend-prefills": Case(2, 1, 1024, 1024, users=240),
    "fit-prefill": Case(2, 2, 8192, 128, users=16),
    "fit-half-load": Case(1, 2, 4096, 256, rate=85),
    "fit-kv": Case(2, 1, 1024, 1024, users=110),
    "fit-tpot": Case(2, 1, 1024, 512, rate=400, tpot_ms=25),
}
COLUMNS: list[Column] = [
    ("good/min", "good", 1), ("with targets", "with_targets", 1),
    ("forecast", "forecast", 1), ("peak of the sweep", "peak", 1),
]  # fmt: skip


async def drive(fleet: Fleet, port: int, case: Case, opts: Namespace) -> Result:
    """Counts the requests that are sent after the warm-up."""
    requests = RandomPrompts(case.input, case.output, case.users, 1e9).requests(fleet.setting)
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=REQUEST_SECONDS)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
        client, start, rng = Client(http, port), time.monotonic() + opts.warm_up, Random(1)
        if case.users:
            await client.saturate(requests, case.users, start + opts.seconds)
        else:
            # Poisson arrivals, given their number. That leaves out the noise of the count.
            times = [
                began + rng.uniform(0, seconds)
                for began, seconds in ((0, opts.warm_up), (opts.warm_up, opts.seconds))
                for _ in range(round(case.rate * seconds / 60))
            ]
            await client.send_all([replace(next(requests), at=at) for at in times], math.inf)
    good = sum(
        x.sent >= start and 1e3 * x.ttft_s <= case.ttft_ms and x.tpot_ms <= case.tpot_ms
        for x in client.replies
    )
    return {"good": 60 * good / opts.seconds, "failed": client.errors.total()}


def measure(
    fleet: Fleet, ports: Ports, case: Case, opts: Namespace, has_targets: bool = False
) -> Result:
    fleet.reset_caches()
    flags = [*opts.flags, *(case.flags() if has_targets else [])]
    with proxy_running(
        "ours", ports, fleet.state, Namespace(**vars(opts) | {"flags": flags})
    ) as proxy:
        fleet.wait_until_used_by(proxy)
        fleet.drain_down_to(case.prefills, case.decodes, ports.http)
        run = asyncio.run(drive(fleet, ports.http, case, opts))
        command = [opts.ours, "report", "--url", f"{HOST}:{ports.http}", *case.flags()]
        print(f"\n{case}: {run}\n{subprocess.check_output(command, text=True)}", file=sys.stderr)
        return run | {"report": json.loads(subprocess.check_output([*command, "--json"]))}


def lend(fleet: Fleet, ports: Ports, case: Case, opts: Namespace) -> Result:
    without, told = (measure(fleet, ports, case, opts, x) for x in (False, True))
    return without | {
        "with_targets": told["good"],
        "holds": told["good"] >= without["good"],
        "failed": without["failed"] + told["failed"],
    }


def fit(fleet: Fleet, ports: Ports, case: Case, opts: Namespace) -> Result:
    # At half load, a run of the usual length has too few requests for a forecast.
    read = measure(fleet, ports, case, Namespace(**vars(opts) | {"seconds": 2 * opts.seconds}))
    forecast = read["report"]["capacity"]["now"]

    def at(step: int) -> Result:
        rate = round((1 + step * STEP) * forecast)
        return measure(fleet, ports, case._replace(users=0, rate=rate), opts)

    # It goes on until the best rate has a worse one on each side.
    sweep = {0: at(0)}
    while len(sweep) < MOST_RUNS:
        best = max(sweep, key=lambda step: sweep[step]["good"])
        untried = [x for x in (best - 1, best + 1) if x not in sweep and x * STEP > -1]
        if not untried:
            break
        sweep[untried[0]] = at(untried[0])
    peak = max(run["good"] for run in sweep.values())
    return read | {
        "forecast": forecast,
        "peak": peak,
        "holds": abs(forecast - peak) <= TOLERANCE * peak,
        "failed": sum(run["failed"] for run in (read, *sweep.values())),
    }


def options() -> Namespace:
    parser = parser_for(__doc__, base_port=27000, mocks=False)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--seconds", type=float, default=25, help="measured in each run")
    add("--warm-up", type=float, default=10, help="seconds for the requests to fill the fleet")
    parser.set_defaults(prefills=2, decodes=2)
    return parse_with_engine_options(parser)


def main() -> int:
    opts = options()
    prepare(opts, ["ours"])
    ports = next(free_ports(opts.base_port, 0, 0))
    with scratch_directory() as state, fleet_running(ports, state, opts) as fleet:
        # Every pair makes its handshake before anything is measured.
        greeting = Namespace(**vars(opts) | {"warm_up": 0, "seconds": 3})
        measure(fleet, ports, Case(2, 2, 512, 16, users=16), greeting)
        runs = {
            name: (lend if name.startswith("lend") else fit)(fleet, ports, CASES[name], opts)
            for name in opts.cases
        }
    setup = {"mode": opts.mode, "paced": str(opts.pace)}

    def report() -> None:
        print_results("case", COLUMNS, list(runs.items()))
        print_setup(setup)

    publish({"setup": setup, "runs": runs}, report, opts.json)
    return int(any(run["failed"] or not run["holds"] for run in runs.values()))


if __name__ == "__main__":
    sys.exit(main())
