"""A real kube-apiserver accepts every manifest. No controller runs, so nothing is scheduled."""

import json
import os
import re
from pathlib import Path

import pytest
import trustme

from tests.deploy import llm_services
from tests.deploy.tools import (
    CHART,
    DEPLOY,
    EVERYTHING,
    LAYOUTS,
    background,
    component_pod,
    find,
    kserve,
    render,
    run,
    runtime_pod,
)
from tests.support.processes import free_port, wait_until

VARIANTS = {
    "defaults": [],
    "everything": [EVERYTHING],
    "across nodes": [EVERYTHING, {"backend": {"nodes": 2}}],
    "split": [EVERYTHING, {"prefill": {"enabled": True}, "backend": {"kvCache": {"diskGiB": 10}}}],
    "split across nodes": [EVERYTHING, LAYOUTS],
    "cpu": [{"backend": {"device": "cpu", "cache": {"existingClaim": "models"}}, "podSecurityContext": None}],
}
SOURCES = [*VARIANTS, *(path.stem for path in sorted(DEPLOY.glob("kserve/*.yaml")))]
WITHOUT_PODS = ("runtime", "pod-monitor", *(source for source in SOURCES if source.startswith("llm-config")))
BUILT_IN = ("v1", "apps/v1", "policy/v1", "networking.k8s.io/v1")


def objects_of(source):
    return render(*VARIANTS[source]) if source in VARIANTS else kserve(source)


