"""Measures P/D proxies in turn, in front of real vLLM engines that sleep in place of a model.

    benchmarks/run compare --run agent ours ours-never vllm-router-hash
    benchmarks/run compare --run prefill --run prefill:output=1024,count=128 --run decode

Each run has a new proxy, empty prefix caches and the same requests. A proxy may end in :POLICY,
and may be named twice. "ours-never" never serves a turn on a decode alone. The first workload
chooses the fleet, and paced/workloads.py has the settings of each. Arguments after `--` go to
every `vllm serve`. Exits 1 if a request failed.
"""

import asyncio
import contextlib
import functools
import json
import math
import sys
import time
from argparse import Namespace
from collections.abc import Awaitable, Callable
from pathlib import Path

import aiohttp
from figures import Column, Result, print_results, print_setup, publish, spread, with_medians
from pace import Pace
from paced.client import Client
from paced.fleet import Fleet, fleet_running
from paced.workloads import RECIPES, Agents, RandomPrompts, Workload, recipe
from procfs import machine_busy
from rig import (
    POLICIES,
    Ports,
    fetch,
    free_ports,
    parser_for,
    prefix_decisions,
    prepare,
    program,
    proxy_running,
    scratch_directory,
)

REQUEST_SECONDS = 300
PROXIES = ("ours", "ours-never", *POLICIES)
USUAL_PROXIES = ["ours", "ours:round_robin", "vllm-router", "vllm-router:cache_aware"]
ROLES = ("prefill", "decode")
CLIENT: list[Column] = [
    ("req/s", "requests_per_s", 1), ("TTFT mean s", "ttft_s.mean", 1), ("p50", "ttft_s.p50", 1),
    ("p99", "ttft_s.p99", 1), ("TPOT mean ms", "tpot_ms.mean", 1), ("p99", "tpot_ms.p99", 1),
    ("on decode alone %", "alone", 100), ("machine cores", "machine_cores", 1),
]  # fmt: skip
FLEET: list[Column] = [
    ("hit %", "hit_rate", 100), ("fill %", "fill", 100), ("prefill busy %", "prefill_busy", 100),
    ("decode batch", "decode_batch", 1), ("computed on decode %", "computed_on_decode", 100),
    ("preempted", "preempted", 1), ("expired", "expired", 1), ("stalled %", "stalled", 100),
    ("blind", "blind", 1),
]  # fmt: skip


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


async def warm_up(client: Client, fleet: Fleet, load: Workload) -> Callable[[], Awaitable[None]]:
    """Does what is not to be counted, and returns the rest."""
    if not isinstance(load, Agents):
        requests = list(load.requests(fleet.setting))
        return functools.partial(client.send_all, requests, load.concurrency)
    conversations = load.conversations(fleet.setting)
    await client.send_all([next(turns) for turns in conversations], math.inf)
    client.replies.clear()
    seconds = load.seconds * fleet.setting.pace.slowdown
    return functools.partial(client.converse, conversations, seconds)


async def drive(fleet: Fleet, port: int, load: Workload) -> Result:
    pace = fleet.setting.pace
    # A new connection for each request, so that none is found closed.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=REQUEST_SECONDS * max(1, pace.slowdown))
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
        client = Client(http, port)
        counted_part = await warm_up(client, fleet, load)
        before = {role: fleet.totals(role) for role in ROLES}
        start, busy = time.monotonic(), machine_busy()
        await counted_part()
        seconds, busy = time.monotonic() - start, machine_busy() - busy
    prefill, decode = (
        {key: now - before[role][key] for key, now in fleet.totals(role).items()} for role in ROLES
    )
    replies = client.replies
    # One long last reply must not lower a closed loop's rate.
    window = load.seconds * pace.slowdown if isinstance(load, Agents) else seconds
    return {
        "requests_per_s": len(replies) / window,
        "ttft_s": spread(reply.ttft_s for reply in replies),
        "tpot_ms": spread(reply.tpot_ms for reply in replies),
        "prompt_tokens": spread(reply.prompt_tokens / pace.size for reply in replies),
        "alone": ratio(sum(reply.alone for reply in replies), len(replies)),
        "hit_rate": ratio(prefill["hits"], prefill["queries"]),
        "fill": ratio(prefill["prompt_tokens"], prefill["steps"] * pace.tokens(pace.batch_tokens)),
        "prefill_busy": prefill["seconds"] / seconds / fleet.setting.prefills,
        "decode_batch": ratio(decode["sequences"], decode["steps"]),
        "computed_on_decode": ratio(
            decode["prompt_tokens"], sum(reply.prompt_tokens for reply in replies)
        ),
        "preempted": prefill["preemptions"] + decode["preemptions"],
        "expired": prefill["expired"],
        "stalled": ratio(
            prefill["stalled"] + decode["stalled"], prefill["seconds"] + decode["seconds"]
        ),
        "machine_cores": busy / seconds,
        "failed": client.errors.total(),
        "errors": dict(client.errors.most_common(5)),
    }


