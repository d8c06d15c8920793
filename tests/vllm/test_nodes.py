"""DP instances on two nodes each, of which a ping names only the head."""

import json
import os
import signal

import harness
import pytest
import requests
from harness import eventually, story

pytestmark = pytest.mark.only.with_args(harness.is_newest)

HOSTS = ["127.0.0.1", "127.0.0.2"]
EVENTS = json.dumps({"enable_kv_cache_events": True, "endpoint": "tcp://*:0"})
PUBLISHING = f"--decode-args=--kv-events-config '{EVENTS}'"


def on_two_nodes(state, release, moe, mode, dp, *flags):
    flags += ("--model", moe, "--reference", "--dp", dp, "--nodes", 2)
    return harness.fleet(state, release, mode, *flags, port=21500)


def logprobs(reply):
    [chunk] = harness.chunks(reply)
    return chunk["choices"][0]["logprobs"]["token_logprobs"]


def assert_as_plain(fleet, pin=None):
    body = {"model": fleet.model, "prompt": story(4), "temperature": 0, "logprobs": 1}
    body |= {"max_tokens": 6, "ignore_eos": True}
    headers = {"x-moriio-proxy-pin": pin} if pin else {}
    url = f"{fleet.url}/v1/completions"
    reply = requests.post(url, json=body, headers=headers, timeout=harness.TIMEOUT)
    wanted = logprobs(fleet.references[0].complete(**body))
    assert logprobs(reply) == pytest.approx(wanted, abs=1e-4)


def assert_every_rank_moves_kv(fleet, dp):
    [prefill], [decode] = fleet.prefills, fleet.decodes
    for rank in range(dp):
        for other in (rank, dp - 1 - rank):
            before = fleet.moved()
            assert_as_plain(fleet, f"{prefill.address}/{rank} {decode.address}/{other}")
            eventually("KV has moved", lambda before=before: fleet.moved() > before)
    assert_as_plain(fleet)


def workers(fleet):
    return fleet.get("/workers").json()["workers"]


@pytest.mark.parametrize(
    ("mode", "dp"), [pytest.param("write", 2, marks=pytest.mark.quick), ("write", 4), ("read", 4)]
)
def test_every_rank_is_used_with_no_table(release, moe, tmp_path, mode, dp):
    flags = [PUBLISHING] if mode == "write" else []
    with on_two_nodes(tmp_path, release, moe, mode, dp, *flags) as fleet:
        assert_every_rank_moves_kv(fleet, dp)
        assert [worker["nodes"] for worker in workers(fleet)] == [2, 2]
        eventually("its nodes show", lambda: workers(fleet)[0]["hosts"] == HOSTS)
        assert fleet.get("/workers").json()["problems"] == []

        [decode] = fleet.decodes
        os.killpg(decode.node_pids[1], signal.SIGKILL)
        if mode == "read":
            # Nothing names a READ decode's other nodes, so it takes a request to find out.
            assert fleet.complete(prompt=story()).status_code >= 500
        eventually("it is down", lambda: workers(fleet)[1]["state"] == "down")
        # A head that is busy, as with a check, dies before its node is missed.
        reasons = (f"its node {HOSTS[1]} is gone", "any of its 2 nodes may have died")
        status = fleet.cli("status").stdout
        assert any(reason in status for reason in reasons), status
        if (mode, dp) == ("write", 4):
            decode.restart(new_handshake_port=True)
            eventually("it is back", lambda: fleet.get("/ready").status_code == 200)
            assert_every_rank_moves_kv(fleet, dp)


@pytest.mark.parametrize("balancing", [[], ["--hybrid-lb"]], ids=["headless", "hybrid"])
def test_the_head_serves_until_a_table_names_the_rest(
    release, moe, tmp_path, monkeypatch, balancing
):
    config = tmp_path / "proxy.toml"
    config.write_text("config_version = 1")
    monkeypatch.setenv("MORIIO_PROXY_CONFIG", str(config))
    with on_two_nodes(tmp_path, release, moe, "write", 4, *balancing) as fleet:
        for _ in range(4):
            assert_as_plain(fleet)
        assert "only 2 of 4 DP ranks are used" in fleet.cli("status").stdout

        table = "[[instance]]\naddress = '{}'\nhosts = {}\n"
        engines = fleet.prefills + fleet.decodes
        config.write_text("".join(table.format(x.address, HOSTS) for x in engines))
        fleet.reload()
        eventually("all are used", lambda: [len(x["ranks"]) for x in workers(fleet)] == [4, 4])
        eventually("it is ready", lambda: fleet.get("/ready").status_code == 200)
        assert_every_rank_moves_kv(fleet, 4)
