import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import requests
from conftest import complete, eventually

BALANCER = "http://127.0.0.1:23050"
PING_PERIOD = 3
# No retries, so that a dropped request shows.
HAPROXY = """
defaults
    mode http
    retries 0
    timeout connect 5s
    timeout client 60s
    timeout server 60s
listen proxy
    bind 127.0.0.1:23050
    option httpchk GET /ready
    default-server check inter 200ms fall 1 rise 1
    server a 127.0.0.1:23030
    server b 127.0.0.1:23040
"""


def text(reply):
    assert reply.status_code == 200 and reply.text.endswith("[DONE]\n\n"), reply.text
    events = [json.loads(line[6:]) for line in reply.text.split("\n") if line.startswith("data: {")]
    return "".join(event["choices"][0]["text"] for event in events)


def served(url):
    return requests.get(f"{url}/workers", timeout=5).json()["totals"]["requests"]


def test_no_request_fails(start, proxy, tmp_path):
    # The demo holds the engines and relays their pings. It gets no traffic.
    source, _ = proxy(23020, "demo", "--traffic-secs=0", "--peer=127.0.0.1:23031,127.0.0.1:23041")
    replicas = {port: proxy(port, "--shutdown-delay-secs=2") for port in (23030, 23040)}
    (tmp_path / "haproxy.cfg").write_text(HAPROXY)
    start("haproxy", "-db", "-f", tmp_path / "haproxy.cfg")
    eventually("it balances", lambda: requests.get(f"{BALANCER}/ready", timeout=5).ok)
    wanted, done = text(complete(source, max_tokens=40)), threading.Event()

    def client():
        count, deadline = 0, time.monotonic() + 120
        while not done.is_set() and time.monotonic() < deadline:
            assert text(complete(BALANCER, max_tokens=40)) == wanted
            count += 1
        return count

    with ThreadPoolExecutor(16) as pool:
        clients = [pool.submit(client) for _ in range(16)]
        try:
            for port, (url, process) in replicas.items():
                eventually("it has traffic", lambda url=url: served(url) > 16)
                process.terminate()
                assert process.wait(60) == 0
                began = time.monotonic()
                proxy(port, "--shutdown-delay-secs=2")
                print(f"ready after {(time.monotonic() - began) / PING_PERIOD:.1f} ping periods")
                eventually("it has traffic again", lambda url=url: served(url) > 16)
        finally:
            done.set()
    print(f"{sum(client.result() for client in clients)} requests, none failed")
