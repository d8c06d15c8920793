"""The image, run as docs/deploying.md says."""

import os
import shutil
from pathlib import Path

import pytest
import requests
from clients import ask, begin, eventually, is_ready, states, status
from conftest import run

ROOT = Path(__file__).resolve().parents[2]
COMPOSE = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]


def test_it_serves_unprivileged_keeps_its_state_and_finishes_streams_at_sigterm(hosts, tmp_path):
    tmp_path.chmod(0o755)
    for name in ("api", "admin"):
        (tmp_path / name).write_text(f"{name}-key\n")
    docker = (
        "--read-only", "--cap-drop=ALL", "--health-interval=1s", f"--volume={tmp_path}:/keys:ro",
        f"--volume={hosts('state')}:/var/lib/moriio-proxy",
        "--env=MORIIO_PROXY_ADMIN_KEY_FILE=/keys/admin",
    )  # fmt: skip
    url = hosts.proxy(2, "--api-key-file=/keys/api", docker=docker)
    eventually(
        "it is healthy with no engine", lambda: hosts.inspect(2, "Health.Status") == "healthy"
    )
    assert run("docker", "exec", hosts(2), "id", "-u") == "65532"
    engines = [hosts.engine(10, "prefill"), hosts.engine(20, "decode"), hosts.engine(21, "decode")]
    serving = dict.fromkeys(engines, "serving")
    eventually("all serve", lambda: states(url, "api-key") == serving)
    assert requests.post(f"{url}/v1/completions", timeout=5).status_code == 401

    (tmp_path / "api").write_text("next-key\n")
    eventually("the new key works", lambda: "workers" in status(url, "next-key"))
    run("docker", "exec", hosts(2), "moriio-proxy", "drain", f"{engines[2]}:8000")
    streams = [begin(url, "next-key", tokens=200) for _ in range(16)]
    run("docker", "stop", "--time=130", hosts(2))
    for finish in streams:
        finish()
    assert hosts.inspect(2, "ExitCode") == "0"

    hosts.remove(2)
    hosts.proxy(2, "--api-key-file=/keys/api", docker=docker)
    drained = serving | {engines[2]: "draining"}
    eventually("the next container has the drain", lambda: states(url, "next-key") == drained)
    ask(url, "next-key")


def test_the_health_check_fails_when_the_proxy_hangs(hosts):
    checks = ("--health-interval=1s", "--health-timeout=2s", "--health-retries=1")
    hosts.proxy(2, "--port=9000", docker=("--init", *checks))
    eventually("it follows the flag", lambda: hosts.inspect(2, "Health.Status") == "healthy")
    init = hosts.inspect(2, "Pid")
    proxy = Path(f"/proc/{init}/task/{init}/children").read_text().split()[0]
    run("kill", "-STOP", proxy)
    eventually("it notices", lambda: hosts.inspect(2, "Health.Status") == "unhealthy")


@pytest.fixture
def compose_up(hosts):
    started = []
    env = os.environ | {"MORIIO_IMAGE": "moriio-proxy-test", "ENGINE_NETWORK": "127.0.0.0/8"}

    def compose_up(*files):
        started.append(
            [*COMPOSE, f"--project-name={hosts.prefix}", *(f"--file={x}" for x in files)]
        )
        run(*started[-1], "up", "--detach", "--no-build", env=env)

    yield compose_up
    for compose in started:
        run(*compose, "down", "--volumes", "--timeout=20", env=env)


def test_compose_up_shows_a_working_fleet(compose_up):
    url = "http://127.0.0.1:10001"
    compose_up(ROOT / "compose.yaml")
    eventually("it is ready", lambda: is_ready(url))
    eventually("its clients are served", lambda: status(url)["totals"]["output_tokens"] > 100)
    assert status(url)["problems"] == []


def test_the_compose_file_for_real_engines_can_save_its_state(compose_up, tmp_path):
    # It uses the host's network.
    loopback = tmp_path / "loopback.yaml"
    loopback.write_text("services: {moriio-proxy: {environment: {MORIIO_PROXY_HOST: 127.0.0.1}}}")
    compose_up(ROOT / "examples/compose/compose.yaml", loopback)
    found = eventually("it answers", lambda: status("http://127.0.0.1:10001"))
    assert found["state_file"].startswith("/var/lib/moriio-proxy/")
    assert not any("state file" in problem for problem in found["problems"])
