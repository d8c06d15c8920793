"""Reads recorded sessions: `traces/` of github.com/callanjfox/kv-cache-tester, or a condensed file.

A condensed file has one session a line, as a JSON list of `Record`s.
"""

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .engine import BLOCK, CONTEXT_TOKENS

FEWEST_TURNS, MOST_TURNS = 3, 120
# Every second recording, less nine that were not at hand when the documented figures were measured.
SAMPLE = sorted(set(range(2, 740, 2)) - {88, 168, 370, 378, 390, 418, 424, 442, 444})


class Record(NamedTuple):
    """One turn. Its first `kept` blocks are those of the earlier turn number `parent`."""

    think_s: float
    tokens_in: int
    tokens_out: int
    parent: int
    kept: int


Session = list[Record]


def unrelated(lengths: str) -> list[Session]:
    """From `IN/OUT`. Each has one turn, of 0.8 to 1 times those, and no pause before it."""
    rng, most = random.Random(0), [int(length) for length in lengths.split("/")]
    drawn = ([round(length * rng.uniform(0.8, 1)) for length in most] for _ in range(1009))
    return [[Record(0, tokens_in, tokens_out, 0, 0)] for tokens_in, tokens_out in drawn]


def condense(recording: dict[str, Any]) -> Iterator[Record]:
    """The main agent's turns, until the context is full."""
    requests = (request for request in recording["requests"] if request["type"] != "subagent")
    ids_per_block = BLOCK // recording["block_size"]
    last_use: dict[int, int] = {}  # The turn, by the id that ends a block.
    for turn, request in enumerate(itertools.islice(requests, MOST_TURNS)):
        if request["in"] + request["out"] > CONTEXT_TOKENS:
            return
        blocks = request["hash_ids"][ids_per_block - 1 :: ids_per_block]
        kept = list(itertools.takewhile(last_use.__contains__, blocks))
        parent = last_use[kept[-1]] if kept else -1
        last_use |= dict.fromkeys(blocks, turn)
        think_s = request.get("think_time") or 0
        yield Record(think_s, request["in"], request["out"], parent, len(kept))


def read(path: Path) -> list[Session]:
    if not path.is_dir():
        lines = path.read_text().splitlines()
        return [[Record(*turn) for turn in json.loads(line)] for line in lines]
    files = filter(Path.exists, (path / f"trace_{number:04}.json" for number in SAMPLE))
    sessions = (list(condense(json.loads(file.read_bytes()))) for file in files)
    return [session for session in sessions if len(session) >= FEWEST_TURNS]
