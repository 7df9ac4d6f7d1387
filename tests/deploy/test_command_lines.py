"""The real parsers read each rendered command, for the layouts that are too large to start here."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.deploy import llm_services
from tests.deploy.tools import EVERYTHING, LAYOUTS, find, kserve, render
from tests.support import ROOT
from tokenwire._common.flags import read_flags
from tokenwire.cli import backend, frontend, serve, vllm_flags
from tokenwire.cli.command_line import ServerParser
from tokenwire.cli.model_arguments import read_backend_options
from tokenwire_frontend.options import FrontendOptions

PUBLISHED_LINES = ROOT.parent / "shared/cases/command-lines.txt"
GROUP = {"WORKER_INDEX": "1", "LWS_WORKER_INDEX": "1", "LWS_LEADER_ADDRESS": "leader"}


def parse(words):
    """tokenwire's arguments, and the number of ranks that torchrun starts, if it is used."""
    started = None
    if words[0] == "torchrun":
        from torch.distributed.run import parse_args

        launch = parse_args(words[1:])
        assert launch.module and (launch.node_rank, launch.master_addr) == (1, "leader")
        started = int(launch.nnodes) * int(launch.nproc_per_node)
        words = [launch.training_script, *launch.training_script_args]
    assert words[0] == "tokenwire"
    parser = ServerParser(prog=f"tokenwire {words[1]}")
    {"backend": backend, "frontend": frontend, "serve": serve}[words[1]].configure(parser)
    args = parser.parse(words[2:])
    vllm_flags.translate(args)
    return args, started


def chart_words(spec):
    (container,) = spec["containers"]
    return [re.sub(r"\$\((\w+)\)", lambda name: GROUP[name[1]], w) for w in container["command"] + container["args"]]


@pytest.fixture(scope="module")
def shell_words(tmp_path_factory):
    """Runs a container's shell, with programs that only print their words."""
    folder = tmp_path_factory.mktemp("programs")
    for name in ("tokenwire", "torchrun"):
        (folder / name).write_text(
            f"#!{sys.executable} -S\nimport json, sys\nprint(json.dumps(sys.argv[1:] + [{name!r}]))"
        )
        (folder / name).chmod(0o755)

    def run(spec, added=(), **env):
        (container,) = spec["containers"]
        words = [*container["command"], *added, *container.get("args", [])]
        env |= GROUP | {"PATH": f"{folder}:{os.defpath}"}
        *arguments, name = json.loads(subprocess.run(words, env=env, capture_output=True, check=True).stdout)
        return [name, *arguments]

    return run


def test_the_charts_layouts_give_each_set_of_backends_its_own_flags():
    objects = render(EVERYTHING, LAYOUTS)
    found = {}
    for suffix in ("-group", "-pgroup"):
        group = find(objects, "LeaderWorkerSet", suffix)["spec"]["leaderWorkerTemplate"]
        leader, worker = (chart_words(group[f"{role}Template"]["spec"]) for role in ("leader", "worker"))
        args, started = parse(leader)
        options = read_backend_options(args)
        (container,) = group["leaderTemplate"]["spec"]["containers"]
        assert leader == worker and not list(args.notes)
        assert started == options.tensor_parallel_size * options.pipeline_parallel_size
        assert started == group["size"] * container["resources"]["limits"]["nvidia.com/gpu"]
        mounts = [each["mountPath"] for each in container["volumeMounts"]]
        assert ("/kv-cache" in mounts) == (options.kv_cache_dir == "/kv-cache")
        assert "kv-cache" not in json.dumps(group["workerTemplate"]["spec"]["volumes"])
        found[options.role] = (
            (options.tensor_parallel_size, options.pipeline_parallel_size, options.enable_expert_parallel),
            (options.kv_offloading_size, options.kv_cache_dir and options.kv_cache_dir_size, options.max_model_len),
        )
    assert found == {"decode": ((2, 2, True), (1.5, 100, 512)), "prefill": ((2, 2, True), (1.5, None, 256))}

    args, _ = parse(chart_words(find(objects, "Deployment")["spec"]["template"]["spec"]))
    services = [find(objects, "Service", name)["metadata"]["name"] for name in ("backend", "prefill")]
    assert read_flags(args, FrontendOptions).backend == tuple(f"{name}:50052" for name in services)


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("source", llm_services.SERVICES)
def test_an_llm_inference_service_gets_what_it_asks_for(shell_words, source, tls):
    service = find(kserve(source), "LLMInferenceService")
    spec = service["spec"]
    spec["kvCacheOffloading"] = {"cpu": "1Gi"}
    spec.setdefault("parallelism", {"tensor": 2, "data": 4, "dataLocal": 4})
    if "prefill" in spec:
        spec["prefill"]["parallelism"] = {"pipeline": 3}
    layouts = {"both": (2, 1, 4, False), "decode": (2, 1, 4, False), "prefill": (1, 3, 1, False)}
    if "worker" in spec:
        layouts = dict.fromkeys(("both", "worker"), (8, 2, 1, True))
    added = [*llm_services.adapter_arguments("a", "/mnt/lora/a"), "--otlp-traces-endpoint", "http://collector:4317"]

    pods = llm_services.pods(source, service, tls=tls)
    assert set(pods) <= set(layouts)
    for role, (_, pod) in pods.items():
        args, started = parse(shell_words(pod, added, VLLM_ADDITIONAL_ARGS="--max-num-seqs 7"))
        front, back = read_flags(args, FrontendOptions), read_backend_options(args)
        sizes = back.tensor_parallel_size, back.pipeline_parallel_size, back.data_parallel_size
        assert (*sizes, back.enable_expert_parallel) == layouts[role]
        assert started == (16 if "worker" in spec else None)
        assert (back.model, back.max_num_seqs, back.role) == ("/mnt/models", 7, role.replace("worker", "both"))
        assert back.kv_offloading_size == (role != "prefill") and len(back.lora_modules) == 1
        assert "/mnt/lora/a" in back.lora_modules[0]
        name = spec["model"]["name"]
        assert front.served_model_name == (name, f"publishers/default/models/{name}") and front.vllm_metrics
        assert front.ssl_certfile == (f"{llm_services.TLS_FOLDER}/tls.crt" if tls else None)
        assert 15 + front.shutdown_grace + 5 <= pod["terminationGracePeriodSeconds"]
        for probe in (each["httpGet"] for key, each in pod["containers"][0].items() if key.endswith("Probe")):
            assert (probe["port"], probe["scheme"]) == (front.port, "HTTPS" if tls else "HTTP")
        if role == "decode":
            assert front.kv_peers == (find(kserve(source), "Service")["metadata"]["name"] + ":50053-50116",)


@pytest.mark.skipif(not PUBLISHED_LINES.exists(), reason="needs ../shared/cases")
def test_the_flags_in_kserves_own_samples_can_be_added(shell_words):
    lines = re.findall(r"^# KServe: .*llmisvc.*\nvllm serve /mnt/models (.*)$", PUBLISHED_LINES.read_text(), re.M)
    _, pod = llm_services.pods("llm-service")["both"]
    assert len(lines) >= 4
    for line in lines:
        for words in (shell_words(pod, shlex.split(line)), shell_words(pod, VLLM_ADDITIONAL_ARGS=line)):
            front, back = serve.read_options(parse(words)[0])
            frontend.check_options(front)
            assert back.model == "/mnt/models" and front.port == 8000
