"""The proxy beside other real programs, with the demo's simulated fleet."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import pytest
import requests

ROOT = Path(__file__).resolve().parents[2]
PROXY = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug/moriio-proxy"


def eventually(what, condition):
    deadline = time.monotonic() + 90
    while True:
        with contextlib.suppress(requests.ConnectionError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)


def complete(url, key=None, **more):
    body = {"prompt": "a", "max_tokens": 8, "stream": True} | more
    headers = {"x-api-key": key} if key else {}
    return requests.post(f"{url}/v1/completions", json=body, headers=headers, timeout=60)


@pytest.fixture
def start():
    """Starts programs, and kills them when the test ends."""
    processes = []

    def start(*argv):
        processes.append(subprocess.Popen([str(word) for word in argv]))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def proxy(start):
    """Starts the binary with HTTP on a port and discovery on the next."""

    def proxy(port, *args):
        ports = (f"--port={port}", f"--service-discovery-port={port + 1}")
        process = start(PROXY, *args, "--host=127.0.0.1", *ports)
        url = f"http://127.0.0.1:{port}"
        eventually(f"{url} is ready", lambda: requests.get(f"{url}/ready", timeout=5).ok)
        return url, process

    return proxy
