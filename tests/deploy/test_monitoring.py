"""The dashboard, the alert rules and the autoscaler's query, against a real Prometheus."""

import json
import math
import re
from contextlib import closing
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml

from tests.deploy.programs import DEPLOY, free_ports, render, run, running
from tests.support import text_models
from tests.support.server import Server, adder, ask, data, row, wait_for, write_files

DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
RULES = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
JOB = "test-opweave"


@pytest.fixture(scope="module")
def query(tmp_path_factory):
    """Asks a Prometheus about the time in which it scraped two replicas under load."""
    folder = tmp_path_factory.mktemp("prometheus")
    models = write_files(folder / "models", {"add.onnx": adder(1), "idle.onnx": adder(2)})
    (text_models.unpack(folder / "texts") / "mean").rename(models / "text")
    address = f"127.0.0.1:{free_ports(1)[0]}"

    def query(expression):
        for name, value in {"$job": JOB, "$model": ".*", "$__rate_interval": "5m"}.items():
            expression = expression.replace(name, value)
        url = f"http://{address}/api/v1/query?{urlencode({'query': expression})}"
        with build_opener(ProxyHandler({})).open(url) as reply:
            return [(each["metric"], float(each["value"][1])) for each in json.load(reply)["data"]["result"]]

    def both_were_seen_at_work():
        for server in a, b:
            assert data(ask(server, "add", row(1))) == [2]
            assert ask(server, "add", row(1, 2)).status == 400
            assert server.post("/v1/embeddings", {"model": "text", "input": text_models.QUERY}).status == 200
            assert ask(server, "unknown", row(1)).status in (400, 404)
        try:
            return len(query('changes(opweave_requests_total{outcome="invalid"}[5m]) >= 2')) == 2
        except OSError:
            return False

    with Server(models) as a, Server(models) as b, closing(a.connection()) as unfinished:
        # A body that is still arriving holds memory.
        unfinished.request("POST", "/v2/models/add/infer", bytes(1000), {"Content-Length": "2000"})
        targets = {"targets": [a.addresses["metrics"], b.addresses["metrics"]], "labels": {"namespace": "serving"}}
        jobs = [{"job_name": JOB, "scrape_interval": "500ms", "static_configs": [targets]}]
        (folder / "config.yml").write_text(yaml.safe_dump({"scrape_configs": jobs}))
        flags = [f"--config.file={folder}/config.yml", f"--storage.tsdb.path={folder}/data", "--log.level=warn"]
        with running("prometheus", *flags, f"--web.listen-address={address}"):
            wait_for(both_were_seen_at_work, 90)
            yield query


@pytest.mark.parametrize("panel", DASHBOARD["panels"], ids=lambda panel: panel["title"])
def test_every_query_of_the_dashboard_has_data(query, panel):
    for target in panel["targets"]:
        series = [(labels, value) for labels, value in query(target["expr"]) if math.isfinite(value)]
        assert series, target["expr"]
        assert panel["title"] in ("Queue depth", "Worker restarts") or any(value > 0 for _, value in series)
        # One line for each name in the legend, however many replicas there are.
        legend = set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]))
        assert len({tuple(labels[name] for name in legend) for labels, _ in series}) == len(series)


def test_the_dashboards_menus_have_entries(query):
    found = {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        expression, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        found[variable["name"]] = {labels[label] for labels, _ in query(expression)}
    assert found == {"job": {JOB}, "model": {"add", "idle", "text"}}


def test_the_autoscalers_query_gives_one_number(query):
    scaling = {"enabled": True, "prometheusAddress": "http://prometheus:9090"}
    objects = render(models={"paths": ["/models"]}, autoscaling=scaling, serviceMonitor={"enabled": True})
    assert objects["ServiceMonitor"][0]["spec"]["endpoints"][0]["relabelings"][0]["replacement"] == JOB
    expression = objects["ScaledObject"][0]["spec"]["triggers"][0]["metadata"]["query"]
    ((_, milliseconds),) = query(expression)
    assert 0 < milliseconds < math.inf
    assert query(expression.replace("stage=", 'model="idle",stage=')) == [({}, 0)]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_the_alerts_read_series_that_exist(query, rule):
    selectors = re.findall(r"\b(?:opweave_\w+|process_\w+|up)\b(?:\{.*?\})?", rule["expr"])
    assert selectors
    assert [selector for selector in selectors if not query(selector)] == []


def test_the_alerts_fire_when_they_should():
    cases = Path(__file__).with_name("alerts_test.yml")
    run("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    run("promtool", "test", "rules", cases)
    assert set(re.findall(r"alertname: (\w+)", cases.read_text())) == {rule["alert"] for rule in RULES}
