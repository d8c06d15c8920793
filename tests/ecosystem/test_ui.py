import os
import shutil

import msgpack
import pytest
import zmq
from conftest import complete, eventually
from selenium import webdriver

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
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


def test_the_page_asks_for_the_key_and_shows_text_as_text(proxy, browser):
    def shown(selector):
        return (
            browser.execute_script(
                "return document.querySelector(arguments[0])?.innerText", selector
            )
            or ""
        )

    url, process = proxy(23011, "demo", "--api-key=secret")
    browser.get(f"{url}/ui")
    eventually("it asks", lambda: shown("#state") == "Key needed")
    assert "127.0.0.1" not in browser.page_source
    browser.find_element("id", "key").send_keys("secret\n")
    eventually("it shows the fleet", lambda: shown("#fleet").count("serving") == 4)
    assert shown("#fleet").count(" req, ") == 6

    def charts_move():
        complete(url, "secret")
        return all(
            shown(f"#{x} .now") not in ("", "0", "–") for x in ("requests", "tokens", "ttft")
        )

    eventually("the charts move", charts_move)
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.connect("tcp://127.0.0.1:23012")
        dealer.send(msgpack.packb({"type": "P", "http_address": MARKUP}))
        eventually("it shows the ping", lambda: MARKUP in shown("#pings"))
    assert browser.find_elements("tag name", "img") == []
    fetched = browser.execute_script(
        "return performance.getEntriesByType('resource').map(x => x.name)"
    )
    assert set(fetched) == {f"{url}/workers"}

    process.kill()
    eventually("it says so", lambda: "No answer" in shown("#state"))
