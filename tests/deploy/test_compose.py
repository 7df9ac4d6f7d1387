"""The compose file's two servers run under load, a real Prometheus scrapes them, and every query finds data."""

import json
import math
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import yaml

from tests.deploy.pods import Pod
from tests.deploy.tools import CHART, DEPLOY, EVERYTHING, background, find, render, run
from tests.support import SMOL
from tests.support.processes import free_port, wait_until

DASHBOARD = json.loads((CHART / "monitoring/dashboard.json").read_text())


def services(*overlays):
    files = [f"--file={DEPLOY / name}" for name in ("compose.yaml", *overlays)]
    env = {"PATH": os.environ["PATH"], "MODEL": SMOL}
    return json.loads(run("docker-compose", *files, "config", "--format=json", env=env).stdout)["services"]


def as_pod(service):
    mounts = [each.partition(":")[0] for each in service["tmpfs"]] + [
        each["target"] for each in service.get("volumes", [])
    ]
    container = {
        "image": service["image"],
        "args": service["command"],
        "volumeMounts": [{"mountPath": path} for path in mounts],
        "readinessProbe": {"exec": {"command": service["healthcheck"]["test"][1:]}},
    }
    return {"containers": [container]}


@pytest.mark.parametrize("overlays", [(), ("compose/gpu.yaml",)])
def test_compose_reads_the_file_and_publishes_only_on_loopback(overlays):
    found = services(*overlays)
    assert set(found) == {"frontend", "backend", "prometheus", "grafana"}
    for service in found.values():
        assert service["read_only"] and all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert all(Path(each["source"]).is_file() for each in service.get("volumes", []) if each["type"] == "bind")
        assert "build" not in service or service["image"] == f"tokenwire-{service['build']['target']}"
    assert found["backend"]["image"].endswith("cuda" if overlays else "cpu")


def load(url):
    """Replies that repeat their prompt, so that drafts are right, and that together overflow the cache."""

    def complete(index):
        body = {"prompt": [100] * 20 + [7042 + index] * 20, "max_tokens": 48, "ignore_eos": True, "temperature": 0}
        return httpx.post(f"http://{url}/v1/completions", json=body, trust_env=False, timeout=240).status_code

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(complete, range(6))) == [200] * 6
    assert httpx.post(f"http://{url}/v1/completions", json={}, trust_env=False).status_code == 400


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory, cache):
    folder, port, found = tmp_path_factory.mktemp("compose"), free_port(), services()
    small = {"NUM_GPU_BLOCKS_OVERRIDE": "10", "NUM_SPECULATIVE_TOKENS": "2"}
    small = {f"TOKENWIRE_{name}": value for name, value in small.items()}
    with (
        Pod(as_pod(found["backend"]), folder, volumes=cache, env=small) as backend,
        Pod(as_pod(found["frontend"]), folder, hosts={"backend": backend.address}) as frontend,
    ):
        config = yaml.safe_load((DEPLOY / "compose/prometheus.yaml").read_text())
        config |= {"global": {"scrape_interval": "500ms"}, "rule_files": [str(CHART / "monitoring/alerts.yaml")]}
        front, back = config["scrape_configs"]
        # Compose's DNS is not here. The label is one that Kubernetes would add.
        targets = front["static_configs"][0]["targets"][0], "{names[0]}:{port}".format(**back.pop("dns_sd_configs")[0])
        for job, target in zip((front, back), targets, strict=True):
            target = target.replace("frontend", frontend.address).replace("backend", backend.address)
            job["static_configs"] = [{"targets": [target], "labels": {"namespace": "default"}}]
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        flags = f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data"
        with (
            background("prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}") as alive,
            httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1", trust_env=False, timeout=60) as http,
        ):
            backend.wait_ready()
            frontend.wait_ready()

            def scraped(expression):
                try:
                    return alive() and http.get("/status/buildinfo").is_success and values(http, expression)
                except httpx.TransportError:
                    return False

            wait_until(lambda: scraped("sum(up) == 2"))
            load(frontend.url(8000))
            wait_until(
                lambda: scraped("sum(tokenwire_requests_total) >= 7 and sum(tokenwire_generation_tokens_total) >= 288")
            )
            yield http


def filled(expression):
    """As Grafana sends it with All chosen."""
    return re.sub(r"\$(namespace|job)", ".*", expression).replace("$__rate_interval", "10m")


def values(http, expression):
    reply = http.get("/query", params={"query": filled(expression)}).json()
    assert reply["status"] == "success", reply
    return [float(series["value"][1]) for series in reply["data"]["result"]]


def test_every_dashboard_query_returns_numbers(prometheus):
    found = {}
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", []):
            numbers = found[panel["title"]] = values(prometheus, target["expr"])
            assert numbers and all(map(math.isfinite, numbers)), (panel["title"], target["expr"], numbers)
            for label in re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]):
                assert values(prometheus, f"count(count by ({label}) ({target['expr']}) unless on ({label}) vector(1))")
    for title in ("Ready backends", "Output tokens/s", "Prefix cache hits", "Preemptions", "Accepted draft tokens"):
        assert found[title][0] > 0, title


def test_the_dashboards_variables_have_values(prometheus):
    found = {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        found[label] = prometheus.get(f"/label/{label}/values", params={"match[]": filled(selector)}).json()["data"]
    assert found == {"namespace": ["default"], "job": ["tokenwire-backend", "tokenwire-frontend"]}


def test_every_series_that_the_charts_alerts_and_autoscaler_read_exists(prometheus):
    objects = render(EVERYTHING)
    expressions = [rule["expr"] for rule in find(objects, "PrometheusRule")["spec"]["groups"][0]["rules"]]
    expressions += [trigger["metadata"]["query"] for trigger in find(objects, "ScaledObject")["spec"]["triggers"]]
    for expression in expressions:
        selectors = re.findall(r"tokenwire_\w+(?:\{[^}]*\})?", expression)
        assert selectors
        for selector in selectors:
            assert 'namespace="default"' in selector and values(prometheus, selector), selector
