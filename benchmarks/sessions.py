"""Measures how well P/D proxies serve coding agents, by replaying sessions on a modelled fleet.

    benchmarks/run sessions vllm-router-hash ours limit --trace kv-cache-tester/traces
    benchmarks/run sessions ours ours-targets --random 8192/128 --users 24 --prefills 2 --decodes 2

A name is a proxy, or "limit": the best that any could do. "ours-never" never serves a turn on
a decode alone, and "ours-targets" is told the targets that make a turn good. "ours-x2" and
"ours-x4" are replicas that get the requests in turn. With "-cut" after either, no hint crosses
the link between them. Each round has other sessions, so compare within a round. Exits 1 if a
request failed.
"""

import asyncio
import functools
import itertools
import sys
import time
from argparse import Namespace
from collections import Counter, defaultdict
from pathlib import Path

import aiohttp
from agents import limit, live, trace, workload
from agents.engine import BLOCK, Clock, Engine, Spec
from figures import Column, Result, medians, print_results, publish, with_medians
from procfs import machine_busy
from rig import (
    ENV,
    POLICIES,
    REPLICAS,
    SMG_POLICIES,
    Ports,
    free_ports,
    list_engines,
    listening,
    parser_for,
    prepare,
    proxy_running,
    scratch_directory,
    wait_for,
)

NAMES = (*POLICIES, *SMG_POLICIES, "ours", "ours-never", "ours-targets", *REPLICAS, "limit")
PREFILL_STEP_TOKENS = 8192
COLUMNS: list[Column] = [
    ("TTFT mean s", "ttft_s.mean", 1), ("p50", "ttft_s.p50", 1), ("p90", "ttft_s.p90", 1),
    ("p99", "ttft_s.p99", 1), ("TPOT mean ms", "tpot_ms.mean", 1), ("p99", "tpot_ms.p99", 1),
    ("turns/min", "turns_per_min", 1), ("good turns/min", "good_turns_per_min", 1),
    ("computed / unavoidable", "computed", 1), ("on decode alone %", "alone_percent", 1),
    ("machine cores", "machine_cores", 1), ("link B/request", "link_bytes", 1),
]  # fmt: skip


class Fleet:
    def __init__(self, opts: Namespace, clock: Clock) -> None:
        def engine(host_tokens: int, step_tokens: int) -> Engine:
            spec = Spec(opts.kv_tokens, host_tokens, step_tokens, opts.transfer_us / 1e6, opts.dp)
            return Engine(spec, clock)

        self.opts, self.clock = opts, clock
        self.prefills = [
            engine(opts.host_tokens, PREFILL_STEP_TOKENS) for _ in range(opts.prefills)
        ]
        self.decodes = [engine(0, opts.decode_step_tokens) for _ in range(opts.decodes)]
        self.tasks = [asyncio.create_task(one.run()) for one in self.prefills + self.decodes]

    def listen(self, ports: Ports, coarse: bool) -> None:
        transfers = defaultdict[str, asyncio.Event](asyncio.Event)
        for port, engine in enumerate(self.prefills + self.decodes, ports.fleet):
            role = "P" if port in ports.prefill else "D"
            instance = live.Instance(engine, role, self.opts.mode, port, coarse, transfers)
            self.tasks.append(asyncio.create_task(instance.run(ports.discovery)))

    async def play(self, serve: workload.Serve, seed: int) -> Result:
        opts = self.opts
        run = await workload.play(serve, self.clock, opts.sessions, opts.users, opts.duration, seed)
        ranks = (rank for engine in self.prefills + self.decodes for rank in engine.ranks)
        counts = sum((rank.counts for rank in ranks), Counter[str]())
        run["computed"] = counts["computed"] / max(1, run.pop("unavoidable_tokens"))
        run["alone_percent"] = 100 * counts["alone"] / max(1, run.pop("turns"))
        return run


async def at_the_limit(seed: int, opts: Namespace) -> Result:
    fleet = Fleet(opts, Clock())
    return await fleet.play(functools.partial(limit.serve, fleet.decodes[0].spec), seed)


