"""The Helm chart, the workflows and the image's health check."""

import os
import shutil
import subprocess
import tomllib

import pytest
import requests
from conftest import PROXY, ROOT, complete, eventually

CHART = ROOT / "charts/moriio-proxy"
WORKFLOWS = sorted(ROOT.glob(".github/workflows/*.yml"))
REQUIRED = ("--set=image.repository=example", "--set=config.allow_instance={127.0.0.0/8}")


def run(*argv, **options):
    if not shutil.which(argv[0]):
        pytest.skip(f"{argv[0]} is not installed")
    return subprocess.run(argv, capture_output=True, text=True, timeout=60, cwd=ROOT, **options)


def render(*args):
    """The chart's objects, by kind and name."""
    yaml = pytest.importorskip("yaml")
    result = run("helm", "template", "moriio-proxy", CHART, *REQUIRED, *args)
    assert result.returncode == 0, result.stderr
    objects = filter(None, yaml.safe_load_all(result.stdout))
    return {(x["kind"], x["metadata"]["name"]): x for x in objects}


@pytest.mark.parametrize(
    "argv", [("actionlint", *WORKFLOWS), ("helm", "lint", "--strict", CHART, *REQUIRED)]
)
def test_lint(argv):
    result = run(*argv)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_proxy_serves_on_the_charts_config_and_keys(proxy, tmp_path, monkeypatch):
    objects = render(
        "--set=config.tenant[0].name=search,config.tenant[0].weight=2",
        "--set=config.tenant[0].key_file=/etc/moriio-proxy/keys/search-key",
    )
    pod = objects["Deployment", "moriio-proxy"]["spec"]["template"]["spec"]
    config = objects["ConfigMap", "moriio-proxy"]["data"]["config.toml"]
    assert tomllib.loads(config)["peer"] == ["moriio-proxy-peers:36367"]
    assert objects["Service", "moriio-proxy-peers"]["spec"]["clusterIP"] == "None"
    assert pod["terminationGracePeriodSeconds"] == 320

    def moved(text):
        text = text.replace("/var/lib/moriio-proxy", str(tmp_path / "state"))
        return text.replace("/etc/moriio-proxy", str(tmp_path))

    (container,) = pod["containers"]
    for mount in container["volumeMounts"]:
        os.mkdir(moved(mount["mountPath"]))
    (tmp_path / "config/config.toml").write_text(moved(config))
    for name in ("api", "admin", "search"):
        (tmp_path / f"keys/{name}-key").write_text(name)
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], moved(variable["value"]))
    # Only the addresses differ from the pod's.
    url, _ = proxy(
        23170, "demo", "--traffic-secs=0", "--peer=127.0.0.1:23171", "--prometheus-port=23172"
    )

    assert [complete(url, key).status_code for key in (None, "api", "search")] == [401, 200, 200]
    assert 'tenant="search"' in requests.get("http://127.0.0.1:23172/metrics", timeout=5).text
    assert run(PROXY, "status", "--url", url).returncode == 0


def test_the_service_monitor_finds_each_replica_once():
    objects = render("--set=serviceMonitor.enabled=true")
    monitor = objects["ServiceMonitor", "moriio-proxy"]["spec"]
    (service,) = (
        x
        for (kind, _), x in objects.items()
        if kind == "Service"
        and monitor["selector"]["matchLabels"].items() <= x["metadata"]["labels"].items()
    )
    assert monitor["endpoints"][0]["port"] in [port["name"] for port in service["spec"]["ports"]]
    assert service["metadata"]["labels"][monitor["jobLabel"]] == "moriio-proxy"


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("image.repository=", "image.repository"),
        ("config.allow_instance=null", "config.allow_instance"),
        ("config.port=80", "service.port"),
        ("config.api_key=k", "Secret"),
        ("config.tenant[0].key=k", "Secret"),
    ],
)
def test_the_chart_refuses(value, named):
    result = run("helm", "template", CHART, *REQUIRED, f"--set={value}")
    assert result.returncode != 0 and named in result.stderr


def test_the_chart_has_the_crates_version():
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]["version"]
    assert f"\nversion: {version}\nappVersion: {version}\n" in (CHART / "Chart.yaml").read_text()


@pytest.mark.parametrize("source", ["flag", "file", "variable"])
def test_the_health_check_follows_the_port(start, tmp_path, monkeypatch, source):
    monkeypatch.setenv("PATH", f"{PROXY.parent}:{os.environ['PATH']}")
    args = ["--host=127.0.0.2", "--service-discovery-port=0"]
    if source == "flag":
        args += ["--port", "23175"]
    elif source == "file":
        (tmp_path / "config.toml").write_text("port = 23175\n")
        args += ["--config", tmp_path / "config.toml"]
    else:
        monkeypatch.setenv("MORIIO_PROXY_PORT", "23175")
    # Stands for `docker run --init`: its command line ends with the proxy's.
    init = start("bash", "-c", "kill -STOP $$", "--", PROXY, *args)

    def is_healthy():
        return run(ROOT / "tools/healthcheck.sh", str(init.pid)).returncode == 0

    assert not is_healthy()
    start(PROXY, *args)
    eventually("it is healthy", is_healthy)
