"""One modelled vLLM engine, of either role. Times are model seconds."""

import asyncio
import contextlib
import math
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field

BLOCK = 256
CONTEXT_TOKENS = 262_144
EVENT_TOKENS = 16
# After published figures for one 8-GPU AMD instance with a large MoE model. Not fitted to a GPU.
STEP_S, STEP_S_PER_SEQUENCE, STEP_S_PER_KV_TOKEN = 0.012, 160e-6, 10e-9
PREFILL_S_PER_TOKEN, PREFILL_S_PER_TOKEN_PAIR = 65e-6, 0.9e-9
TOKENIZE_S_PER_TOKEN = 1.5e-6
HOST_LOAD_S_PER_TOKEN = 0.8e-6
# A DP rank does attention on one GPU and not eight, so each cost of a step is this much higher.
DP_SLOWDOWN = 2.2
# A chunk of a prompt on one DP rank takes all the ranks off the full decode graph.
EAGER_STEP_S = 0.07


@dataclass
class Clock:
    """Tells model time, which runs `speed` times as fast as the event loop's."""

    speed: float = 1.0

    def now(self) -> float:
        return asyncio.get_running_loop().time() * self.speed

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds / self.speed)


@dataclass(frozen=True)
class Spec:
    kv_tokens: int
    host_tokens: int
    step_tokens: int
    transfer_s_per_token: float
    ranks: int

    @property
    def slowdown(self) -> float:
        return DP_SLOWDOWN if self.ranks > 1 else 1.0


@dataclass(eq=False)
class Sequence:
    blocks: list[str]
    tokens: int
    limit: int
    source: str = "compute"  # or "READ" or "WRITE"
    prefilled: asyncio.Event | None = None  # in WRITE
    cached: int = 0
    todo: int = 0
    generated: int = 0
    sent: int = 0
    is_aborted: bool = False

    output: asyncio.Queue[int] = field(default_factory=asyncio.Queue)

    @property
    def private_blocks(self) -> int:
        return math.ceil((self.tokens + self.limit) / BLOCK) - len(self.blocks)


class Cache:
    """Running sequences pin their blocks. The rest are evicted oldest first, tails before heads."""

    def __init__(self, spec: Spec) -> None:
        self.size, self.host_size = spec.kv_tokens // BLOCK, spec.host_tokens // BLOCK
        self.pinned: Counter[str] = Counter()
        self.idle: OrderedDict[str, None] = OrderedDict()
        self.host: OrderedDict[str, None] = OrderedDict()
        self.private = 0

    def used(self) -> int:
        return len(self.pinned) + self.private

    def matched(self, blocks: list[str], on_host: bool = False) -> int:
        for count, block in enumerate(blocks):
            if not (block in self.pinned or block in self.idle or (on_host and block in self.host)):
                return count * BLOCK
        return len(blocks) * BLOCK

    def fits(self, sequence: Sequence) -> bool:
        new = sum(block not in self.pinned for block in sequence.blocks)
        return self.used() + new + sequence.private_blocks <= self.size

    def pin(self, sequence: Sequence) -> None:
        self.private += sequence.private_blocks
        self.pinned.update(sequence.blocks)
        for block in sequence.blocks:
            self.idle.pop(block, None)
        while self.used() + len(self.idle) > self.size:
            self.idle.popitem(last=False)

    def unpin(self, sequence: Sequence) -> None:
        """Only the blocks that were computed stay cached."""
        computed = (sequence.tokens - sequence.todo) // BLOCK
        self.private -= sequence.private_blocks
        for index, block in reversed(list(enumerate(sequence.blocks))):
            self.pinned[block] -= 1
            if not self.pinned[block]:
                del self.pinned[block]
                if index < computed:
                    self.idle[block] = None
            if self.host_size and index < computed:
                self.host[block] = None
                self.host.move_to_end(block)
        while len(self.host) > self.host_size:
            self.host.popitem(last=False)


