"""The images' install steps work, and what they install serves."""

import re
import subprocess
import tomllib

import httpx
import pytest

from tests.deploy.images import image, steps
from tests.deploy.pods import Pod
from tests.deploy.tools import CHART, DEPLOY, documents
from tests.support import ROOT
from tests.support.fake_backend import FakeBackend
from tokenwire import __version__


def test_the_frontend_image_has_no_torch_and_serves_every_api(tmp_path):
    packages = {path.name for path in image("tokenwire-frontend").venv.glob("lib/*/site-packages/*")}
    assert "tokenizers" in packages and not packages & {"torch", "transformers", "triton", "numpy"}
    container = {
        "image": "tokenwire-frontend",
        "volumeMounts": [{"mountPath": "/tmp"}],
        "readinessProbe": {"httpGet": {"path": "/health", "port": 8000}},
    }
    with FakeBackend() as backend:
        # Kubernetes sets the second beside a Service named tokenwire.
        env = {"TOKENWIRE_BACKEND": backend.address, "TOKENWIRE_PORT": "tcp://10.0.0.1:80"}
        with Pod({"containers": [container]}, tmp_path, env=env) as pod:
            pod.wait_ready()
            chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "guided_json": {"type": "string"}}
            for path, body in (
                ("/v1/chat/completions", chat | {"logprobs": True}),
                ("/v1/embeddings", {"input": "Hi", "encoding_format": "base64"}),
                ("/v2/models/fake/generate", {"text_input": "Hi"}),
            ):
                assert httpx.post(f"http://{pod.url(8000)}{path}", json=body, trust_env=False).status_code == 200
            assert pod.execute(["python", "-c", "import opentelemetry.sdk.trace"]) == 0
            assert (pod.execute(["touch", "/tmp/file"]), pod.execute(["touch", "/opt/tokenwire/file"])) == (0, 1)
            pod.terminate()
            assert pod.wait() == 0, pod.logs()


def test_the_backend_image_has_its_compiled_kernels():
    python = image("tokenwire-backend-cpu").venv / "bin/python"
    subprocess.run([python, "-I", "-c", "import tokenwire_kernels.cpu"], check=True)


@pytest.mark.parametrize("target", ["frontend", "backend-cpu", "backend-cuda"])
def test_an_image_runs_as_a_numeric_user_that_is_not_root(target):
    assert [text for instruction, text in steps(target) if instruction == "USER"] == ["10001:10001"]


def test_the_frontends_requirements_are_the_projects_own():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {
        re.match(r"[\w-]+", each)[0] for each in project["dependencies"] + project["optional-dependencies"]["tracing"]
    }
    lines = (DEPLOY / "docker/frontend-requirements.txt").read_text().splitlines()
    assert {line for line in lines if not line.startswith("#")} <= declared


def test_manifests_name_this_version():
    tags = re.findall(r"image: tokenwire-.*:(.*)", "".join(path.read_text() for path in DEPLOY.glob("kserve/*.yaml")))
    assert {*tags, documents((CHART / "Chart.yaml").read_text())[0]["appVersion"]} == {__version__}


@pytest.mark.parametrize("target", ["serve-cpu", "serve-cuda"])
def test_a_serve_image_starts_as_vllms_does(target):
    last = dict(steps(target))
    assert last["ENTRYPOINT"] == '["tokenwire", "serve"]' and "CMD" not in last and "USER" not in last
    assert "HF_HOME=/root/.cache/huggingface" in last["ENV"]


def test_a_serve_image_answers_to_vllms_names():
    programs = image("tokenwire-serve-cpu").venv / "bin"
    for command in ([programs / "vllm", "serve"], [programs / "python3", "-m", "vllm.entrypoints.openai.api_server"]):
        result = subprocess.run([*command, "--model", "m", "--uds", "s"], capture_output=True, text=True, cwd="/")
        assert (result.returncode, result.stderr[:40]) == (2, "tokenwire serve: error: --uds is refused")
