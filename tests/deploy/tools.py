"""The programs that `make deploy-tools` installs, and the manifests that they read."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile

import pytest
import yaml

from tests.support import ROOT

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm" / "tokenwire"
TOOLS = ROOT / ".tools"

EVERYTHING = {
    "model": {"revision": "main", "servedNames": ["smol", "a: b"], "chatTemplate": "{{ messages[-1].content }}\n"},
    "image": {"registry": "registry.example/team/", "tag": "1.0", "pullSecrets": [{"name": "pull"}]},
    "secrets": {"apiKey": {"value": "first second"}, "hfToken": {"existingSecret": "hub"}},
    "tls": {"secretName": "public", "linkSecretName": "link"},
    "frontend": {"workers": 2, "podAnnotations": {"a": "1"}, "service": {"type": "LoadBalancer"}},
    "backend": {
        "ranks": 2,
        "args": ["--max-model-len=512"],
        "env": [{"name": "TOKENWIRE_THREADS", "value": "1"}],
        "cache": {"createClaim": True, "storageClass": "fast"},
        "nodeSelector": {"gpu": "true"},
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
        "volumes": [{"name": "adapters", "persistentVolumeClaim": {"claimName": "adapters"}}],
        "volumeMounts": [{"name": "adapters", "mountPath": "/adapters"}],
    },
    "networkPolicy": {"metricsFrom": [{"namespaceSelector": {"matchLabels": {"name": "monitoring"}}}]},
    "monitoring": {"serviceMonitors": True, "alerts": True, "dashboard": True, "labels": {"release": "prometheus"}},
    "autoscaling": {"enabled": True},
}
"""Values that turn on every part of the chart."""

LAYOUTS = {
    "backend": {
        "nodes": 2,
        "ranks": 2,
        "pipelineStages": 2,
        "expertParallel": True,
        "kvCache": {"hostMemoryGiB": 1.5, "diskGiB": 100, "volume": {"persistentVolumeClaim": {"claimName": "kv"}}},
    },
    "prefill": {"enabled": True, "args": ["--max-model-len=256"], "kvCache": {"diskGiB": 0}},
}
"""Prefill apart from decode, each across nodes."""


def tool(name):
    folders = [TOOLS / "conda/bin", TOOLS / "prometheus/usr/bin", TOOLS / "router/bin", os.environ["PATH"]]
    return shutil.which(name, path=os.pathsep.join(map(str, folders))) or pytest.fail(f"no {name}: make deploy-tools")


def run(name, *arguments, check=True, **settings):
    result = subprocess.run([tool(name), *map(str, arguments)], capture_output=True, text=True, **settings)
    assert not check or result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result


@contextlib.contextmanager
def background(name, *arguments, **settings):
    """Gives a function that fails, with the program's output, if the program has ended."""
    with tempfile.TemporaryFile("a+") as log:
        process = subprocess.Popen([tool(name), *map(str, arguments)], stdout=log, stderr=log, **settings)

        def alive():
            if process.poll() is not None:
                log.seek(0)
                pytest.fail(f"{name} exited with {process.returncode}:\n{log.read()[-4000:]}")
            return True

        try:
            yield alive
        finally:
            process.kill()
            process.wait()


def documents(text):
    return [each for each in yaml.load_all(text, yaml.CSafeLoader) if each]


def render(*values, release="tokenwire"):
    """The chart's objects. Later values override earlier ones."""
    with tempfile.TemporaryDirectory() as folder:
        flags = []
        for index, each in enumerate(values):
            with open(f"{folder}/{index}.json", "w") as file:
                json.dump(each, file)
            flags.append(f"--values={file.name}")
        return documents(run("helm", "template", release, CHART, "--namespace=default", *flags).stdout)


def find(objects, kind, suffix=""):
    (found,) = [each for each in objects if each["kind"] == kind and each["metadata"]["name"].endswith(suffix)]
    return found


def kserve(name):
    return documents((DEPLOY / "kserve" / f"{name}.yaml").read_text())


def runtime_pod(service):
    """The pod that KServe's controller makes of an InferenceService that names our runtime."""
    runtime, predictor = kserve("runtime")[0]["spec"], service["spec"]["predictor"]
    own = {key: value for key, value in predictor["model"].items() if key in ("args", "env", "ports", "resources")}
    (container,) = runtime["containers"]
    arguments = [each.replace("{{.Name}}", service["metadata"]["name"]) for each in container["args"]]
    container = (
        container | own | {"args": arguments + own.get("args", []), "env": container["env"] + own.get("env", [])}
    )
    return {"containers": [container], "volumes": runtime["volumes"], "terminationGracePeriodSeconds": 30}


def component_pod(service, component):
    """Likewise for a component with a container of its own. A transformer gets the flags that it lacks."""
    spec, name = service["spec"][component], service["metadata"]["name"]
    (container,) = spec["containers"]
    arguments = list(container["args"])
    added = {"--model_name": name, "--predictor_host": f"{name}-predictor.default", "--http_port": "8080"}
    for flag, value in added.items() if component == "transformer" else ():
        if not any(each.startswith(flag) for each in arguments):
            arguments += [flag, value]
    kept = {key: spec[key] for key in ("volumes", "terminationGracePeriodSeconds", "enableServiceLinks")}
    return kept | {"containers": [container | {"args": arguments}]}
