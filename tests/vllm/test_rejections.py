"""Requests that prefill's leg would pass and decode's might not. They can kill old engines."""

import pytest
from harness import BOTH_WAYS, CONTEXT, chunks, eventually, outcome, send_legs, story

CHAT = "/v1/chat/completions"


def said(text):
    return [{"role": "user", "content": text}]


def chat_for(fleet):
    """In WRITE it takes prefill three steps, so that decode's rejection arrives in mid-prompt."""
    # A digit is a token, so the prompt is too few bytes for the proxy to doubt that it fits.
    return said(story() + ("7" * 220 if fleet.mode == "write" else ""))


def status_of(reply):
    """vLLM refuses some streams in their first event. The proxy makes that the status."""
    if reply.text.startswith('data: {"error"'):
        return chunks(reply)[0]["error"]["code"]
    return reply.status_code


def assert_no_harm(fleet, plain):
    fleet.assert_unharmed(plain)
    fleet.assert_no_blocks_held(after_rejection=True)


@pytest.mark.smoke
@BOTH_WAYS
def test_min_tokens_above_the_room_left_is_refused(fleet, plain, how):
    # An engine is slow over its first chat, and prefill would finish before the rejection.
    assert fleet.chat(messages=said("Hello"), max_tokens=2).status_code == 200
    body = {"messages": chat_for(fleet), "min_tokens": CONTEXT - 24} | how
    ours, theirs = fleet.post(CHAT, **body), plain.post(CHAT, **body)
    assert (ours.status_code, theirs.status_code) == (400, 400), ours.text
    assert "min_tokens" in ours.text
    assert_no_harm(fleet, plain)


@BOTH_WAYS
@pytest.mark.parametrize("room", [3, 1, 0])
def test_a_chat_with_no_limit_may_fill_the_context(fleet, plain, room, how):
    empty = plain.post("/tokenize", messages=said("a")).json()["count"]
    body = {"messages": said("a" + " a" * (CONTEXT - room - empty)), "temperature": 0} | how
    ours, theirs = (server.post(CHAT, ignore_eos=True, **body) for server in (fleet, plain))
    assert ours.status_code == theirs.status_code == (200 if room else 400), ours.text
    if room:
        assert outcome(ours) == outcome(theirs)
        assert outcome(ours)[1] == [CONTEXT - room, room, CONTEXT]
    assert_no_harm(fleet, plain)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
def test_fields_that_only_decode_sees_are_judged_alike(fleet, plain, stream):
    # Which of these are refused depends on the release.
    for doubtful in (
        {"stop": 7},
        {"stop": ["a", 7]},
        {"stop_token_ids": [10**6]},
        {"stop_token_ids": [-1]},
        {"stop_token_ids": ["a"]},
        {"stop_token_ids": 7},
        {"stream_options": 7},
        {"stream_options": {"include_usage": "perhaps"}},
        {"stream_options": {"include_usage": True}},
    ):
        body = {"messages": chat_for(fleet), "max_tokens": 2, "stream": stream} | doubtful
        ours, theirs = fleet.chat(**body), plain.chat(**body)
        assert ours.status_code == status_of(theirs), (doubtful, ours.text, theirs.text)
    assert_no_harm(fleet, plain)


@pytest.mark.smoke
@pytest.mark.destructive
@pytest.mark.only.with_args(lambda minor, _mode: 21 <= minor <= 23)
def test_the_short_id_kills_decode_but_not_behind_the_proxy(fleet, plain):
    [decode], prefill = fleet.decodes, fleet.prefills[0]
    # Prefill takes it, with a limit of 1. Decode names its cleanup from the body's `request_id`.
    body = {"prompt": story(), "max_tokens": 5000}

    assert fleet.complete(**body).status_code == 400
    fleet.assert_unharmed(plain)

    assert send_legs(prefill, decode, named=True, **body).status_code == 400
    fleet.assert_unharmed(plain)

    assert send_legs(prefill, decode, named=False, **body).status_code == 400
    eventually("decode dies", lambda: not decode.is_alive())
    assert "Cannot parse peer zmq_address from request_id" in decode.log.read_text()