class Rank:
    """Each step decodes every running sequence, then spends its budget on prompts in order."""

    def __init__(self, spec: Spec, clock: Clock, arrival: asyncio.Event) -> None:
        self.spec, self.clock, self.cache, self.arrival = spec, clock, Cache(spec), arrival
        self.waiting: deque[Sequence] = deque()
        self.receiving: dict[Sequence, asyncio.Task[None]] = {}
        self.prefilling: list[Sequence] = []
        self.decoding: list[Sequence] = []
        self.counts: Counter[str] = Counter()

    async def submit(self, sequence: Sequence) -> None:
        await self.clock.sleep(TOKENIZE_S_PER_TOKEN * sequence.tokens)
        self.waiting.append(sequence)
        self.arrival.set()

    def abort(self, sequence: Sequence) -> None:
        """As when its client leaves: it ends with the step under way."""
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        sequence.is_aborted = True

    def step_seconds(self, chunks: list[tuple[Sequence, int]]) -> float:
        kv_tokens = sum(one.tokens + one.generated for one in self.decoding)
        step = STEP_S + STEP_S_PER_SEQUENCE * len(self.decoding) + STEP_S_PER_KV_TOKEN * kv_tokens
        for sequence, chunk in chunks:
            context = sequence.tokens - sequence.todo + chunk / 2
            step += chunk * (PREFILL_S_PER_TOKEN + PREFILL_S_PER_TOKEN_PAIR * context)
        return step * self.spec.slowdown

    def schedule(self) -> tuple[float, list[tuple[Sequence, int]]]:
        budget, stall = self.spec.step_tokens - len(self.decoding), 0.0
        chunks: list[tuple[Sequence, int]] = []
        while budget > 0:
            if len(chunks) < len(self.prefilling):
                sequence = self.prefilling[len(chunks)]
                chunks.append((sequence, min(budget, sequence.todo)))
                budget -= chunks[-1][1]
            elif self.waiting and self.cache.fits(self.waiting[0]):
                stall += self.admit(self.waiting.popleft())
            else:
                break
        return stall, chunks

    def admit(self, sequence: Sequence) -> float:
        """Returns how long the whole batch stalls for it."""
        on_gpu = min(self.cache.matched(sequence.blocks), sequence.tokens - 1)
        sequence.cached = min(self.cache.matched(sequence.blocks, True), sequence.tokens - 1)
        self.cache.pin(sequence)
        self.counts.update(queries=sequence.tokens, hits=on_gpu, host_hits=sequence.cached - on_gpu)
        sequence.todo = sequence.tokens - sequence.cached if sequence.source == "compute" else 1
        self.counts["computed"] += sequence.todo
        if sequence.source == "WRITE":
            self.receiving[sequence] = asyncio.create_task(self.receive(sequence))
            return 0.0
        self.prefilling.append(sequence)
        if sequence.source == "READ":  # It reads every block, even those that it holds.
            return self.spec.transfer_s_per_token * sequence.tokens
        return HOST_LOAD_S_PER_TOKEN * (sequence.cached - on_gpu)

    async def receive(self, sequence: Sequence) -> None:
        assert sequence.prefilled
        await sequence.prefilled.wait()
        await self.clock.sleep(self.spec.transfer_s_per_token * (sequence.tokens - sequence.cached))
        del self.receiving[sequence]
        self.prefilling.append(sequence)
        self.arrival.set()

    def finish_step(self, steps: int, chunks: list[tuple[Sequence, int]]) -> None:
        for sequence, chunk in chunks:
            sequence.todo -= chunk
            if not sequence.todo:
                self.prefilling.remove(sequence)
                self.decoding.append(sequence)
            elif sequence.is_aborted:
                self.prefilling.remove(sequence)
                self.cache.unpin(sequence)

        for sequence in self.decoding[:]:
            sequence.generated += steps
            self.counts["generated"] += steps
            unsent, done = sequence.generated - sequence.sent, sequence.generated >= sequence.limit
            if done or unsent >= EVENT_TOKENS or not sequence.sent:
                sequence.output.put_nowait(unsent)
                sequence.sent = sequence.generated
            if done or sequence.is_aborted:
                self.decoding.remove(sequence)
                self.cache.unpin(sequence)


class Engine:
    """Its ranks step together, so a step is as long as the slowest rank's."""

    def __init__(self, spec: Spec, clock: Clock) -> None:
        self.spec, self.clock, self.arrival = spec, clock, asyncio.Event()
        self.ranks = [Rank(spec, clock, self.arrival) for _ in range(spec.ranks)]

    async def run(self) -> None:
        due = self.clock.now()
        while True:
            self.arrival.clear()
            plans = [(rank, *rank.schedule()) for rank in self.ranks]
            sizes = [size for _, _, chunks in plans for _, size in chunks]
            if not sizes and not any(rank.decoding for rank in self.ranks):
                await self.arrival.wait()
                due = self.clock.now()
                continue
            step = max(stall + rank.step_seconds(chunks) for rank, stall, chunks in plans)
            if len(self.ranks) > 1 and max(sizes, default=0) > 1:
                step += EAGER_STEP_S
            steps = 1 if sizes else await self.quiet_steps(due, step)
            due += steps * step
            await self.clock.sleep(due - self.clock.now())
            for rank, _, chunks in plans:
                rank.finish_step(steps, chunks)

    async def quiet_steps(self, began: float, step: float) -> int:
        """Lets equal decode steps pass in one wait, until something arrives or ends."""
        left = (one.limit - one.generated for rank in self.ranks for one in rank.decoding)
        most = min(EVENT_TOKENS, *left)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout((began + most * step - self.clock.now()) / self.clock.speed):
                await self.arrival.wait()
        return max(1, min(most, math.ceil((self.clock.now() - began) / step - 1e-6)))