def measure(
    name: str, load: Workload, fleet: Fleet, ports: Ports, folder: Path, opts: Namespace
) -> Result:
    folder.mkdir(exist_ok=True)
    fleet.reset_caches()
    with proxy_running(name, ports, folder, opts) as proxy:
        fleet.wait_until_used_by(proxy)
        run = asyncio.run(drive(fleet, ports.http, load))
        metrics = fetch(ports.http if name.startswith("ours") else ports.metrics, "/metrics")
        (folder / "metrics").write_text(metrics or "")
        # vllm-router routes without affinity when the engines are slow to tokenize for it.
        decisions = prefix_decisions(ports).items()
        return run | {"blind": sum(n for labels, n in decisions if "missing_tokens" in labels)}


def report(results: Result) -> None:
    rows = with_medians(results["runs"])
    print_results("seen by the client", CLIENT, rows)
    print_results("inside the fleet", FLEET, rows)
    print_setup(results["setup"])


def options() -> Namespace:
    parser = parser_for(__doc__, base_port=27000, mocks=False)
    add = parser.add_argument
    add(
        "--run", nargs="+", action="append", required=True,
        metavar=("WORKLOAD[:NAME=NUMBER,...]", "PROXY"),
        help=f"one of {', '.join(RECIPES)}, through any of {', '.join(PROXIES)} "
        f"(default: {' '.join(USUAL_PROXIES)}); may be repeated",
    )  # fmt: skip
    add("--rounds", type=int, default=1)
    add("--prefills", type=int)
    add("--decodes", type=int)
    add("--paced", default="", metavar="NAME=NUMBER,...", help=f"any of {', '.join(vars(Pace()))}")
    add("--state", type=Path, help="keeps logs, metrics, and a line for each engine step")
    add("vllm_args", nargs="*")
    opts = parser.parse_args()
    if not program("ours", opts):
        parser.error("--ours must name the proxy, which introduces the engines to each other")
    opts.plan = [(load, name) for load, *names in opts.run for name in names or USUAL_PROXIES]
    try:
        usual, *_ = [recipe(load) for load, _ in opts.plan]
        opts.pace = Pace.parse(opts.paced, usual.pace)
    except (TypeError, ValueError) as error:
        parser.error(f"bad workload or pace: {error}")
    for _, name in opts.plan:
        if name.partition(":")[0] not in PROXIES:
            parser.error(f"there is no proxy {name}")
    opts.prefills, opts.decodes = opts.prefills or usual.prefills, opts.decodes or usual.decodes
    if min(opts.rounds, opts.prefills, opts.decodes) < 1:
        parser.error("--rounds, --prefills and --decodes must be positive")
    return opts


def main() -> int:
    opts = options()
    present = prepare(opts, [name for _, name in opts.plan])
    plan = [(load, name) for load, name in opts.plan if name in present] * opts.rounds
    # Engines ping one address, so every proxy takes the same ports.
    ports = next(free_ports(opts.base_port, 0, 0))
    runs: dict[str, list[Result]] = {}
    with contextlib.ExitStack() as stack:
        state = (opts.state or stack.enter_context(scratch_directory())).resolve()
        state.mkdir(parents=True, exist_ok=True)
        fleet = stack.enter_context(fleet_running(ports, state, opts))
        # Every pair makes its handshake before anything is measured.
        count = 8 * opts.prefills * opts.decodes
        greetings = RandomPrompts(input=512, output=16, concurrency=count, count=count)
        measure("ours-never:random", greetings, fleet, ports, state / "handshakes", opts)
        for number, (load, name) in enumerate(plan):
            run = measure(name, recipe(load).workload, fleet, ports, state / f"run{number}", opts)
            runs.setdefault(f"{load} {name}", []).append(run)
            print(f"{load} {name}: {json.dumps(run)}", file=sys.stderr)
    setup = {key: getattr(opts, key) for key in ("mode", "prefills", "decodes")}
    results = {"setup": setup | {"paced": str(opts.pace)}, "runs": runs}
    publish(results, lambda: report(results), opts.json)
    return int(any(run["failed"] for rounds in runs.values() for run in rounds))


if __name__ == "__main__":
    sys.exit(main())
