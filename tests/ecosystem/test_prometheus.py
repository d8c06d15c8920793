import json
import re
import subprocess

import requests
from conftest import ROOT, complete, eventually

SERVER = "http://127.0.0.1:23090"


def api(path, **params):
    reply = requests.get(f"{SERVER}/api/v1/{path}", params=params, timeout=10)
    assert reply.status_code in (200, 503), reply.text
    return reply.json()["data"] if reply.ok else {"result": [], "groups": []}


def test_every_panel_has_data_and_an_alert_fires(start, proxy, tmp_path):
    shipped = ROOT / "config/prometheus"
    subprocess.run(["promtool", "check", "config", shipped / "prometheus.yml"], check=True)
    config = (shipped / "prometheus.yml").read_text().replace("10001", "23001")
    config = re.sub(r"\d+s\n", "1s\n", config).replace("alerts.yml", str(shipped / "alerts.yml"))
    (tmp_path / "prometheus.yml").write_text(config)
    url, _ = proxy(23001, "demo", "--forget-after-secs=600")
    flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
    start("prometheus", *flags, f"--web.listen-address={SERVER.removeprefix('http://')}")

    def has_data(query):
        complete(url)
        results = api("query", query=query.replace("$__rate_interval", "1m"))["result"]
        return results and all(result["value"][1] != "NaN" for result in results)

    panels = json.loads((ROOT / "config/grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    names = set(re.findall(r"moriio_proxy_\w+", (shipped / "alerts.yml").read_text()))
    for query in [*queries, *names]:
        eventually(f"{query} has data", lambda query=query: has_data(query))

    def rules():
        return {rule["name"]: rule for group in api("rules")["groups"] for rule in group["rules"]}

    eventually("the rules run", lambda: {rule["health"] for rule in rules().values()} == {"ok"})
    assert {rule["state"] for rule in rules().values()} == {"inactive"}
    for worker in requests.get(f"{url}/workers", timeout=5).json()["workers"]:
        requests.post(f"{url}/workers/{worker['address']}/drain?force=true", timeout=5)
    eventually("the alert is raised", lambda: rules()["MoriioNoUsablePair"]["state"] != "inactive")
