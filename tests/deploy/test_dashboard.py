"""A real Prometheus scrapes a real proxy and engine, and runs the dashboard's queries."""

import json
import re

from tests.deploy.manifests import DEPLOY
from tests.outside import program
from tests.proxy.server.bodies import CHAT, TOOLS, body
from tests.serving import CLIENT, Child, free_port

DASHBOARD = (DEPLOY / "dashboard.json").read_text()
PANELS = {panel["title"]: panel["targets"] for panel in json.loads(DASHBOARD)["panels"] if "targets" in panel}


def test_it_uses_only_metrics_that_we_export(bundled):
    declared = re.findall(r"^# TYPE (\S+) (\S+)", CLIENT.get(f"{bundled.url}/metrics").text, re.MULTILINE)
    exported = {name + "_bucket" * (kind == "histogram") for name, kind in declared}
    used = set(re.findall(r"(\w+)\{job", DASHBOARD)) | set(re.findall(r"tokensieve_\w+", DASHBOARD))
    assert len(used) > 15
    assert used <= exported


def test_prometheus_runs_every_query(bundled, tmp_path):
    job = {"job_name": "llm", "static_configs": [{"targets": [bundled.url.removeprefix("http://")]}]}
    (tmp_path / "config").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    port = free_port()
    flags = [f"--config.file={tmp_path}/config", f"--storage.tsdb.path={tmp_path}/data"]
    request = body(tools=TOOLS, tool_choice="required", max_tokens=60)
    assert CLIENT.post(bundled.url + CHAT, json=request, timeout=120).is_success

    def has_data(target):
        query = target["expr"].replace("$job", "llm").replace("$__rate_interval", "1m")
        answer = CLIENT.get(f"{prometheus.url}/api/v1/query", params={"query": query}).json()
        assert answer["status"] == "success", answer
        return bool(answer["data"]["result"])

    with Child([program("prometheus"), f"--web.listen-address=127.0.0.1:{port}", *flags], port) as prometheus:
        prometheus.wait_for("/-/ready").wait_until(lambda: has_data(PANELS["Requests by status"][0]))
        empty = {title for title, targets in PANELS.items() if not all(list(map(has_data, targets)))}
    assert empty <= {
        "Repairs",
        "Dropped calls and text",
        "Recoveries and failures",
        "Markup in content",
        "Upstream errors",
    }
