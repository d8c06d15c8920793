"""The proxy answers as one plain vLLM does."""

import pytest
from harness import BOTH_WAYS, chunks, outcome, story


def assert_needs_newer_prefill(reply):
    assert reply.status_code == 400 and "only from vLLM 0.28" in reply.text, reply.text


@pytest.mark.quick
@pytest.mark.smoke
@BOTH_WAYS
def test_greedy_text_matches_and_kv_moves(fleet, plain, how):
    before, prompt = fleet.moved(), story()
    reply = fleet.complete(prompt=prompt, **how)
    assert outcome(reply) == outcome(plain.complete(prompt=prompt, **how))
    assert "127.0.0.1" not in reply.text
    assert fleet.moved() > before

    before, messages = fleet.moved(), [{"role": "user", "content": story()}]
    assert outcome(fleet.chat(messages=messages, **how)) == outcome(
        plain.chat(messages=messages, **how)
    )
    assert fleet.moved() > before


@pytest.mark.quick
@BOTH_WAYS
def test_batches_and_seeded_samples_match(fleet, plain, how):
    body = {"prompt": [story(), story()], "n": 2, "seed": 7, "temperature": 1.5} | how
    choices, usage = outcome(fleet.complete(**body))
    assert (choices, usage) == outcome(plain.complete(**body))
    assert choices[0] != choices[1]


@pytest.mark.quick
def test_prompt_logprobs_match(fleet, plain):
    body = {"prompt": [story(), story()], "echo": True, "logprobs": 1, "max_tokens": 1}
    ours, theirs = (chunks(server.complete(**body))[0]["choices"] for server in (fleet, plain))
    for got, wanted in zip(ours, theirs, strict=True):
        got, wanted = (choice["logprobs"]["token_logprobs"][1:] for choice in (got, wanted))
        assert got == pytest.approx(wanted, abs=1e-3)


def test_a_first_token_that_stops_still_hands_over(fleet, plain):
    prompt = story()
    first = plain.complete(prompt=prompt, max_tokens=1, return_token_ids=True).json()["choices"][0]
    for stop in ({"stop_token_ids": first["token_ids"]}, {"stop": [first["text"]]}):
        body = {"prompt": prompt} | stop
        assert outcome(fleet.complete(**body)) == outcome(plain.complete(**body))


def test_a_prompt_of_one_token_does_not_hang(fleet, plain):
    """A WRITE decode before 0.32 would wait for a second transfer."""
    reply = fleet.complete(prompt="a")
    if fleet.prefill_serves_alone:
        assert outcome(reply) == outcome(plain.complete(prompt="a"))
    else:
        assert reply.status_code == 400, reply.text
    fleet.assert_no_blocks_held(after_rejection=True)


@pytest.mark.parametrize(
    "more",
    [
        {"max_tokens": 1},
        {"max_tokens": 0, "echo": True},
        {"min_tokens": 5, "stop": ["."]},
        {"use_beam_search": True, "n": 2, "max_tokens": 3},
        {"truncate_prompt_tokens": -1, "max_tokens": 1000, "stop": [" "]},
        {"truncate_prompt_tokens": 20},
        {"structured_outputs": {"choice": [" Gizmo", " Mango"]}},
        {"a_field_of_the_future": {"z": 1, "a": 2}},
    ],
    ids="+".join,
)
def test_unusual_requests_match(fleet, plain, more):
    body = {"prompt": story()} | more
    reply = fleet.complete(**body)
    alone = "use_beam_search" in more or more.get("truncate_prompt_tokens") == -1
    if alone and not fleet.prefill_serves_alone:
        assert_needs_newer_prefill(reply)
    else:
        assert outcome(reply) == outcome(plain.complete(**body))


@pytest.mark.quick
@BOTH_WAYS
def test_rejections_match_and_leak_nothing(fleet, plain, how):
    for wrong in (
        {"max_tokens": 5000},
        {"max_tokens": 0},
        {"model": "no-such-model"},
        {"n": 2},
        {"temperature": -1},
    ):
        body = {"prompt": story()} | wrong | how
        ours, theirs = fleet.complete(**body), plain.complete(**body)
        assert ours.status_code == theirs.status_code, ours.text
        ours, theirs = ours.json()["error"], theirs.json()["error"]
        if "model" in wrong:  # Only newer releases go on to list the valid names.
            assert ours.pop("message").startswith(theirs.pop("message"))
        # With no engine that can safely judge a request, the proxy refuses it in its own words.
        for key in theirs if fleet.prefill_serves_alone else ("type", "code"):
            assert ours[key] == theirs[key]
    fleet.assert_no_blocks_held(after_rejection=True)


@BOTH_WAYS
def test_token_generation_matches(fleet, plain, how):
    tokens = fleet.post("/tokenize", prompt=story()).json()["tokens"]
    assert "parrot" in fleet.post("/detokenize", tokens=tokens).json()["prompt"]
    # On this route, vLLM before 0.32 loses samples or fails unless they keep in step.
    samples = 2 if fleet.minor >= 32 else 1
    sampling = {"max_tokens": 5, "n": samples, "seed": 3, "temperature": 1.5}
    body, before = {"token_ids": tokens, "sampling_params": sampling} | how, fleet.moved()
    ours, theirs = (server.post("/inference/v1/generate", **body) for server in (fleet, plain))
    if not fleet.prefill_serves_alone:
        return assert_needs_newer_prefill(ours)
    assert outcome(ours) == outcome(theirs)
    assert (fleet.moved() > before) == (fleet.minor >= 29)
    assert "127.0.0.1" not in ours.text


@BOTH_WAYS
def test_cached_tokens_are_prefills_figure(fleet, how):
    def cached(prompt):
        usage = chunks(fleet.complete(prompt=prompt, max_tokens=2, **how))[-1]["usage"]
        # Before 0.24, vLLM leaves out a figure of 0.
        absent = {"cached_tokens": 0} if fleet.minor < 24 else None
        return (usage.get("prompt_tokens_details") or absent)["cached_tokens"]

    prompt = story(filler=4)
    assert cached(prompt) == 0
    assert cached(prompt) >= 64
    # vLLM resets nothing while it holds a block.
    fleet.assert_no_blocks_held()
    assert fleet.post("/reset_prefix_cache").status_code == 200
    if not any(map(fleet.held, fleet.prefills)):
        assert cached(prompt) == 0


@pytest.mark.quick
def test_verify_passes_and_then_sees_lost_kv(fleet):
    sound = fleet.cli("verify")
    assert sound.returncode == 0, sound.stdout + sound.stderr
    (fleet.state / "drop").touch()
    try:
        broken = fleet.cli("verify")
    finally:
        (fleet.state / "drop").unlink()
        is_ready = fleet.get("/ready").ok
        mended = fleet.cli("verify", "--long-prompt-tokens=0")
    print(sound.stdout, broken.stdout)
    # With no reference, a missed answer takes no pair out.
    assert is_ready != fleet.prefill_serves_alone
    assert mended.returncode == 0 and fleet.get("/ready").ok, mended.stdout + mended.stderr
    assert broken.returncode == 1 and " 0 sound" in broken.stdout
    assert f"BROKEN prefill 127.0.0.1:{fleet.prefills[0].port}/0" in broken.stdout
