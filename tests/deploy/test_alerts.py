"""promtool fires each alert on the trouble that it is for, and none on a healthy service."""

import json

import pytest
import yaml

from tests.deploy.tools import CHART, DEPLOY, run
from tests.support import ROOT

ALERTS = CHART / "monitoring/alerts.yaml"
NAMES = [rule["alert"] for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]

# A sample a minute for half an hour, in promtool's notation: START+STEPxCOUNT.
HEALTHY = {
    "ready_backends": "2x30",
    "known_backends": "2x10 3x5 2x13",  # one more was loading for a while
    'requests_total outcome="success"': "0+600x30",
    'requests_total outcome="invalid_request"': "0+600x30",
    'requests_total outcome="unavailable"': "0+1x30",
    'requests_total outcome="overloaded"': "0+1x30",
    'time_to_first_token_seconds_bucket le="1"': "0+99x30",
    'time_to_first_token_seconds_bucket le="20"': "0+100x30",
    'time_to_first_token_seconds_bucket le="+Inf"': "0+100x30",
    'inter_token_latency_seconds_bucket le="0.1"': "0+99x30",
    'inter_token_latency_seconds_bucket le="2.5"': "0+100x30",
    'inter_token_latency_seconds_bucket le="+Inf"': "0+100x30",
    "num_requests_waiting": "0x24 200x5",  # a burst
    "num_preemptions_total": "0+1x30",
    'failovers_total reason="drained"': "0+5x30",  # a rollout
    'failovers_total reason="lost"': "0x30",
    "kernel_fallbacks_total": "0x30",
}
TROUBLE = {
    "TokenwireFrontendsDown": {"ready_backends": "2x20 stale"},
    "TokenwireNoReadyBackend": {"ready_backends": "2x25 0x4"},
    "TokenwireBackendUnreachable": {"known_backends": "3x30"},
    "TokenwireRequestsFailing": {'requests_total outcome="unavailable"': "0+60x30"},
    "TokenwireRequestsRefused": {'requests_total outcome="overloaded"': "0+60x30"},
    "TokenwireSlowFirstToken": {'time_to_first_token_seconds_bucket le="1"': "0+50x30"},
    "TokenwireSlowTokens": {'inter_token_latency_seconds_bucket le="0.1"': "0+50x30"},
    "TokenwireQueueBacklog": {"num_requests_waiting": "40x30"},
    "TokenwireCachePressure": {"num_preemptions_total": "0+30x30"},
    "TokenwireBackendsLost": {'failovers_total reason="lost"': "0x25 4x4"},
    "TokenwireKernelFallback": {"kernel_fallbacks_total": "1x30"},
}


def check(folder, series, firing):
    inputs = []
    for key, samples in series.items():
        name, *labels = key.split()
        labels = ",".join([*labels, 'namespace="n"', 'job="j"', 'instance="i"'])
        inputs.append({"series": f"tokenwire_{name}{{{labels}}}", "values": samples})
    expected = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
    test = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "30m", "exp_samples": expected}
    tests = [{"interval": "1m", "input_series": inputs, "promql_expr_test": [test]}]
    (folder / "test.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    run("promtool", "test", "rules", folder / "test.yaml")


def test_a_healthy_service_fires_nothing(tmp_path):
    check(tmp_path, HEALTHY, [])


@pytest.mark.parametrize("name", NAMES)
def test_an_alert_fires_alone_and_is_documented(tmp_path, name):
    check(tmp_path, HEALTHY | TROUBLE[name], [name])
    assert f"| `{name}` |" in (ROOT / "docs/monitoring.md").read_text()


def test_promtool_accepts_the_rules_and_the_compose_files_config():
    run("promtool", "check", "rules", ALERTS)
    run("promtool", "check", "config", "--syntax-only", DEPLOY / "compose/prometheus.yaml")
