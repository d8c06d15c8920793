"""Closed-loop users, each of whom works through one session after another."""

import asyncio
import itertools
import random
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass

from figures import Result, spread

from .engine import BLOCK, Clock
from .trace import Session

LONGEST_THINK_S = 60.0
SHARED_BLOCKS = 40  # The tools and system prompt, which every session starts with.
TTFT_TARGET_S, TPOT_TARGET_S = 2.0, 0.05


@dataclass
class Turn:
    session: str
    blocks: list[str]
    tokens: int
    limit: int
    reusable: int
    think_s: float


@dataclass
class Reply:
    turn: Turn
    began: float
    ttft: float
    total: float


# Serves a turn, and yields how many tokens came each time that some did.
Serve = Callable[[Turn], AsyncIterator[int]]


def turns_of(number: int, session: Session) -> Iterator[Turn]:
    names = (f"{number:06x}{count:06x}" for count in itertools.count())
    shared = [f"ffffff{count:06x}" for count in range(SHARED_BLOCKS)]
    prompts: list[list[str]] = []
    for think_s, tokens, limit, parent, kept in session:
        # A session of one turn is a random prompt, and no agent's.
        start = shared[: tokens // BLOCK] if len(session) > 1 else []
        blocks = prompts[parent][:kept] if prompts else start
        reusable = len(blocks) * BLOCK
        prompts.append(blocks + list(itertools.islice(names, tokens // BLOCK - len(blocks))))
        think_s = min(think_s, LONGEST_THINK_S)
        yield Turn(f"session-{number}", prompts[-1], tokens, max(2, limit), reusable, think_s)


async def play(
    serve: Serve, clock: Clock, sessions: list[Session], users: int, duration: float, seed: int
) -> Result:
    """Users join over the first sixth of the run. Turns begun after its first third count."""
    sessions = list(sessions)
    random.Random(seed).shuffle(sessions)
    start, results, errors = clock.now(), list[Reply](), Counter[str]()

    async def user(index: int) -> None:
        await clock.sleep(duration / 6 * index / users)
        for number in itertools.count(index, users):
            for turn in turns_of(number, sessions[number % len(sessions)]):
                await clock.sleep(min(turn.think_s, start + duration - clock.now()))
                began, first, tokens = clock.now(), 0.0, 0
                if began >= start + duration - 1e-6:
                    return
                try:
                    async for count in serve(turn):
                        first, tokens = first or clock.now(), tokens + count
                    if tokens != turn.limit:
                        raise ValueError("wrong number of tokens")
                    results.append(Reply(turn, began, first - began, clock.now() - began))
                except Exception as error:  # Whatever a proxy does wrong is a result.
                    errors[repr(error)[:200]] += 1

    await asyncio.gather(*map(user, range(users)))
    counted = [result for result in results if result.began >= start + duration / 3]
    unavoidable = sum(result.turn.tokens - result.turn.reusable for result in results)
    return score(counted, duration * 2 / 3) | {
        "failed": errors.total(), "errors": dict(errors.most_common(5)),
        "turns": len(results), "unavoidable_tokens": unavoidable,
    }  # fmt: skip


def score(results: list[Reply], seconds: float) -> Result:
    tpots = [(result.total - result.ttft) / (result.turn.limit - 1) for result in results]
    good = sum(
        r.ttft <= TTFT_TARGET_S and tpot <= TPOT_TARGET_S
        for r, tpot in zip(results, tpots, strict=True)
    )
    return {
        "ttft_s": spread([result.ttft for result in results]),
        "tpot_ms": spread([tpot * 1e3 for tpot in tpots]),
        "turn_s": spread([result.total for result in results]),
        "turns_per_min": len(results) / seconds * 60,
        "good_turns_per_min": good / seconds * 60,
    }
