"""Routing rules run straight against the engines, in virtual time. They see the true caches."""

import asyncio
import selectors
import zlib
from collections.abc import AsyncIterator
from typing import Any

from .engine import (
    PREFILL_S_PER_TOKEN,
    PREFILL_S_PER_TOKEN_PAIR,
    STEP_S,
    STEP_S_PER_KV_TOKEN,
    TOKENIZE_S_PER_TOKEN,
    Engine,
    Sequence,
)
from .workload import Turn

RULES = ("hash", "prefill-affinity", "both-affinity", "append-on-decode", "limit")
RECOMPUTE_WEIGHT, DECODE_CACHE_WEIGHT, LONGEST_LOCAL_PREFILL_S = 8, 8, 1.0


def compute_s(turn: Turn, cached: int) -> float:
    context = (cached + turn.tokens) / 2
    return (turn.tokens - cached) * (PREFILL_S_PER_TOKEN + PREFILL_S_PER_TOKEN_PAIR * context)


async def serve_at_the_limit(turn: Turn) -> AsyncIterator[int]:
    """An idle engine of its own, which holds all that could be reused."""
    await asyncio.sleep(
        TOKENIZE_S_PER_TOKEN * turn.tokens + compute_s(turn, turn.reusable) + STEP_S
    )
    yield 1
    await asyncio.sleep((turn.limit - 1) * (STEP_S + STEP_S_PER_KV_TOKEN * turn.tokens))
    yield turn.limit - 1


class VirtualTime(asyncio.SelectorEventLoop):
    """Jumps to the next timer instead of waiting for it."""

    def __init__(self) -> None:
        self.now, loop = 1.0, self

        class Jump(selectors.SelectSelector):
            def select(self, timeout: float | None = None) -> list[Any]:
                loop.now += timeout or 0
                return []

        super().__init__(Jump())

    def time(self) -> float:
        return self.now


class Router:
    def __init__(self, rule: str, mode: str, prefills: list[Engine], decodes: list[Engine]) -> None:
        self.rule, self.mode, self.prefills, self.decodes = rule, mode, prefills, decodes
        self.queued_s = dict.fromkeys(prefills + decodes, 0.0)
        self.held = dict.fromkeys(decodes, 0)

    def compute_s(self, engine: Engine, turn: Turn) -> float:
        return compute_s(turn, engine.cache.matched(turn.blocks, on_host=True))

    def choose(self, turn: Turn) -> tuple[Engine | None, Engine]:
        if self.rule == "hash":
            key = zlib.crc32(turn.session.encode())
            return self.prefills[key % len(self.prefills)], self.decodes[
                (key >> 8) % len(self.decodes)
            ]
        prefill = min(
            self.prefills,
            key=lambda p: self.queued_s[p] + RECOMPUTE_WEIGHT * self.compute_s(p, turn),
        )
        sticky = 0 if self.rule == "prefill-affinity" else DECODE_CACHE_WEIGHT
        decode = min(
            self.decodes, key=lambda d: self.held[d] - sticky * d.cache.matched(turn.blocks)
        )
        if self.rule == "append-on-decode":
            remote_s = self.queued_s[prefill] + self.compute_s(prefill, turn)
            stall_s = decode.spec.transfer_s_per_token * turn.tokens * (self.mode == "READ")
            allowed_s = stall_s + min(LONGEST_LOCAL_PREFILL_S, 0.03 + 0.1 * remote_s)
            if self.compute_s(decode, turn) <= allowed_s:
                return None, decode
        return prefill, decode

    async def prefill(self, engine: Engine, turn: Turn, done: asyncio.Event, work_s: float) -> None:
        sequence = Sequence(turn.blocks, turn.tokens, 1)
        await engine.submit(sequence)
        await sequence.output.get()
        self.queued_s[engine] -= work_s
        done.set()

    async def serve(self, turn: Turn) -> AsyncIterator[int]:
        prefill, decode = self.choose(turn)
        sequence = Sequence(turn.blocks, turn.tokens, turn.limit)
        self.held[decode] += turn.tokens
        if prefill:
            sequence.source, sequence.prefilled = self.mode, asyncio.Event()
            work_s = self.compute_s(prefill, turn)
            self.queued_s[prefill] += work_s
            leg = asyncio.create_task(self.prefill(prefill, turn, sequence.prefilled, work_s))
            if self.mode == "READ":
                await leg
        else:
            decode.counts["alone"] += 1
        await decode.submit(sequence)
        left = turn.limit
        while left:
            count = await sequence.output.get()
            left -= count
            yield count
        self.held[decode] -= turn.tokens
