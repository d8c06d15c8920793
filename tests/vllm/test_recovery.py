"""Restarts, bad links and hangs, on two prefills and two decodes. `-s` prints what each took."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import harness
import pytest
from harness import chunks, eventually, outcome, story

pytestmark = pytest.mark.only.with_args(harness.is_newest)

PORT = 24000
# The side whose handshake the other remembers, as it is that one's memory which is reached into.
REMEMBERED = {"read": "prefill", "write": "decode"}
SHORT = "--long-prompt-tokens=0"


@pytest.fixture(scope="module", params=["read", "write"])
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def engines(release, mode, tmp_path_factory):
    state = tmp_path_factory.mktemp(f"recovery-{mode}", numbered=False)
    flags = ("--prefill", 2, "--decode", 2)
    with harness.connected_engines(state, release, mode, PORT, *flags) as started:
        yield state, started


@pytest.fixture
def start_proxy(release, mode, engines, request):
    """Each test has a proxy of its own, which knows nothing of the faults before it."""
    state, started = engines
    log = state / f"proxy-{request.node.name}.log"

    def start(*flags, proved=True):
        stack.enter_context(harness.proxy(log, PORT, "--policy=round_robin", *flags))
        harness.wait_until_registered(log, started)
        fleet = harness.Fleet(PORT, release, mode, state, started)
        return fleet.proved() if proved else fleet

    with contextlib.ExitStack() as stack:
        yield start


@contextlib.contextmanager
def timed(what):
    began = time.monotonic()
    yield
    print(f"\n{what}: {time.monotonic() - began:.1f} s")


def ask(fleet):
    """A prompt, the answer to it, and the seconds that it took."""
    prompt, began = story(filler=3), time.monotonic()
    answer = outcome(fleet.complete(prompt=prompt, max_tokens=3, stream=True))
    return prompt, answer, time.monotonic() - began


def assert_right(fleet, asked):
    for prompt, answer, _ in asked:
        alone = fleet.prefills[1].complete(prompt=prompt, max_tokens=3, stream=True)
        assert answer == outcome(alone)


@contextlib.contextmanager
def trickle(fleet):
    """Sends requests one by one, each of which must get the right answer."""
    asked, stopping = [], threading.Event()

    def send():
        while not stopping.wait(1):
            asked.append(ask(fleet))

    def wait_for(count):
        wanted = len(asked) + count
        eventually(f"{count} more are answered", lambda: len(asked) >= wanted or sender.done())

    with ThreadPoolExecutor() as pool:
        sender = pool.submit(send)
        try:
            yield wait_for
        finally:
            stopping.set()
        sender.result()
    print(f"\n{len(asked)} requests, the slowest {max(took for *_, took in asked):.1f} s")
    assert_right(fleet, asked)


def broken_pairs(fleet):
    listed = fleet.get("/workers").json()["broken_pairs"]
    return {(pair["prefill"], pair["decode"], pair["cause"]) for pair in listed}


def pairs_of(fleet, engine, cause):
    pairs = [(prefill, decode) for prefill in fleet.prefills for decode in fleet.decodes]
    return {(pair[0].address, pair[1].address, cause) for pair in pairs if engine in pair}


def wait_until(fleet, engine, state):
    def has_state():
        workers = fleet.get("/workers").json()["workers"]
        handshake = f"handshake:{engine.kv_ports[0]},"
        return any(x["state"] == state and handshake in x["zmq_address"] for x in workers)

    eventually(f"{engine.name} is {state}", has_state)


def assert_all_sound(fleet, *flags):
    verified = fleet.cli("verify", SHORT, *flags)
    assert "4 sound, 0 broken" in verified.stdout, verified.stdout + verified.stderr


def first_of(fleet, role):
    return {"prefill": fleet.prefills, "decode": fleet.decodes}[role][0]


@pytest.mark.destructive
@pytest.mark.only.with_args(lambda _minor, mode: mode == "write")
def test_nothing_is_pushed_to_a_restarted_decode(fleet, plain):
    """One push would kill the prefill. This uses the shared fleet, to spare starting another."""
    [decode] = fleet.decodes
    assert fleet.cli("verify", SHORT).returncode == 0
    decode.restart(new_handshake_port=False)
    wait_until(fleet, decode, "serving")
    assert broken_pairs(fleet) == pairs_of(fleet, decode, "restart")
    assert fleet.get("/ready").status_code == 503
    assert "was not tried" in fleet.cli("verify").stdout
    decode.restart(new_handshake_port=True)
    wait_until(fleet, decode, "serving")
    fleet.assert_unharmed(plain)


def test_a_restart_that_leaves_stale_handshakes_fails_no_request(start_proxy):
    fleet = start_proxy()
    engine = first_of(fleet, REMEMBERED[fleet.mode])
    assert_all_sound(fleet)
    stale = pairs_of(fleet, engine, "restart")
    with trickle(fleet) as wait_for:
        engine.restart(new_handshake_port=False)
        with timed("from its /health to the stale pairs being named"):
            eventually("they are named", lambda: broken_pairs(fleet) == stale)
        wait_for(6)
        status = fleet.cli("status")
        print(status.stdout)
        named = [line for line in status.stdout.splitlines() if "handshake_port" in line]
        assert status.returncode == 0 and any(engine.address in line for line in named)
        assert "2 sound, 2 broken" in fleet.cli("verify", SHORT).stdout

        engine.restart(new_handshake_port=True)
        with timed("from its /health on a new handshake port to serving"):
            wait_until(fleet, engine, "serving")
        eventually("its pairs have passed", lambda: not broken_pairs(fleet))
        wait_for(4)
    assert_all_sound(fleet)


def test_a_restart_of_the_other_side_breaks_no_pair(start_proxy):
    fleet = start_proxy()
    [role] = set(REMEMBERED.values()) - {REMEMBERED[fleet.mode]}
    engine = first_of(fleet, role)
    assert_all_sound(fleet)
    with trickle(fleet) as wait_for:
        engine.restart(new_handshake_port=False)
        wait_until(fleet, engine, "serving")
        wait_for(6)
        assert {cause for *_, cause in broken_pairs(fleet)} <= {"unproven"}
    assert_all_sound(fleet)


def test_a_pair_that_is_corrupt_from_the_start_answers_no_client(start_proxy, engines):
    state, started = engines
    prefill, decode = started["prefill"][0], started["decode"][0]
    control = state / f"drop.{prefill.name}.{decode.name}"
    control.touch()
    try:
        fleet = start_proxy(proved=False)
        wrong = (prefill.address, decode.address, "wrong_text")
        with trickle(fleet) as wait_for:
            eventually("it is out", lambda: wrong in broken_pairs(fleet))
            wait_for(6)
    finally:
        control.unlink()


def test_the_background_check_takes_a_corrupt_pair_out_until_it_is_mended(start_proxy):
    fleet = start_proxy("--verify-interval-secs=12")
    prefill, decode = fleet.prefills[0], fleet.decodes[0]
    wrong = {(prefill.address, decode.address, "wrong_text")}
    with fleet.corrupting(prefill, decode):
        with timed("from corruption to the pair being out"):
            eventually("it is out", lambda: broken_pairs(fleet) == wrong)
        assert_right(fleet, [ask(fleet) for _ in range(6)])
        problems = fleet.get("/workers").json()["problems"]
        assert any(prefill.address in x and decode.address in x for x in problems), problems
    with timed("from the mending to the pair being back"):
        eventually("it is back", lambda: not broken_pairs(fleet))


@pytest.mark.parametrize("part", ["instance", "core"])
def test_what_waits_on_a_stopped_decode_moves(start_proxy, part):
    """With only its core stopped, its `/health` stays 200."""
    fleet = start_proxy()
    engine = fleet.decodes[0]
    assert_right(fleet, [ask(fleet) for _ in range(8)])
    process = {"instance": -engine.pid, "core": engine.core_pid()}[part]
    os.kill(process, signal.SIGSTOP)
    try:
        with timed(f"four requests, with a decode's {part} stopped"), ThreadPoolExecutor(4) as pool:
            asked = list(pool.map(ask, [fleet] * 4))
        assert part == "instance" or engine.is_alive()
    finally:
        os.kill(process, signal.SIGCONT)
    assert fleet.metric("moriio_proxy_retries_total") > 0
    # Each deadline that would otherwise end the wait is minutes long.
    assert max(took for *_, took in asked) < 60
    assert_right(fleet, asked)
    chunks(engine.complete(prompt="a", max_tokens=1))
    wait_until(fleet, engine, "serving")
    assert_all_sound(fleet)


def test_the_runbook_upgrades_an_engine_with_no_failed_request(start_proxy):
    """The steps of docs/operations.md, with an engine that is away long enough to be forgotten."""

    def is_gone():
        return any(x["address"] == engine.address for x in fleet.get("/workers").json()["gone"])

    def served():
        return engine.metric("vllm:request_success_total")

    fleet = start_proxy("--forget-after-secs=10")
    engine = first_of(fleet, REMEMBERED[fleet.mode])
    assert_all_sound(fleet)
    with trickle(fleet) as wait_for, timed("the runbook"):
        assert "is drained" in fleet.cli("drain", engine.address).stdout
        os.kill(engine.pid, signal.SIGTERM)
        eventually("it is forgotten", is_gone)
        engine.restart(new_handshake_port=True)
        wait_until(fleet, engine, "draining")
        wait_for(3)
        assert served() == 0
        assert_all_sound(fleet)
        assert "is serving" in fleet.cli("resume", engine.address).stdout
        before = served()
        wait_for(4)
        assert served() > before
