import json
import os
import shutil

import msgpack
import pytest
import requests
import zmq
from conftest import complete, eventually
from selenium import webdriver

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in ("headless", "disable-dev-shm-usage", "no-proxy-server"):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:  # Chromium's sandbox does not start as root.
        options.add_argument("--no-sandbox")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        yield driver


@pytest.fixture
def shown(browser):
    script = "return document.querySelector(arguments[0])?.innerText"
    yield lambda selector: browser.execute_script(script, selector) or ""
    browser.get("about:blank")
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_the_page_asks_for_the_key_and_shows_text_as_text(proxy, browser, shown, tmp_path):
    config = tmp_path / "proxy.toml"
    config.write_text('[[tenant]]\nname = "chat"\nkey = "chat-key"\nmax_concurrent_requests = 7\n')
    url, process = proxy(
        23011, "demo", "--traffic-secs=0", "--api-key=secret", f"--config={config}"
    )
    browser.get(f"{url}/ui")
    eventually("it asks", lambda: shown("#state") == "Key needed")
    assert "127.0.0.1" not in browser.page_source
    browser.find_element("id", "key").send_keys("secret\n")
    eventually("it shows the fleet", lambda: shown("#fleet").count("serving") == 4)
    assert len(browser.find_elements("css selector", "#fleet .level")) == 6
    complete(url, "chat-key")
    eventually("it counts the tenant's request", lambda: "chat\t0 of 7\t1\t" in shown("#tenants"))

    def charts_move():
        complete(url, "secret")
        return all(
            shown(f"#{x} .now") not in ("", "0", "–")
            for x in ("requests", "tokens", "ttft", "tpot")
        )

    eventually("the charts move", charts_move)

    def reports():
        complete(url, "secret")
        return all(x in shown("#report") for x in ("is the limit", "hand-off", "Slowest pair"))

    eventually("it shows the report", reports)
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.connect("tcp://127.0.0.1:23012")
        dealer.send(msgpack.packb({"type": "P", "http_address": MARKUP}))
        eventually("it shows the ping", lambda: MARKUP in shown("#pings"))
    complete(url, "chat-key", user=MARKUP)
    browser.find_element("id", "text").send_keys("onerror")
    eventually("it finds the user's request", lambda: "Slowest: 1 of 1" in shown("#lists"))
    assert f"chat\t{MARKUP}" in shown("#lists")
    assert "1 key refused" not in shown("#summary")
    complete(url, "mistyped")
    eventually("it counts the wrong key", lambda: "refused" in shown("#summary"))
    assert browser.find_elements("tag name", "img") == []
    fetched = browser.execute_script(
        "return performance.getEntriesByType('resource').map(x => x.name)"
    )
    paths = ("workers", "report", "timeline", "requests")
    assert {x.partition("?")[0] for x in fetched} == {f"{url}/{path}" for path in paths}
    assert f"{url}/timeline?window_secs=3600" in fetched

    process.kill()
    eventually("it says so", lambda: "No answer" in shown("#state"))


def test_the_first_line_is_the_incident(proxy, browser, shown):
    # The demo's decodes take 15 ms a token, and its own clients keep them busy.
    url, _ = proxy(23015, "demo", "--target-ttft-ms=2000", "--target-tpot-ms=1")
    browser.get(f"{url}/ui")
    eventually("it says so", lambda: "of requests miss a target" in shown("#state"))
    assert "target 1 ms" in shown("#tpot") and shown("#tpot .bad")
    assert "target 2.00 s" in shown("#ttft") and not shown("#ttft .bad")
    eventually("it names the side", lambda: "had slow tokens, on a decode" in shown("#report"))

    address = requests.get(f"{url}/workers", timeout=30).json()["workers"][0]["address"]
    requests.post(f"{url}/workers/{address}/drain", timeout=30).raise_for_status()
    eventually("the timeline has it", lambda: f"{address} is drain" in shown("#events"))


def large_broken_fleet(status):
    """64 instances of DP8, made of the demo's. Those at fault come last."""
    workers = []
    for number in range(64):
        like = status["workers"][0 if number < 24 else -1]
        ranks = [like["ranks"][0] | {"rank": rank} for rank in range(8)]
        workers.append(like | {"address": f"127.0.1.{number}:8100", "dp_size": 8, "ranks": ranks})
    workers[-1] |= {"state": "down", "reason": MARKUP}
    workers[-2]["ranks"][5]["hung"] = True
    pair = {"decode": "127.0.1.61:8100", "prefill_rank": None, "decode_rank": None}
    return status | {
        "workers": workers,
        "broken_pairs": [
            pair | {"prefill": x["address"], "cause": "failing"} for x in workers[:24]
        ],
        "gone": [
            {"role": "decode", "address": "127.0.2.1:1", "drained": False, "last_seen_secs": 9}
        ],
    }


def test_a_large_fleet_fits_a_phone_with_what_is_broken_first(proxy, browser, shown):
    url, _ = proxy(23013, "demo")

    def fleet():
        status = requests.get(f"{url}/workers", timeout=30).json()
        return [x["state"] for x in status["workers"]] == ["serving"] * 4 and status

    status = large_broken_fleet(eventually("all serve", fleet))
    width, height = 390, 844
    screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get(f"{url}/ui")
    browser.execute_script(
        """const [status, real] = [arguments[0], fetch];
        fetch = async (path, init) =>
            path === "workers" ? new Response(status) : real(path, init);""",
        json.dumps(status),
    )
    eventually("it shows them", lambda: "63 of 64 instances" in shown("#summary"))

    def boxes(selector):
        script = """return [...document.querySelectorAll(arguments[0])]
            .map(x => x.getBoundingClientRect().toJSON())"""
        return browser.execute_script(script, selector)

    assert shown("#state") == "2 instances are in trouble · Pairs are out"
    states = boxes(".tile .load > :first-child")
    assert len(states) == 64
    assert all(0 <= box["left"] < box["right"] <= width for box in states)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert boxes("#fleet")[0]["height"] < 3 * height
    assert all(0 < box["bottom"] <= height for box in boxes("#troubled, #pairs, #gone"))
    words = " ".join(shown("#troubled").split())
    assert f"impaired decode 127.0.1.62:8100 down decode 127.0.1.63:8100 {MARKUP}" in words
    assert "24 (24 with decode 127.0.1.61:8100)" in shown("#pairs")
    assert "127.0.2.1:1" in shown("#gone")
    assert browser.find_elements("tag name", "img") == []

    browser.execute_script("document.getElementById('decode-127.0.1.62:8100').open = true")
    assert "5 no progress" in shown(".tile[open]")
