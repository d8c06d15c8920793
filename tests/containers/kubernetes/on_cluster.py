"""The chart and the engines' example, on the cluster that `run` starts. The tests go in order.

LeaderWorkerSet's controller is not there, so its pods are made here, from the example's template.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml
from clients import ask, begin, eventually, load, states, status
from conftest import run

ROOT = Path(__file__).resolve().parents[3]
EXAMPLE = ROOT / "examples/leaderworkerset.yaml"
SCRIPTS, PREFILL, DECODE = yaml.safe_load_all(EXAMPLE.read_text())
NODE = "10.250.0.1"
HELM = (
    "helm", "upgrade", "--install", "moriio-proxy", ROOT / "charts/moriio-proxy",
    "--set=image.repository=moriio-proxy-test,image.tag=latest,resources.requests.cpu=10m",
    "--set=config.allow_instance={10.250.0.0/24}",
)  # fmt: skip


def apply(*objects):
    run("kubectl", "apply", "--filename=-", input=yaml.safe_dump_all(objects))


def get(*names):
    return json.loads(run("kubectl", "get", "--output=json", *names))


def set_api_key(key):
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "moriio-proxy-keys"}}
    apply(secret | {"stringData": {"api-key": key, "admin-key": "admin"}})


def pod(group, name, variables=(), **changes):
    template = json.loads(json.dumps(group["spec"]["leaderWorkerTemplate"]["workerTemplate"]))
    (container,) = template["spec"]["containers"]
    container |= {"image": "moriio-engine-test", "imagePullPolicy": "Never", "resources": {}}
    container["env"] += [{"name": name, "value": str(x)} for name, x in dict(variables).items()]
    template["metadata"]["name"] = name
    template["spec"] |= changes
    return template | {"apiVersion": "v1", "kind": "Pod"}


def start_prefill():
    """Two pods, which cannot both have the one node's network."""
    group = {"LWS_LEADER_ADDRESS": "prefill-0.prefill.default", "LWS_GROUP_SIZE": 2}
    for index in range(2):
        name, variables = f"prefill-{index}", group | {"LWS_WORKER_INDEX": index}
        apply(pod(PREFILL, name, variables, hostNetwork=False, hostname=name, subdomain="prefill"))


def serves(url, key):
    def all_serve():
        found = status(url, key)
        return found["ready"] and [x["state"] for x in found["workers"]].count("serving") == 2

    eventually("a pair serves", all_serve)
    ask(url, key)


@pytest.fixture(scope="module")
def url():
    set_api_key("first")
    run(*HELM)
    names = {"clusterIP": "None", "publishNotReadyAddresses": True}
    names["selector"] = PREFILL["spec"]["leaderWorkerTemplate"]["workerTemplate"]["metadata"][
        "labels"
    ]
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "prefill"}}
    apply(SCRIPTS, service | {"spec": names}, pod(DECODE, "decode"))
    start_prefill()
    run("kubectl", "rollout", "status", "deployment/moriio-proxy")
    return f"http://{get('service', 'moriio-proxy')['spec']['clusterIP']}:10001"


def test_it_serves_through_the_service_with_a_decode_on_the_nodes_network(url):
    serves(url, "first")
    shown = run("kubectl", "exec", "deploy/moriio-proxy", "--", "moriio-proxy", "status")
    assert f"{NODE}:8100" in shown
    run("kubectl", "wait", "--for=condition=Ready", "pods", "--selector=moriio-proxy/engine")


def test_a_rolling_upgrade_fails_no_request(url):
    def replicas():
        pods = get("pods", "--selector=app.kubernetes.io/name")["items"]
        return {x["metadata"]["name"] for x in pods}

    old = replicas()
    with load(url, "first", tokens=100):
        run(*HELM, "--set=config.max_attempts=3", "--wait")
        eventually("the old replicas have gone", lambda: not old & replicas())
    serves(url, "first")


def test_a_rotated_secret_applies_with_no_restart(url):
    set_api_key("second")
    replicas = get("pods", "--selector=app.kubernetes.io/name")["items"]
    for replica in replicas:
        own = f"http://{replica['status']['podIP']}:10001"
        eventually("the new key works", lambda own=own: "workers" in status(own, "second"))
        assert "workers" not in status(own, "first")
    assert [x["status"]["containerStatuses"][0]["restartCount"] for x in replicas] == [0, 0]


def test_the_last_decode_finishes_its_streams_and_returns_on_the_same_address(url):
    streams = [begin(url, "second", tokens=400) for _ in range(4)]
    run("kubectl", "delete", "pod", "decode")
    for finish in streams:
        finish()
    run(
        "kubectl",
        "wait",
        "--for=condition=Ready=false",
        "pods",
        "--selector=app.kubernetes.io/name",
    )
    apply(pod(DECODE, "decode"))
    serves(url, "second")
    assert states(url, "second")[NODE] == "serving"


def test_a_group_that_restarts_agrees_on_a_new_handshake_port(url):
    def ports():
        logs = (run("kubectl", "logs", f"prefill-{index}") for index in range(2))
        return [x for log in logs for x in log.splitlines() if x.startswith("handshake_port")]

    before = ports()
    run("kubectl", "delete", "pods", "prefill-0", "prefill-1")
    start_prefill()
    run(
        "kubectl",
        "wait",
        "--for=condition=Ready",
        "--timeout=120s",
        "pod/prefill-0",
        "pod/prefill-1",
    )
    serves(url, "second")
    assert ports()[0] == ports()[1] != before[0]
    for _ in range(32):
        ask(url, "second")


@pytest.mark.skipif("LWS_CRD" not in os.environ, reason="it needs LeaderWorkerSet's definition")
def test_the_example_fits_the_schema():
    run("kubectl", "apply", "--server-side", "--filename", os.environ["LWS_CRD"])
    eventually("it is served", lambda: "leaderworkersets" in run("kubectl", "api-resources"))
    check = ("kubectl", "apply", "--dry-run=server", "--validate=strict", "--filename=-")
    run(*check, input=EXAMPLE.read_text())
    with pytest.raises(subprocess.CalledProcessError):
        run(*check, input=EXAMPLE.read_text().replace("size: 2", "sizes: 2"))
