"""Streams that lose their decode, and go on as if they had not."""

import json
import os
import signal

import harness
import pytest
import requests
from harness import TIMEOUT, USAGE, eventually

pytestmark = pytest.mark.only.with_args(harness.is_newest)

# The model's tokenizer splits each of these characters over two or three tokens.
LINE = "猫 likes 魚 and 🦜 likes 種子, said Zoë to the über-kind old baker."
TEXT = f"{LINE}\n" * 4
REQUESTS = {
    "completions": ("/v1/completions", {"prompt": TEXT, "logprobs": 0}),
    "chat": (
        "/v1/chat/completions",
        {
            "messages": [
                {"role": "user", "content": "Write one line many times."},
                {"role": "assistant", "content": TEXT + "猫 likes"},
            ],
            "continue_final_message": True,
            "add_generation_prompt": False,
        },
    ),
}
ROUTES = pytest.mark.parametrize("route", REQUESTS)
# Of many tokens, so that a cut can be made inside it.
STOP = {"stop": ["über-kind old baker", "never"]}


@pytest.fixture(scope="module", params=["read", "write"])
def resuming(release, request, tmp_path_factory):
    """Three decodes, as two of them are killed."""
    state = tmp_path_factory.mktemp(f"{release}-{request.param}-resume", numbered=False)
    steps = "--max-num-batched-tokens=128"
    flags = ("--decode", 3, f"--prefill-args={steps}", f"--decode-args={steps}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MORIIO_PROXY_RESUME_STREAMS", "true")
        with harness.fleet(state, release, request.param, *flags, port=23000) as started:
            yield started


def stream(server, route, more, after=None, interrupt=None):
    """Every chunk. `interrupt` is called once `after` of them have come."""
    path, prompt = REQUESTS[route]
    body = {"model": server.model, "temperature": 0, "max_tokens": 48} | USAGE | prompt | more
    data = []
    with requests.post(server.url + path, json=body, stream=True, timeout=TIMEOUT) as reply:
        assert reply.status_code == 200, reply.text
        for line in reply.iter_lines(chunk_size=None):
            if line.startswith(b"data: "):
                data.append(line[6:])
                if len(data) == after:
                    interrupt()
    assert data.pop() == b"[DONE]"
    return [json.loads(event) for event in data]


def summary(chunks):
    """All that a client can tell two answers apart by, but for the last bits of a logprob."""
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    deltas = [choice.get("delta") or {"content": choice.get("text")} for choice in choices]
    logprobs = [choice.get("logprobs") or {} for choice in choices]
    return {
        "text": "".join(delta.get("content") or "" for delta in deltas),
        "roles": sum("role" in delta for delta in deltas),
        "endings": [(x["finish_reason"], x["stop_reason"]) for x in choices if x["finish_reason"]],
        "offsets": [offset for part in logprobs for offset in part.get("text_offset", [])],
        "ids": [token for choice in choices for token in choice.get("token_ids") or []],
        "prompts": [x["prompt_token_ids"] for x in chunks + choices if x.get("prompt_token_ids")],
        "usage": [chunks[-1]["usage"][f"{k}_tokens"] for k in ("prompt", "completion", "total")],
    }


def busy_decode(fleet):
    metrics = fleet.get("/metrics").text.splitlines()
    busy = [x for x in metrics if x.startswith("moriio_proxy_rank_requests{") and x[-2:] != " 0"]
    [decode] = [x for x in fleet.decodes if any(f":{x.port}" in line for line in busy)]
    return decode


def assert_resumed(fleet, expected, route, more, after, interrupt):
    fleet.wait_until_idle()
    before = fleet.metric("moriio_proxy_resumed_streams_total")
    chunks = stream(fleet, route, more, after, lambda: interrupt(busy_decode(fleet)))
    assert summary(chunks) == expected, f"cut after {after} chunks"
    assert fleet.metric("moriio_proxy_resumed_streams_total") == before + 1


def abort(decode):
    assert decode.post("/abort_requests").status_code == 200


@ROUTES
def test_an_abort_at_any_point_leaves_the_answer_as_it_was(resuming, plain, route):
    chunks = stream(plain, route, STOP)
    expected = summary(chunks)
    assert "🦜" in expected["text"] and expected["endings"] == [("stop", STOP["stop"][0])]
    # From the start, through the split characters, to inside the stop.
    last = len(chunks) - 5
    for after in (2, last // 2, 3 * last // 4, last):
        assert_resumed(resuming, expected, route, STOP, after, abort)
    resuming.assert_no_blocks_held()


@ROUTES
def test_a_client_that_asks_for_ids_gets_each_once(resuming, plain, route):
    more = {"return_token_ids": True, "max_tokens": 20}
    expected = summary(stream(plain, route, more))
    for after in (3, 8):
        assert_resumed(resuming, expected, route, more, after, abort)


def test_a_chat_with_tools_is_resumed_before_its_first_call(resuming, plain):
    tool = {"name": "feed", "parameters": {"type": "object", "properties": {}}}
    more = {"tools": [{"type": "function", "function": tool}], "max_tokens": 20}
    assert_resumed(resuming, summary(stream(plain, "chat", more)), "chat", more, 7, abort)


def test_drain_now_moves_a_stream(resuming, plain):
    more = {"max_tokens": 60}
    drained = []

    def drain(decode):
        drained.append(decode.address)
        assert resuming.cli("drain", "--now", *drained).returncode == 0

    expected = summary(stream(plain, "completions", more))
    assert_resumed(resuming, expected, "completions", more, 2, drain)
    assert resuming.cli("resume", *drained).returncode == 0
    resuming.assert_no_blocks_held()


@pytest.mark.parametrize(("route", "after"), [("completions", 19), ("chat", 4)])
def test_a_killed_decode_leaves_the_answer_as_it_was(resuming, plain, route, after):
    def kill(decode):
        os.killpg(decode.pid, signal.SIGKILL)
        eventually("it is dead", lambda: not decode.is_alive())
        resuming.decodes.remove(decode)

    assert_resumed(resuming, summary(stream(plain, route, STOP)), route, STOP, after, kill)
