"""The best that any proxy could do, worked out in virtual time."""

import asyncio
import selectors
from collections.abc import AsyncIterator
from typing import Any

from .engine import (
    PREFILL_S_PER_TOKEN,
    PREFILL_S_PER_TOKEN_PAIR,
    STEP_S,
    STEP_S_PER_KV_TOKEN,
    TOKENIZE_S_PER_TOKEN,
    Spec,
)
from .workload import Turn


async def serve(spec: Spec, turn: Turn) -> AsyncIterator[int]:
    """An idle engine of its own, which holds all that could be reused."""
    context, new = (turn.reusable + turn.tokens) / 2, turn.tokens - turn.reusable
    compute = new * (PREFILL_S_PER_TOKEN + PREFILL_S_PER_TOKEN_PAIR * context)
    await asyncio.sleep(TOKENIZE_S_PER_TOKEN * turn.tokens + spec.slowdown * (compute + STEP_S))
    yield 1
    step = spec.slowdown * (STEP_S + STEP_S_PER_KV_TOKEN * turn.tokens)
    await asyncio.sleep((turn.limit - 1) * step)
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
