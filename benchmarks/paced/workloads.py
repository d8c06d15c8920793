"""The requests that `compare` sends. Counts of tokens are at full size."""

import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

from pace import Pace, override

CHAT = "/v1/chat/completions"
REPLY_WORD = " the"  # All that a paced engine says.
TEMPLATE_TOKENS = 11  # What the chat template adds to a message and its reply.


@dataclass(frozen=True)
class Request:
    path: str
    body: bytes
    output_tokens: int
    session: int
    at: float = 0.0  # The earliest that it is sent, in seconds from the start.
    think_s: float = 0.0  # In a closed loop, the pause before it.


@dataclass(frozen=True)
class Setting:
    model: str
    words: list[str]  # Each is one token. Shortest first.
    pace: Pace
    prefills: int

    def words_averaging(self, token_bytes: float) -> list[str]:
        totals = enumerate(itertools.accumulate(map(len, self.words)), 1)
        return self.words[: sum(total <= count * token_bytes for count, total in totals)]

    def body(self, output_tokens: int, **prompt: object) -> bytes:
        options = {"model": self.model, "max_tokens": output_tokens, "ignore_eos": True}
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        return json.dumps(options | stream | prompt).encode()


@dataclass(frozen=True)
class RandomPrompts:
    """A closed loop, with nothing shared. Lengths are uniform from `ratio` to 1 of the limit."""

    input: float
    output: float
    concurrency: float
    count: float
    ratio: float = 0.8
    token_bytes: float = 6.5  # As random token ids come out, once decoded.
    seed: float = 1

    def requests(self, setting: Setting) -> Iterator[Request]:
        words, rng = setting.words_averaging(self.token_bytes), Random(self.seed)
        for session in range(int(self.count)):
            prompt, output = (
                setting.pace.tokens(limit * rng.uniform(self.ratio, 1))
                for limit in (self.input, self.output)
            )
            body = setting.body(output, prompt="".join(rng.choices(words, k=prompt)))
            yield Request("/v1/completions", body, output, session)


@dataclass
class Session:
    number: int
    messages: list[dict[str, str]]
    tokens: float


