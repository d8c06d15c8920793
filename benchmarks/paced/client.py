"""Sends a workload's requests to a proxy, and times the replies."""

import asyncio
import re
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import aiohttp
from rig import HOST

from .workloads import Request


@dataclass(frozen=True)
class Reply:
    sent: float
    ttft_s: float
    tpot_ms: float
    prompt_tokens: int
    alone: bool  # Whether a decode served it with no prefill.


class Client:
    def __init__(self, http: aiohttp.ClientSession, port: int) -> None:
        self.http, self.port = http, port
        # A hash's balance is luck, so each run draws anew.
        self.sessions = uuid.uuid4().hex
        self.replies: list[Reply] = []
        self.errors: Counter[str] = Counter()

    async def send(self, request: Request) -> None:
        url = f"http://{HOST}:{self.port}{request.path}"
        session = f"{self.sessions}-{request.session}"
        headers = {"Content-Type": "application/json", "X-Session-ID": session}
        sent, first, tail = time.monotonic(), 0.0, b""
        try:
            async with self.http.post(url, data=request.body, headers=headers) as response:
                async for chunk in response.content.iter_any():
                    first = first or time.monotonic()
                    tail = (tail + chunk)[-1024:]
        except (aiohttp.ClientError, TimeoutError) as error:
            self.errors[repr(error)] += 1
            return
        usage = dict(re.findall(rb'"(prompt|completion)_tokens": ?(\d+)', tail))
        if b"[DONE]" not in tail or int(usage.get(b"completion", 0)) != request.output_tokens:
            self.errors[tail[-300:].decode(errors="replace")] += 1
            return
        tpot_ms = 1e3 * (time.monotonic() - first) / max(1, request.output_tokens - 1)
        alone = response.headers.get("X-Moriio-Proxy-Served-By") == "decode"
        self.replies.append(Reply(sent, first - sent, tpot_ms, int(usage[b"prompt"]), alone))

    async def send_all(self, requests: list[Request], concurrency: float) -> None:
        """Each goes when it is due and a slot is free."""
        slots, start = asyncio.Semaphore(int(min(concurrency, len(requests)))), time.monotonic()

        async def in_turn(request: Request) -> None:
            await asyncio.sleep(start + request.at - time.monotonic())
            async with slots:
                await self.send(request)

        await asyncio.gather(*map(in_turn, requests))

    async def saturate(self, requests: Iterator[Request], concurrency: float, end: float) -> None:
        """Keeps this many in flight until `end`, and lets the last ones finish."""

        async def worker() -> None:
            while time.monotonic() < end:
                await self.send(next(requests))

        await asyncio.gather(*(worker() for _ in range(int(concurrency))))

    async def converse(self, conversations: list[Iterator[Request]], seconds: float) -> None:
        """Each user thinks, sends a turn and reads the reply, until the time is up."""
        end = time.monotonic() + seconds

        async def user(turns: Iterator[Request]) -> None:
            for turn in turns:
                if time.monotonic() + turn.think_s >= end:
                    return
                await asyncio.sleep(turn.think_s)
                await self.send(turn)

        await asyncio.gather(*map(user, conversations))
