"""Installs the committed tree as users would, into a new environment outside the checkout, and serves from it."""

import os
import subprocess
import sys
import venv

import httpx
import pytest

from tests.support import ROOT, SMOL
from tests.support.processes import free_port, wait_until

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, with_pip=True)
    return folder


def install(environment, source, **variables):
    """Only the first call installs the dependencies; each call starts with no tokenwire."""
    pip = [environment / "bin/pip", "--quiet"]
    subprocess.run([*pip, "uninstall", "--yes", "tokenwire"], check=True, cwd=environment)
    command = [*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", source]
    subprocess.run(command, check=True, cwd=environment, env=os.environ | variables)


def serve_and_ask(environment):
    """Returns the server's log."""
    port, log = free_port(), environment / "log"
    command = [environment / "bin/tokenwire", "serve", SMOL, "--port", str(port), "--grpc-port", "0"]
    with log.open("w") as sink, subprocess.Popen(command, cwd=environment, stdout=sink, stderr=sink) as server:
        try:
            wait_until(lambda: server.poll() is not None or is_healthy(port))
            assert server.poll() is None, log.read_text()
            body = {"prompt": "The capital of France is", "guided_choice": [" Paris", " Rome"], "temperature": 0}
            reply = httpx.post(f"http://127.0.0.1:{port}/v1/completions", json=body, timeout=240)
            assert reply.json()["choices"][0]["text"] == " Paris"
        finally:
            server.terminate()
    assert server.returncode == 0
    return log.read_text()


def is_healthy(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health").is_success
    except httpx.TransportError:
        return False


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    return folder


def test_a_wheel_built_from_the_sdist(environment, clone, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, clone], check=True, capture_output=True)
    [wheel] = tmp_path.glob("*-abi3-*.whl")
    install(environment, wheel)
    assert "with the cpu kernels" in serve_and_ask(environment)


def test_a_git_url(environment, clone):
    install(environment, f"git+{clone.as_uri()}")
    assert "with the cpu kernels" in serve_and_ask(environment)


def test_without_a_compiler_it_installs_and_says_that_it_is_slow(environment, clone):
    install(environment, f"git+{clone.as_uri()}", CC="no-such-compiler")
    log = serve_and_ask(environment)
    assert "slow reference" in log and "install a C compiler" in log