def pods_of(source):
    """(labels, spec) of each pod that a controller would make."""
    for each in objects_of(source):
        spec = each.get("spec", {})
        if each["kind"] == "Deployment":
            yield spec["template"]["metadata"]["labels"], spec["template"]["spec"]
        elif each["kind"] == "LeaderWorkerSet":
            for template in (spec["leaderWorkerTemplate"][f"{role}Template"] for role in ("leader", "worker")):
                yield template["metadata"]["labels"], template["spec"]
        elif each["kind"] == "InferenceService" and "transformer" in spec:
            for component in ("transformer", "predictor"):
                yield spec[component]["labels"], component_pod(each, component)
        elif each["kind"] == "InferenceService":
            yield {}, runtime_pod(each)
        elif each["kind"] == "LLMInferenceService":
            yield from llm_services.pods(source, tls=True).values()


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("cluster"), trustme.CA(key_type=trustme.KeyType.RSA)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.private_key_pem.write_to_path(folder / "accounts.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    token, port = os.urandom(16).hex(), free_port()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "ca.pem")}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    path = folder / "config"
    path.write_text(json.dumps(config))
    path.chmod(0o600)
    with (
        background(
            "etcd",
            *(f"--data-dir={folder}/etcd", f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
            *(
                f"--listen-peer-urls={peer}",
                f"--initial-advertise-peer-urls={peer}",
                f"--initial-cluster=default={peer}",
            ),
        ) as etcd_alive,
        background(
            "kube-apiserver",
            *(f"--etcd-servers={store}", "--bind-address=127.0.0.1", f"--secure-port={port}"),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *(f"--tls-cert-file={folder}/server.pem", f"--tls-private-key-file={folder}/server.pem"),
            *(f"--token-auth-file={folder}/tokens.csv", "--authorization-mode=RBAC"),
            *(f"--service-account-{each}-file={folder}/accounts.pem" for each in ("key", "signing-key")),
            *("--service-account-issuer=test", "--service-cluster-ip-range=10.0.0.0/24"),
        ) as alive,
    ):
        wait_until(
            lambda: etcd_alive() and alive() and not kubectl(path, "get", "--raw=/readyz", check=False).returncode
        )
        wait_until(lambda: not kubectl(path, "create", "serviceaccount", "default", check=False).returncode)
        kubectl(path, "label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        yield path


def kubectl(config, *arguments, **settings):
    return run("kubectl", f"--kubeconfig={config}", f"--cache-dir={config.parent}/cache", *arguments, **settings)


def dry_run(config, objects, check=True):
    flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-"]
    return kubectl(config, "create", *flags, input="\n".join(map(json.dumps, objects)), check=check)


@pytest.fixture(scope="module")
def crds(kubeconfig):
    if not os.environ.get("CRD_DIR"):
        pytest.skip("CRD_DIR is not set, so only built-in kinds are checked")
    assert list(Path(os.environ["CRD_DIR"]).glob("*.yaml")), "CRD_DIR must be a folder of CRDs"
    kubectl(kubeconfig, "create", f"--filename={os.environ['CRD_DIR']}")
    wait = ["wait", "--for=condition=Established", "--timeout=120s", "crd", "--all"]
    wait_until(lambda: not kubectl(kubeconfig, *wait, check=False).returncode)


@pytest.mark.parametrize("source", [source for source in SOURCES if source not in WITHOUT_PODS])
def test_built_in_kinds_are_accepted_and_pods_meet_the_restricted_standard(kubeconfig, source):
    objects = [each for each in objects_of(source) if each["apiVersion"] in BUILT_IN]
    for index, (labels, spec) in enumerate(pods_of(source)):
        metadata = {"name": f"pod-{index}", "labels": labels}
        objects.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    assert dry_run(kubeconfig, objects).stdout.count("(server dry run)") == len(objects)


@pytest.mark.parametrize("source", [source for source in SOURCES if source not in ("defaults", "cpu")])
def test_custom_kinds_are_accepted(kubeconfig, crds, source):
    objects = [each for each in objects_of(source) if each["apiVersion"] not in BUILT_IN]
    assert dry_run(kubeconfig, objects).stdout.count("(server dry run)") == len(objects)


@pytest.mark.parametrize(
    ("source", "kind", "key"),
    [
        ("across nodes", "Deployment", "readinessProbe"),
        ("across nodes", "LeaderWorkerSet", "readinessProbe"),
        ("everything", "ScaledObject", "maxReplicaCount"),
        ("everything", "PrometheusRule", "for"),
        ("runtime", "ServingRuntime", "autoSelect"),
        ("one-pod", "InferenceService", "runtime"),
        ("llm-config-multi-node", "LLMInferenceServiceConfig", "readinessProbe"),
        ("llm-service", "LLMInferenceService", "baseRefs"),
    ],
)
def test_a_planted_typo_is_rejected(request, kubeconfig, source, kind, key):
    if kind != "Deployment":
        request.getfixturevalue("crds")
    wrong = json.loads(json.dumps(find(objects_of(source), kind)).replace(f'"{key}":', f'"{key}x":'))
    result = dry_run(kubeconfig, [wrong], check=False)
    assert result.returncode and re.search(rf"unknown field \S*{key}x", result.stderr)


@pytest.mark.parametrize("source", llm_services.SERVICES)
def test_an_llm_inference_service_is_accepted_once_merged_with_its_config(kubeconfig, crds, source):
    """KServe's controller makes this same dry run, since a config's own schema is looser."""
    service = find(kserve(source), "LLMInferenceService")
    spec = service["spec"]
    for role, (_, pod) in llm_services.pods(source).items():
        (spec["prefill"] if role == "prefill" else spec)["worker" if role == "worker" else "template"] = pod
    assert "(server dry run)" in dry_run(kubeconfig, [service]).stdout


def test_helm_installs_upgrades_and_removes_a_release_with_the_longest_name(kubeconfig):
    def helm(command, *arguments):
        return run("helm", command, "r" * 53, *arguments, f"--kubeconfig={kubeconfig}").stdout

    assert "port-forward" in helm("install", CHART)
    helm("upgrade", CHART, "--set=backend.replicas=3,secrets.apiKey.value=key,model.name=org/other")
    assert kubectl(kubeconfig, "get", "deployments", "-o=jsonpath={.items[*].spec.replicas}").stdout == "3 2"
    helm("upgrade", CHART, "--set=backend.replicas=3,prefill.enabled=true")
    assert kubectl(kubeconfig, "get", "deployments", "-o=jsonpath={.items[*].spec.replicas}").stdout == "3 2 1"
    helm("uninstall")


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("backend.replica=2", "replica"),
        ("backend.device=tpu", "device"),
        ("model.name=", "name"),
        ("backend.ranks=4,backend.pipelineStages=3", "backend.pipelineStages is 3, which does not divide the 4"),
        ("prefill.enabled=true,prefill.ranks=2", "ranks"),
        ("backend.kvCache.volume.hostPath.path=/kv", "diskGiB"),
        ("prefill.kvCache.diskGB=1", "diskGB"),
        ("autoscaling.enabled=true", "monitoring.serviceMonitors"),
        ("secrets.apiKey.value=a,secrets.apiKey.existingSecret=b", "keep one"),
    ],
)
def test_the_chart_refuses_a_wrong_value_by_name(setting, named):
    result = run("helm", "template", CHART, f"--set={setting}", check=False)
    assert result.returncode and named in result.stderr


@pytest.mark.parametrize("source", ["defaults", "across nodes", "one-pod", "transformer-predictor"])
def test_a_grace_period_outlasts_the_pause_and_the_drain(source):
    for _, spec in pods_of(source):
        (container,) = spec["containers"]
        pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1]) if "lifecycle" in container else 0
        drain = int(re.search(r"--shutdown-grace=(\d+)", " ".join(container["args"]))[1])
        assert pause + drain + 5 <= spec["terminationGracePeriodSeconds"]


