"""Containers as hosts, on internal networks that reach nothing else."""

import json
import subprocess
import uuid

import pytest

# For benchmarks (RFC 2544). They are not private, so only the rule for own subnets allows them.
NEAR, FAR = "198.18.7", "198.18.8"


def run(*argv, **options):
    argv = [str(word) for word in argv]
    return subprocess.check_output(argv, text=True, timeout=180, **options).strip()


class Hosts:
    """Each is known by the last byte of its address."""

    def __init__(self):
        self.prefix, self.names = f"moriio-test-{uuid.uuid4().hex[:8]}", set()
        for subnet in (NEAR, FAR):
            run(
                "docker", "network", "create", "--internal", f"--subnet={subnet}.0/24", self(subnet)
            )

    def __call__(self, number):
        return f"{self.prefix}-{number}"

    def start(self, number, *argv):
        self.names.add(self(number))
        place = (f"--network={self(NEAR)}", f"--ip={NEAR}.{number}")
        run("docker", "run", "--detach", f"--name={self(number)}", *place, *argv)

    def proxy(self, number, *flags, docker=()):
        self.start(number, *docker, "moriio-proxy-test", *flags)
        return f"http://{NEAR}.{number}:10001"

    def engine(self, number, role, *flags, docker=(), handshake_port=6301):
        config = {
            "kv_role": {"prefill": "kv_producer", "decode": "kv_consumer"}[role],
            "kv_connector_extra_config": {
                "proxy_ip": f"{NEAR}.2", "proxy_ping_port": 36367, "http_port": 8000,
                "handshake_port": handshake_port, "notify_port": 7301,
            },
        }  # fmt: skip
        transfer = f"--kv-transfer-config={json.dumps(config)}"
        self.start(number, *docker, "moriio-engine-test", transfer, *flags)
        return f"{NEAR}.{number}"

    def inspect(self, number, field):
        return run("docker", "inspect", f"--format={{{{.State.{field}}}}}", self(number))

    def remove(self, number):
        run("docker", "rm", "--force", "--volumes", self(number))
        self.names.remove(self(number))

    def route(self, verb, number, other):
        """With "add", the first host's packets to the other vanish."""
        inside = ("nsenter", "--net", f"--target={self.inspect(number, 'Pid')}")
        run(*inside, "ip", "route", verb, "blackhole", f"{NEAR}.{other}")

    def close(self):
        for name in self.names:
            subprocess.run(["docker", "logs", "--tail=30", name], timeout=60)
        if self.names:
            run("docker", "rm", "--force", "--volumes", *self.names)
        run("docker", "network", "rm", self(NEAR), self(FAR))
        run("docker", "volume", "rm", "--force", self("state"))


@pytest.fixture
def hosts():
    hosts = Hosts()
    yield hosts
    hosts.close()
