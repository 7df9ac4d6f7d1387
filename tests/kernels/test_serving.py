"""The whole GPU path on the CPU: a server on the interpreter, and the script that checks and times a GPU."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import torch

from tests.support.processes import serve
from tests.support.tiny import tiny_checkpoint, tiny_model

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
OTHER_DEPENDENCIES = [
    *("aiohttp", "google", "grpc", "grpc_health", "grpc_reflection", "httptools", "ijson", "llguidance", "matplotlib"),
    *(
        "msgspec",
        "opentelemetry",
        "peft",
        "accelerate",
        "prometheus_client",
        "psutil",
        "pytest",
        "starlette",
        "uvicorn",
        "uvloop",
    ),
]


def test_the_interpreter_serves_transformers_tokens(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    prompts, model = [list(range(5, 26)), [200, 7, 99]], tiny_model()
    with serve(tiny_checkpoint(tmp_path), "--kernels", "triton", "--device", "cpu", "--dtype", "float32") as server:

        def complete(prompt):
            request = {"model": str(tmp_path), "prompt": prompt, "max_tokens": 4, "temperature": 0}
            extras = {"ignore_eos": True, "return_token_ids": True}
            reply = httpx.post(f"{server.url}/v1/completions", json=request | extras, timeout=500)
            return reply.raise_for_status().json()["choices"][0]["token_ids"]

        with ThreadPoolExecutor() as pool:
            replies = list(pool.map(complete, prompts))
        assert "the triton kernels" in server.logs()
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False, eos_token_id=None)
        assert reply == expected[0, len(prompt) :].tolist()


@pytest.fixture
def bare_checkout(tmp_path):
    """The sources with nothing built, and a function that runs the script there without our other dependencies."""
    for folder in ("tokenwire", "backend", "kernels", "benchmarks", "tests/support"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({OTHER_DEPENDENCIES}))"
    )
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": str(tmp_path / "site"), "CUDA_VISIBLE_DEVICES": ""}

    def run(*flags):
        command = [sys.executable, "benchmarks/gpu.py", *flags]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.timeout(2000)
def test_the_gpu_script_runs_from_a_bare_checkout(bare_checkout, tmp_path):
    done = bare_checkout("--smoke")
    assert done.returncode == 0, done.stdout + done.stderr
    for expected in ("kernels: tiny", "engine: llama", "tiny, deterministic: decode", "tiny, transformers: prefill"):
        assert expected in done.stdout
    results = json.loads((tmp_path / "gpu-results.json").read_text())
    assert "not a GPU" in done.stdout and "not a GPU" in results["machine"]["device"]
    assert {name for name, stage in results["stages"].items() if stage["status"] != "ok"} == {"ranks", "server"}
    timings = results["stages"]["timing: tiny, default"]["figures"]
    assert all(timings[case]["ms"] > 0 for case in ("long decode", "turn on a cached prefix", "arrivals"))
    assert {each["target"] for each in results["targets"]} == {0.8, 0.7, 1.05, 1.15}


def test_the_gpu_script_checks_and_serves_several_ranks(tmp_path):
    command = [sys.executable, "benchmarks/gpu.py", "--smoke", "--only", "ranks", "--output", tmp_path / "results.json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    stages = json.loads((tmp_path / "results.json").read_text())["stages"]
    assert stages["ranks: 2, float32"]["figures"]["worst"] < 1e-3
    assert stages["server: tiny, 2 ranks"]["figures"]["runs"][0]["output_tokens"] == 4


@pytest.mark.parametrize(("wrong", "error", "name"), [(10, 1.0, "nine_in_ten"), (1, 9.0, "worst"), (1, torch.nan, "")])
def test_the_gpu_script_fails_a_minority_of_wrong_tokens(wrong, error, name):
    from benchmarks.gpu_engine_checks import FAMILIES, judge_errors

    for bounds in set(FAMILIES.values()):
        errors = [torch.full((24,), 0.01), torch.full((24,), 0.01)]
        assert judge_errors(errors, bounds)["worst"] == pytest.approx(0.01)
        errors[1][:wrong] = error
        with pytest.raises(AssertionError, match=f"{name} may be at most"):
            judge_errors(errors, bounds)


def test_the_gpu_script_carries_on_past_a_failure(bare_checkout, tmp_path):
    with (tmp_path / "kernels/tokenwire_kernels/triton/__init__.py").open("a") as source:
        source.write("\nimport os\nos._exit(9)\n")
    done = bare_checkout("--smoke", "--only", "kernels", "limits")
    assert done.returncode == 1
    assert "FAILED  kernels: tiny" in done.stdout
    stages = json.loads((tmp_path / "gpu-results.json").read_text())["stages"]
    assert stages["kernels: tiny"]["reason"] == "exit status 9" and stages["limits"]["figures"]["bandwidth"] > 0
    assert done.stdout.index("FAILED") < done.stdout.index("limits: ")


def test_the_gpu_script_says_when_there_is_no_gpu(bare_checkout):
    done = bare_checkout()
    assert done.returncode == 2
    assert "--smoke" in done.stderr and "Traceback" not in done.stderr
