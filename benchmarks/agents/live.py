"""The modelled engines behind vLLM's HTTP routes and pings, and a client for the proxy."""

import asyncio
import json
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgpack
import zmq
from aiohttp import web
from rig import HOST

from .engine import BLOCK, CONTEXT_TOKENS, Engine, Rank, Sequence
from .workload import Turn

TOKEN_BYTES, NAME_BYTES = 4, 12
BLOCK_BYTES = BLOCK * TOKEN_BYTES
FILLER = ("the quick brown fox " * BLOCK)[: BLOCK_BYTES - NAME_BYTES]
MODELS = {
    "object": "list",
    "data": [{"id": "mock", "object": "model", "max_model_len": CONTEXT_TOKENS}],
}

Json = dict[str, Any]


def refuse(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


def completion(tokens: int, finish: str | None) -> Json:
    choice = {"index": 0, "text": " w" * tokens, "logprobs": None, "finish_reason": finish}
    return {"id": "cmpl-0", "object": "text_completion", "model": "mock", "choices": [choice]}


def usage(sequence: Sequence) -> Json:
    prompt, output = sequence.tokens, sequence.limit
    return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}


class Instance:
    """With `coarse`, it reports a block as one token, so that a tokenizing router can keep up."""

    def __init__(
        self, engine: Engine, role: str, mode: str, port: int, coarse: bool,
        transfers: defaultdict[str, asyncio.Event],
    ) -> None:  # fmt: skip
        self.ranks, self.role, self.mode, self.port = engine.ranks, role, mode, port
        self.dp_size = len(self.ranks)
        self.tp_size = 8 if self.dp_size == 1 else 1
        self.coarse, self.transfers = coarse, transfers

    async def run(self, discovery_port: int) -> None:
        app = web.Application(client_max_size=1 << 26)
        app.router.add_route("*", "/{path:.*}", self.answer)
        runner = web.AppRunner(
            app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True
        )
        await runner.setup()
        await web.TCPSite(runner, HOST, self.port, reuse_address=True).start()
        ping = {
            "type": self.role, "http_address": f"{HOST}:{self.port}", "transfer_mode": self.mode,
            "zmq_address": f"host:{HOST},handshake:{self.port},notify:{self.port}",
            "dp_size": self.dp_size, "tp_size": self.tp_size,
        }  # fmt: skip
        dealer: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        with dealer:
            dealer.setsockopt(zmq.LINGER, 0)
            dealer.connect(f"tcp://{HOST}:{discovery_port}")
            try:
                while True:
                    dealer.send(msgpack.dumps(ping))
                    await asyncio.sleep(1)
            finally:
                await runner.cleanup()

    async def answer(self, request: web.Request) -> web.StreamResponse:
        raw = await request.read()
        match request.path:
            case "/health":
                return web.Response()
            case "/version":
                return web.json_response({"version": "0.35.0"})
            case "/v1/models":
                return web.json_response(MODELS)
            case "/metrics":
                return web.Response(text="".join(map(self.metrics, range(self.dp_size))))
            case "/v1/completions/render" if self.coarse:
                ids = [zlib.crc32(name.encode()) for name in blocks_of(json.loads(raw)["prompt"])]
                return web.json_response([{"token_ids": ids, "features": None}])
            case "/v1/completions":
                return await self.generate(request, json.loads(raw))
        return refuse(404, "Not Found")

    def metrics(self, rank: int) -> str:
        engine, block = self.ranks[rank], 1 if self.coarse else BLOCK
        labels, size = f'{{engine="{rank}",model_name="mock"}}', engine.cache.size
        figures = {
            "num_requests_running": len(engine.prefilling) + len(engine.decoding),
            "num_requests_waiting": len(engine.waiting) + len(engine.receiving),
            "kv_cache_usage_perc": engine.cache.used() / size,
            "prefix_cache_queries_total": engine.counts["queries"],
            "prefix_cache_hits_total": engine.counts["hits"],
            "prompt_tokens_total": engine.counts["queries"],
            "generation_tokens_total": engine.counts["generated"],
        }
        return "".join(
            f"vllm:{name}{labels} {float(value)}\n" for name, value in figures.items()
        ) + (
            f'vllm:num_requests_waiting_by_reason{labels[:-1]},reason="deferred"}} '
            f"{len(engine.receiving)}.0\n"
            f'vllm:cache_config_info{{block_size="{block}",enable_prefix_caching="True",'
            f'engine="{rank}",kv_cache_size_tokens="{size * block}",num_gpu_blocks="{size}"}} 1.0\n'
        )

    def rank_for(self, request: web.Request) -> Rank:
        """With no header, vLLM picks the rank with the fewest requests."""
        if (rank := request.headers.get("X-data-parallel-rank")) is not None:
            return self.ranks[int(rank)]
        return min(self.ranks, key=lambda x: len(x.waiting) + len(x.prefilling) + len(x.decoding))

    async def generate(self, request: web.Request, body: Json) -> web.StreamResponse:
        prompt, params = body["prompt"], body.get("kv_transfer_params") or {}
        if not isinstance(prompt, str):
            return refuse(400, "this model takes text prompts only")
        sequence = Sequence(blocks_of(prompt), len(prompt) // TOKEN_BYTES + 1, body["max_tokens"])
        transfer, handoff, rank = params.get("transfer_id", ""), None, self.rank_for(request)
        if self.role == "D" and params.get("do_remote_prefill"):
            sequence.source, sequence.prefilled = self.mode, self.transfers[transfer]
            if self.mode == "READ" and not (
                sequence.prefilled.is_set() and params["remote_block_ids"]
            ):
                return refuse(400, "a READ decode leg came without its prefill")
        elif self.role == "D":
            rank.counts["alone"] += 1
        await rank.submit(sequence)
        if body.get("stream"):
            try:
                return await self.stream(request, sequence, body.get("stream_options") or {})
            finally:
                rank.abort(sequence)
        left = sequence.limit
        while left:
            left -= await sequence.output.get()
        if self.role == "P" and params.get("do_remote_decode"):
            self.transfers[transfer].set()
            handoff = {
                "do_remote_prefill": True, "do_remote_decode": False, "transfer_id": transfer,
                "remote_block_ids": [list(range(len(sequence.blocks) + 1))],
                "tp_size": self.tp_size,
                "remote_engine_id": f"engine-{self.port}", "remote_host": HOST,
                "remote_handshake_port": self.port, "remote_notify_port": self.port,
                "remote_dp_rank": self.ranks.index(rank), "remote_dp_size": self.dp_size,
                "remote_dp_size_local": self.dp_size,
                "remote_prefill_cached_tokens": sequence.cached,
            }  # fmt: skip
        reply = completion(sequence.limit, "length")
        return web.json_response(reply | {"usage": usage(sequence), "kv_transfer_params": handoff})

    async def stream(
        self, request: web.Request, sequence: Sequence, options: Json
    ) -> web.StreamResponse:
        response, left = (
            web.StreamResponse(headers={"Content-Type": "text/event-stream"}),
            sequence.limit,
        )
        await response.prepare(request)
        while left:
            count = await sequence.output.get()
            left -= count
            await response.write(event(completion(count, None if left else "length")))
        if options.get("include_usage"):
            await response.write(
                event(completion(0, None) | {"choices": [], "usage": usage(sequence)})
            )
        await response.write(b"data: [DONE]\n\n")
        return response


def event(value: Json) -> bytes:
    return f"data: {json.dumps(value, separators=(',', ':'))}\n\n".encode()


def blocks_of(text: str) -> list[str]:
    """Each block of a prompt starts with its own name, so nothing here needs to hash."""
    return [text[at : at + NAME_BYTES] for at in range(0, len(text) - BLOCK_BYTES + 1, BLOCK_BYTES)]


async def call(
    http: aiohttp.ClientSession, port: int, turn: Turn, header: bool
) -> AsyncIterator[int]:
    text = FILLER.join([*turn.blocks, "." * (turn.tokens % BLOCK * TOKEN_BYTES)])
    body = f'{{"model":"mock","prompt":"{text}","max_tokens":{turn.limit},"stream":true}}'
    headers = {"Content-Type": "application/json"} | (
        {"X-Session-ID": turn.session} if header else {}
    )
    async with http.post(
        f"http://{HOST}:{port}/v1/completions", data=body, headers=headers
    ) as reply:
        if reply.status != 200:
            raise ValueError(f"status {reply.status}: {await reply.text()}")
        done = False
        async for line in reply.content:
            done = done or line.startswith(b"data: [DONE]")
            if line.startswith(b"data: {"):
                yield sum(len(choice["text"]) // 2 for choice in json.loads(line[6:])["choices"])
        if not done:
            raise ValueError("no [DONE]")