def selects(selector, labels):
    expressions = selector.get("matchExpressions", [])
    return selector["matchLabels"].items() <= labels.items() and all(
        labels[e["key"]] in e["values"] for e in expressions
    )


@pytest.mark.parametrize("source", ["defaults", "across nodes", "transformer-predictor"])
def test_only_frontends_reach_a_backends_grpc_port_and_they_see_only_pods_that_serve(source):
    objects = objects_of(source)
    pods = {labels["app.kubernetes.io/component"]: labels for labels, _ in pods_of(source)}
    pods["another release's frontend"] = pods["frontend"] | {"app.kubernetes.io/instance": "other"}
    policy = find(objects, "NetworkPolicy")["spec"]
    assert selects(policy["podSelector"], pods["backend"])
    assert admitted(policy, 50052, pods) == {"frontend"}
    (headless,) = [each["spec"] for each in objects if each.get("spec", {}).get("clusterIP") == "None"]
    assert [name for name, labels in pods.items() if headless["selector"].items() <= labels.items()] == ["backend"]


def admitted(policy, port, pods):
    """The names of the pods that the policy lets reach the port."""
    rules = [r for r in policy["ingress"] if any(p["port"] <= port <= p.get("endPort", p["port"]) for p in r["ports"])]
    peers = [peer["podSelector"] for rule in rules for peer in rule["from"]]
    return {name for name, labels in pods.items() if any(selects(peer, labels) for peer in peers)}


@pytest.mark.parametrize("source", ["split", "split across nodes"])
def test_decode_backends_reach_prefill_backends_and_both_are_found_and_watched(source):
    objects = objects_of(source)
    pods = {labels["app.kubernetes.io/component"]: labels for labels, _ in pods_of(source)}
    for pool, callers in (("backend", {"frontend"}), ("prefill", {"frontend", "backend"})):
        policy = find(objects, "NetworkPolicy", pool)["spec"]
        members = {name for name in pods if name.startswith(pool)}
        assert {name for name, labels in pods.items() if selects(policy["podSelector"], labels)} == members
        assert admitted(policy, 50052, pods) == callers
        assert admitted(policy, 29500, pods) == (members if len(members) > 1 else set())
        service = find(objects, "Service", pool)
        assert [name for name, labels in pods.items() if service["spec"]["selector"].items() <= labels.items()] == [
            pool
        ]
        assert selects(find(objects, "ServiceMonitor", pool)["spec"]["selector"], service["metadata"]["labels"])
        assert selects(find(objects, "PodDisruptionBudget", pool)["spec"]["selector"], pods[pool])
        jobs = re.search(r'job=~\\"(.*?)\\"', json.dumps(find(objects, "PrometheusRule")))[1]
        assert re.fullmatch(jobs, service["metadata"]["name"])


def test_only_kserves_decode_pods_pull_blocks_and_only_from_its_prefill_pods():
    objects = kserve("llm-service-split")
    pods = {role: labels for role, (labels, _) in llm_services.pods("llm-service-split").items()}
    policy, peers = find(objects, "NetworkPolicy")["spec"], find(objects, "Service")["spec"]["selector"]
    assert selects(policy["podSelector"], pods["prefill"]) and admitted(policy, 50053, pods) == {"decode"}
    assert [role for role, labels in pods.items() if peers.items() <= labels.items()] == ["prefill"]


@pytest.mark.parametrize("source", ["everything", "across nodes", "split", "split across nodes"])
def test_the_autoscaler_alone_sets_the_number_of_backends(source):
    objects = objects_of(source)
    target = find(objects, "ScaledObject")["spec"]["scaleTargetRef"]
    scaled = find(objects, target["kind"], target["name"])
    assert scaled["apiVersion"] == target["apiVersion"] and "replicas" not in scaled["spec"]