@dataclass(frozen=True)
class Sessions:
    """An open loop of chats that share a system prompt, each with a growing history.

    Arrivals are Poisson. `load` is how busy the prefills would be with full batches and one
    unlimited cache. The sizes of messages are log-normal about their means.
    """

    load: float = 0.85
    seconds: float = 60
    sessions: float = 12  # Alive at once, for each prefill.
    turns: float = 6
    system: float = 4000
    opening: float = 10_000
    message: float = 3000
    output: float = 200
    token_bytes: float = 4.2
    concurrency: float = math.inf
    seed: float = 1

    def requests(self, setting: Setting) -> Iterator[Request]:
        pace = setting.pace
        seconds = self.seconds * pace.slowdown
        tokens = self.load * seconds * setting.prefills * pace.prefill_rate() / pace.size
        turns = list(self._turns(setting, tokens))
        return (replace(turn, at=turn.at * seconds / turns[-1].at) for turn in turns)

    def _turns(self, setting: Setting, tokens: float) -> Iterator[Request]:
        """Turns with this many new tokens in all, on a clock that is yet to be scaled."""
        words, rng = setting.words_averaging(self.token_bytes), Random(self.seed)
        scaled = setting.pace.tokens

        def say(role: str, length: float) -> dict[str, str]:
            return {"role": role, "content": "".join(rng.choices(words, k=scaled(length)))}

        def about(mean: float) -> float:
            return mean * min(rng.lognormvariate(-0.5, 1), 6)

        system = say("system", self.system)
        alive: list[Session] = []  # The least recently used is first.
        numbers, at = itertools.count(), 0.0
        while tokens > 0:
            room = len(alive) < self.sessions * setting.prefills
            if len(alive) < 8 or (room and rng.random() < 0.5):
                session, mean = Session(next(numbers), [system], self.system), self.opening
            else:
                session, mean = alive.pop(rng.randrange(len(alive) // 2)), self.message
            new, output = about(mean), max(about(self.output), 2 / setting.pace.size)
            at += rng.expovariate(1 / mean)  # So that the load is even from the start.
            session.messages.append(say("user", new))
            body = setting.body(scaled(output), messages=session.messages)
            yield Request(CHAT, body, scaled(output), session.number, at)
            tokens -= new
            session.tokens += new + output
            if rng.random() > 1 / self.turns and session.tokens < setting.pace.context_tokens / 2:
                session.messages.append(say("assistant", output))
                alive.append(session)
                tokens -= output


@dataclass(frozen=True)
class Agents:
    """A closed loop of coding agents. Each turn adds the last reply and a short message.

    Sizes are medians. Their spread follows the sessions that `sessions` replays.
    """

    users: float = 4  # For each prefill.
    seconds: float = 35  # After every user's first turn, which is not counted.
    system: float = 16_000
    history: float = 68_000  # Before a session's first turn.
    message: float = 300
    output: float = 200
    think: float = 1  # In seconds. It is short because `size` shortens replies.
    token_bytes: float = 4.2
    seed: float = 1

    def conversations(self, setting: Setting) -> list[Iterator[Request]]:
        """Each user's turns. They have no end, and are the same however fast they are served."""
        words = setting.words_averaging(self.token_bytes)
        system = "".join(Random(self.seed).choices(words, k=setting.pace.tokens(self.system)))
        users = range(max(1, round(self.users * setting.prefills)))
        return [self._turns(setting, words, system, user) for user in users]

    def _turns(
        self, setting: Setting, words: list[str], system: str, user: int
    ) -> Iterator[Request]:
        rng, pace = Random(f"{self.seed} {user}"), setting.pace

        def about(median: float, sigma: float, most: float) -> float:
            return median * min(rng.lognormvariate(0, sigma), most)

        context = pace.tokens(0.95 * pace.longest_request())
        if pace.tokens(self.system) >= context / 2:
            raise ValueError("the system prompt leaves too little of the context")
        while True:  # A session that fills the context gives way to a new one.
            messages = [{"role": "system", "content": system}]
            tokens = pace.tokens(self.system)
            opening = min(tokens + pace.tokens(about(self.history, 0.3, 2)), context / 1.5)
            session = rng.getrandbits(48)
            while tokens < context:
                new = pace.tokens(about(self.message, 1.8, 50))
                output = max(2, pace.tokens(about(self.output, 1.1, 10)))
                messages.append({"role": "user", "content": "".join(rng.choices(words, k=new))})
                tokens += new + output + TEMPLATE_TOKENS
                if opening <= tokens < context:
                    think_s = about(self.think, 0.7, 5) * pace.slowdown
                    body = setting.body(output, messages=messages)
                    yield Request(CHAT, body, output, session, think_s=think_s)
                messages.append({"role": "assistant", "content": REPLY_WORD * output})


Workload = RandomPrompts | Sessions | Agents


class Recipe(NamedTuple):
    """A workload, and a fleet for it that two cores can run."""

    workload: Workload
    prefills: int
    decodes: int
    pace: Pace


# A check is as long as the context allows, up to 17,000 tokens, each of which stands for four here.
QUARTER = Pace(size=0.25, kv_tokens=262_144, context_tokens=17_408)
RECIPES = {
    "prefill": Recipe(RandomPrompts(8192, 128, concurrency=32, count=160), 2, 1, QUARTER),
    "decode": Recipe(RandomPrompts(1024, 2048, concurrency=192, count=384), 2, 1, QUARTER),
    "chat": Recipe(Sessions(), 3, 2, Pace(size=0.125, slowdown=1.5)),
    "agent": Recipe(Agents(), 2, 2, Pace(size=0.0625, kv_tokens=3e6, context_tokens=262_144)),
}


def recipe(text: str) -> Recipe:
    """From `NAME` or `NAME:name=number,...`."""
    name, _, changes = text.partition(":")
    if name not in RECIPES:
        raise ValueError(f"there is no workload {name}")
    return RECIPES[name]._replace(workload=override(RECIPES[name].workload, changes))
