"""Clients that leave, and an engine that dies."""

import contextlib
import http.client
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import MODEL, eventually, outcome, story


@contextlib.contextmanager
def frozen(engines):
    """Holds requests at a chosen stage, by pausing the engines that come next."""
    for engine in engines:
        os.killpg(engine.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for engine in engines:
            os.killpg(engine.pid, signal.SIGCONT)


@contextlib.contextmanager
def client_that_leaves(fleet, stream, limit):
    body = {"model": MODEL, "prompt": story(), "max_tokens": limit, "ignore_eos": True}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", fleet.port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body | {"stream": stream}))
        yield
    eventually("it has left", lambda: fleet.metric("moriio_proxy_requests_in_flight") == 0)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
@pytest.mark.parametrize("stage", ["prefill", "handoff", "decode"])
def test_a_disconnect_frees_both_sides(fleet, plain, stage, stream):
    def generated():
        return fleet.decodes[0].metric("vllm:generation_tokens_total")

    def reached():
        if stage == "prefill":
            return fleet.metric("moriio_proxy_rank_requests") >= 2
        if stage == "handoff":
            return fleet.metric("moriio_proxy_prefill_seconds_count") > prefills
        return generated() > tokens + 2

    # Such a decode shows no first token, and cannot safely be closed before it.
    runs_on = not stream and fleet.minor < {"read": 31, "write": 35}[fleet.mode]
    limit = 30 if runs_on else 900
    prefills, tokens = fleet.metric("moriio_proxy_prefill_seconds_count"), generated()
    checks = fleet.metric("moriio_proxy_checks_total")
    paused = {"prefill": fleet.prefills, "handoff": fleet.decodes, "decode": []}[stage]
    with frozen(paused), client_that_leaves(fleet, stream, limit):
        eventually(f"it is at {stage}", reached)
    fleet.assert_no_blocks_held()
    if fleet.mode == "write" and not (runs_on or stream or stage == "decode"):
        # The proxy's own check makes six more, if one falls into this time.
        checked = fleet.metric("moriio_proxy_checks_total") - checks
        assert generated() <= tokens + 5 + 6 * checked
    elif not runs_on:
        assert generated() < tokens + 200
    elif stage == "decode":
        eventually("decode has run to its end", lambda: generated() >= tokens + limit)
    fleet.assert_unharmed(plain)


def test_a_success_frees_prefills_blocks_where_the_release_can(fleet):
    def held():
        return sum(map(fleet.held, fleet.prefills))

    before = held()
    assert fleet.complete(prompt=story()).status_code == 200
    fleet.assert_no_blocks_held()
    assert (held() > before) == fleet.prefill_never_frees


@pytest.mark.smoke
def test_status_warns_of_a_prefill_that_hangs_or_leaks(fleet):
    status = fleet.cli("status")
    assert status.returncode == 0, status.stdout + status.stderr
    hangs = fleet.mode == "write" and fleet.minor <= 22
    assert ("--max-num-batched-tokens" in status.stdout) == hangs, status.stdout
    assert ("never frees" in status.stdout) == fleet.prefill_never_frees, status.stdout


@pytest.mark.destructive
@pytest.mark.spare_prefill
def test_a_prefill_is_killed_in_mid_request(fleet, plain):
    def busy_prefills():
        workers = fleet.get("/workers").json()["workers"]
        busy = {worker["address"] for worker in workers if worker["ranks"][0]["tokens"]}
        return [engine for engine in fleet.prefills if f"127.0.0.1:{engine.port}" in busy]

    fleet.wait_until_idle()
    prompt, retries = story(filler=40), fleet.metric("moriio_proxy_retries_total")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(fleet.complete, prompt=prompt, stream=True)
        eventually("a prefill is computing", busy_prefills)
        [victim] = busy_prefills()
        os.killpg(victim.pid, signal.SIGKILL)
        assert outcome(reply.result()) == outcome(plain.complete(prompt=prompt, stream=True))
    assert fleet.metric("moriio_proxy_retries_total") > retries
    fleet.prefills.remove(victim)
    fleet.assert_no_blocks_held()
