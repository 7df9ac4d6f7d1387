"""The pods that KServe's controller makes of an LLMInferenceService and our configs.

It merges a preset, the config and the service, fills in Go templates, and adds arguments. Here kubectl does the
strategic merge, and Helm runs the templates, with stand-ins for KServe's three functions.
"""

import json
import re
import tempfile
from pathlib import Path

from tests.deploy.tools import documents, find, kserve, run

SERVICES = ("llm-service", "llm-service-multi-node", "llm-service-split")
TLS_FOLDER = "/var/run/kserve/tls"

# What KServe makes of `kvCacheOffloading: {cpu: 1Gi}`. Its quotes are escaped for a shell's string inside JSON.
_OFFLOADING = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": {"cpu_bytes_to_use": 2**30}}
_OFFLOADING_FLAG = "--kv-transfer-config '{}'".format(json.dumps(_OFFLOADING).replace('"', "\\" * 3 + '"'))
_FUNCTIONS = {
    r"ChildName": "print",
    r"shutdownTimeout \S+ (\d+)": r"sub 55 \1",
    r"kvTransferConfig (\S+)": r"if \1 }}{{ $.OffloadingFlag }}{{ end",
}


def pods(source, service=None, *, tls=False):
    """(labels, spec) by role. `service` is a changed copy of the one in the file `source`."""
    service = service or find(kserve(source), "LLMInferenceService")
    (config,) = kserve(source.replace("service", "config"))
    own, ours, name = service["spec"], config["spec"], service["metadata"]["name"]
    if "worker" in own:
        assert config["metadata"]["name"] == "kserve-config-llm-worker-pipeline-parallel"
        layers = {"both": [ours["template"], own["template"]], "worker": [ours["worker"], own["worker"]]}
    else:
        assert own["baseRefs"] == [{"name": config["metadata"]["name"]}]
        layers = {"both": [_preset(8000), ours["template"], own["template"]]}
    if "prefill" in own:
        layers = {
            "decode": [_preset(8001), ours["template"], own["template"]],
            "prefill": [_preset(8000), ours["prefill"]["template"], own["prefill"]["template"]],
        }
    specs = _fill({role: _merge(*each) for role, each in layers.items()}, service, tls)
    labels = {"app.kubernetes.io/part-of": "llminferenceservice", "app.kubernetes.io/name": name}
    return {role: (labels | {"llm-d.ai/role": role}, spec) for role, spec in specs.items()}


def adapter_arguments(name, path):
    """What the controller puts before the service's own arguments for `model.lora`."""
    module = json.dumps({"name": name, "path": path}, separators=(",", ":"))
    return ["--enable-lora", "--max-lora-rank=8", "--max-loras=2", "--max-cpu-loras=4", "--lora-modules", f"'{module}'"]


def _preset(port):
    """The parts of KServe's presets for one pod that our configs rely on."""
    scheme = "{{ if .GlobalConfig.EnableTLS }}HTTPS{{ else }}HTTP{{ end }}"
    probe = {"httpGet": {"path": "/health", "port": port, "scheme": scheme}}
    mounts = {"tmp-dir": "/tmp", "dshm": "/dev/shm", "tls-certs": TLS_FOLDER}
    container = {
        "name": "main",
        "command": ["vllm", "serve"],
        "ports": [{"containerPort": port}],
        **dict.fromkeys(("startupProbe", "readinessProbe", "livenessProbe"), probe),
        "lifecycle": {"preStop": {"exec": {"command": ["/bin/sleep", "15"]}}},
        "securityContext": {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in mounts.items()],
    }
    volumes = [{"name": name, "emptyDir": {}} for name in mounts]
    return {"containers": [container], "volumes": volumes, "terminationGracePeriodSeconds": 60}


def _merge(spec, *patches):
    for patch in patches:
        pod = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec})
        flags = ["--local", "--filename=-", "--output=json", f"--patch={json.dumps({'spec': patch})}"]
        spec = json.loads(run("kubectl", "patch", *flags, input=pod).stdout)["spec"]
    return spec


def _fill(specs, service, tls):
    text = json.dumps(specs)
    for call, stand_in in _FUNCTIONS.items():
        text = re.sub(call, stand_in, text)
    context = {
        "ObjectMeta": {"Name": service["metadata"]["name"], "Namespace": "default"},
        "Spec": _with_go_names(service["spec"]),
        "GlobalConfig": {"EnableTLS": tls},
        "OffloadingFlag": _OFFLOADING_FLAG,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "Chart.yaml").write_text("{apiVersion: v2, name: templates, version: 1.0.0}")
        Path(folder, "values.yaml").write_text(json.dumps({"text": text, "context": context}))
        Path(folder, "templates").mkdir()
        Path(folder, "templates/out.yaml").write_text("text: {{ tpl .Values.text .Values.context | toJson }}")
        return json.loads(documents(run("helm", "template", folder).stdout)[0]["text"])


def _with_go_names(value):
    if not isinstance(value, dict):
        return value
    return {re.sub("^kv|^.", lambda start: start[0].upper(), key): _with_go_names(each) for key, each in value.items()}
