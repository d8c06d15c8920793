import json
import re
import subprocess

import requests
from conftest import ROOT, complete, eventually

SERVER = "http://127.0.0.1:23090"
PANELS = json.loads((ROOT / "config/grafana/dashboard.json").read_text())["panels"]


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
    url, _ = proxy(23001, "demo", "--forget-after-secs=600", "--target-ttft-ms=60000")
    flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
    start("prometheus", *flags, f"--web.listen-address={SERVER.removeprefix('http://')}")

    def has_data(query):
        complete(url)
        results = api("query", query=query.replace("$__rate_interval", "1m"))["result"]
        return results and all(result["value"][1] != "NaN" for result in results)

    queries = [target["expr"] for panel in PANELS for target in panel["targets"]]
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


def test_two_replicas_count_an_engine_once_and_their_own_waits_twice(tmp_path):
    prefill, decode = (f'role="{x}",address="{x}:1",rank="0"' for x in ("prefill", "decode"))
    handoff = 'address="decode:1",stage="handoff"'
    # Each is a first value, and what is added in a minute.
    exported = [
        ("rank_prompt_tokens_total", prefill, "0+600"),
        ("rank_generation_tokens_total", decode, "0+120"),
        ("rank_prefix_cache_queries_total", prefill, "0+600"),
        ("rank_prefix_cache_hits_total", prefill, "0+300"),
        ("rank_prefix_cache_queries_total", decode, "0+600"),
        ("rank_engine_running", decode, "3+0"),
        ("rank_utilization", decode, "0.5+0"),
        ("saturation", 'model="m",role="prefill"', "1.5+0"),
        ("saturation", 'model="m",role="decode"', "0.5+0"),
        ("waited_seconds_total", 'reason="no_pair"', "0+60"),
        ("judged_requests_total", 'result="in_time"', "0+180"),
        ("judged_requests_total", 'result="missed_ttft"', "0+60"),
        ("instance_stage_seconds_sum", handoff, "0+480"),
        ("instance_stage_seconds_count", handoff, "0+60"),
    ]
    expected = {
        ("Engine tokens a second", 0): {"{}": 10},
        ("Engine tokens a second", 1): {"{}": 2},
        ("Prefix cache hits", 0): {"{}": 0.5},
        ("In the engines", 0): {'{role="decode"}': 3},
        ("How full the ranks are", 0): {'{role="decode"}': 0.5},
        ("Saturation", 0): {'{model="m",role="prefill"}': 1.5, '{model="m",role="decode"}': 0.5},
        ("Why requests wait", 0): {'{reason="no_pair"}': 2},
        ("Requests against their targets", 0): {
            '{result="in_time"}': 0.75,
            '{result="missed_ttft"}': 0.25,
        },
        ("Slowest hand-offs", 0): {'{address="decode:1"}': 8},
    }
    targets = {panel["title"]: panel["targets"] for panel in PANELS}
    checks = {targets[title][index]["expr"]: x for (title, index), x in expected.items()}
    checks['count by (alertname) (ALERTS{alertstate="firing"})'] = {
        f'{{alertname="Moriio{x}"}}': 1
        for x in ("RoleSaturated", "RequestsLackPair", "SlowHandoff", "TargetsMissed")
    }
    test = {
        "interval": "1m",
        "input_series": [
            {"series": f'moriio_proxy_{name}{{{labels},instance="{x}"}}', "values": f"{values}x20"}
            for name, labels, values in exported
            for x in ("one", "two")
        ],
        "promql_expr_test": [
            {
                "expr": query.replace("$__rate_interval", "4m"),
                "eval_time": "20m",
                "exp_samples": [{"labels": labels, "value": x} for labels, x in samples.items()],
            }
            for query, samples in checks.items()
        ],
    }
    rules = [str(ROOT / "config/prometheus/alerts.yml")]
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": rules, "tests": [test]}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=True)
