"""A returning turn that its decode serves alone."""

import json

import pytest
from harness import chunks, story

pytestmark = pytest.mark.only.with_args(lambda minor, mode: minor >= (33 if mode == "read" else 32))

# Long words, so that the 4 KiB which the proxy needs fit the rig's context.
PADDING = "Neighbourhood veterinarians recommend nutritious breakfasts throughout winter. " * 60
APIS = {
    "chat": ("/v1/chat/completions", "messages", "max_tokens"),
    "responses": ("/v1/responses", "input", "max_output_tokens"),
    "messages": ("/v1/messages", "messages", "max_tokens"),
}


def text_of(reply):
    """The answer in a reply or a stream of any of the three APIs."""
    assert reply.status_code == 200, reply.text
    if reply.headers["content-type"].startswith("application/json"):
        [whole] = chunks(reply)
        if "choices" in whole:
            return whole["choices"][0]["message"]["content"]
        return (whole.get("output") or [whole])[0]["content"][0]["text"]
    text = ""
    for line in reply.text.splitlines():
        event = json.loads(line[6:]) if line.startswith("data: {") else {}
        delta = (event.get("choices") or [event])[0].get("delta") or {}
        text += delta if isinstance(delta, str) else delta.get("content") or delta.get("text") or ""
    return text


@pytest.mark.parametrize(
    "api", [pytest.param("chat", marks=pytest.mark.quick), "responses", "messages"]
)
def test_later_turns_match_and_move_no_kv(fleet, plain, api):
    if api == "messages" and fleet.minor < 34:
        pytest.skip("a prefill serves this route alone")
    path, prompt_key, limit_key = APIS[api]
    messages = []
    turns = [
        (f"{story()} unknown to the vet. {PADDING}What is its name?", False, "pair"),
        ("What colour is the parrot?", False, "decode"),
        ("Who keeps it?", True, "decode"),
    ]
    for question, stream, shape in turns:
        messages.append({"role": "user", "content": question})
        body = {prompt_key: messages, limit_key: 8, "temperature": 0, "stream": stream}
        before = fleet.moved()
        reply = fleet.post(path, **body)
        answer = text_of(reply)
        assert answer and answer == text_of(plain.post(path, **body))
        assert reply.headers["X-Moriio-Proxy-Served-By"] == shape
        assert (fleet.moved() > before) == (shape == "pair")
        assert "127.0.0.1" not in reply.text
        if api == "chat" and not stream:
            usage = reply.json()["usage"]
            cached = usage["prompt_tokens_details"]["cached_tokens"]
            assert usage["prompt_tokens"] > 512  # Enough for decode to be given prefill's ids.
            assert (cached > usage["prompt_tokens"] - 96) == (shape == "decode")
        messages.append({"role": "assistant", "content": answer})
    fleet.assert_no_blocks_held()
