"""Clients of a proxy whose engines are `engine/vllm.py`."""

import contextlib
import hashlib
import json
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import requests


def eventually(what, condition, seconds=120):
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(requests.ConnectionError, requests.Timeout):
            if result := condition():
                return result
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.1)


def begin(url, key=None, tokens=4):
    """Starts a stream, and returns the function that reads and checks the rest."""
    prompt = uuid.uuid4().hex
    body = {"prompt": prompt, "max_tokens": tokens, "stream": True}
    headers = {"x-api-key": key} if key else {}
    reply = requests.post(
        f"{url}/v1/completions", json=body, headers=headers, stream=True, timeout=90
    )
    assert reply.status_code == 200, reply.text
    assert reply.headers["x-moriio-proxy-served-by"] == "pair"

    def finish():
        events = [json.loads(x[6:]) for x in reply.iter_lines() if x.startswith(b"data: {")]
        word = hashlib.sha256(prompt.encode()).hexdigest()[:8]
        assert "".join(x["choices"][0]["text"] for x in events) == f" {word}" * tokens

    return finish


def ask(url, key=None):
    begin(url, key)()


@contextlib.contextmanager
def load(url, key=None, tokens=20):
    """Every request that four clients send meanwhile must be answered rightly."""
    over, deadline = threading.Event(), time.monotonic() + 600

    def client():
        begin(url, key, tokens)()
        while not over.is_set() and time.monotonic() < deadline:
            begin(url, key, tokens)()

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client) for _ in range(4)]
        try:
            yield
        finally:
            over.set()
    for one in clients:
        one.result()


def status(url, key=None):
    headers = {"x-api-key": key} if key else {}
    return requests.get(f"{url}/workers", headers=headers, timeout=5).json()


def states(url, key=None):
    return {x["address"].rpartition(":")[0]: x["state"] for x in status(url, key)["workers"]}


def is_ready(url):
    return requests.get(f"{url}/ready", timeout=5).ok


def metric(url, name):
    lines = requests.get(f"{url}/metrics", timeout=5).text.splitlines()
    return sum(float(x.split()[-1]) for x in lines if x.startswith(f"moriio_proxy_{name}"))