async def measure(name: str, seed: int, ports: Ports, opts: Namespace) -> Result:
    targets = {"TTFT": workload.TTFT_TARGET_S, "TPOT": workload.TPOT_TARGET_S}
    # A proxy sees real time.
    told = {
        f"MORIIO_PROXY_TARGET_{time}_MS": str(round(1e3 * seconds / opts.speed))
        for time, seconds in targets.items()
        if name == "ours-targets"
    }
    with (
        scratch_directory() as scratch,
        proxy_running(name, ports, scratch, opts, ENV | told) as proxy,
    ):
        fleet = Fleet(opts, Clock(opts.speed))
        fleet.listen(ports, coarse=name == "vllm-router-default")

        def introduce() -> None:
            wait_for(
                "the fleet", lambda: listening(ports.decode[-1]), proxy.process, proxy.log, 0.1
            )
            list_engines(name, ports, opts.mode)
            proxy.wait_until_ready()

        await asyncio.to_thread(introduce)
        await asyncio.sleep(2.5)  # For the rest of the fleet to register and be probed.
        fronts = itertools.cycle(proxy.fronts)
        header = opts.session_header or name == "vllm-router-hash"
        connector = aiohttp.TCPConnector(limit=0)
        timeout = aiohttp.ClientTimeout(total=opts.duration / opts.speed)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
            began, busy = time.monotonic(), machine_busy()
            run = await fleet.play(lambda turn: live.call(http, next(fronts), turn, header), seed)
        cores = (machine_busy() - busy) / (time.monotonic() - began)
        return run | {"machine_cores": cores, "link_bytes": proxy.link_bytes()}


def options() -> Namespace:
    parser = parser_for(__doc__, base_port=26000, mocks=False)
    add = parser.add_argument
    add("names", nargs="+", choices=NAMES, metavar="NAME", help=", ".join(NAMES))
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--trace", type=Path, help="kv-cache-tester's traces/, or a condensed file")
    source("--random", type=trace.unrelated, metavar="IN/OUT", help="prompts that share nothing")
    for flag, default, meaning in (
        ("--users", 144, "sessions at once"),
        ("--prefills", 4, "instances"),
        ("--decodes", 4, "instances"),
        ("--dp", 1, "ranks of each instance, which step together"),
        ("--kv-tokens", 3_000_000, "GPU cache of each rank"),
        ("--host-tokens", 0, "host cache of each prefill, which its metrics do not show"),
        ("--decode-step-tokens", 512, "a decode's --max-num-batched-tokens"),
        ("--transfer-us", 1.5, "to move one token's KV"),
        ("--duration", 900.0, "model seconds"),
        ("--speed", 10.0, "model seconds in a real one"),
        ("--seed", 1, "of the first round; it picks the sessions"),
        ("--rounds", 1, "each with the next seed"),
        ("--port-sets", 3, "for vllm-router-hash, whose balance is their luck; it gets the median"),
    ):
        add(flag, type=type(default), default=default, help=f"{meaning} ({default})")
    add("--session-header", action="store_true", help="send X-Session-ID, as to vllm-router-hash")
    opts = parser.parse_args()
    for key in (
        "users",
        "prefills",
        "decodes",
        "dp",
        "decode_step_tokens",
        "duration",
        "speed",
        "rounds",
        "port_sets",
    ):
        if getattr(opts, key) <= 0:
            parser.error(f"--{key.replace('_', '-')} must be positive")
    try:
        opts.sessions = opts.random or trace.read(opts.trace)
    except (OSError, ValueError, TypeError, KeyError) as error:
        parser.error(f"cannot read sessions from {opts.trace}: {error}")
    if not opts.sessions:
        parser.error(f"{opts.trace} has no sessions")
    # Such a turn would wait for ever.
    longest = max(turn.tokens_in + turn.tokens_out for turns in opts.sessions for turn in turns)
    if opts.kv_tokens < longest + 2 * BLOCK:
        parser.error(
            f"--kv-tokens must be at least {longest + 2 * BLOCK}, to hold the longest turn"
        )
    return opts


def main() -> int:
    opts = options()
    proxies = prepare(opts, [name for name in opts.names if name != "limit"])
    ports = free_ports(opts.base_port, opts.prefills, opts.decodes)
    runs: dict[str, list[Result]] = {name: [] for name in opts.names if name in (*proxies, "limit")}
    for seed, name in itertools.product(range(opts.seed, opts.seed + opts.rounds), runs):
        if name in proxies:
            sets = range(opts.port_sets if name == "vllm-router-hash" else 1)
            tries = [asyncio.run(measure(name, seed, next(ports), opts)) for _ in sets]
            run = next((one for one in tries if one["failed"]), None) or medians(tries)
        else:
            with asyncio.Runner(loop_factory=limit.VirtualTime) as runner:
                run = runner.run(at_the_limit(seed, opts))
        runs[name].append(run)
        print(f"seed {seed} {name} {run['errors'] or ''}", file=sys.stderr)
    publish({"runs": runs}, lambda: print_results("", COLUMNS, with_medians(runs)), opts.json)
    return int(any(run["failed"] for rounds in runs.values() for run in rounds))


if __name__ == "__main__":
    sys.exit(main())
