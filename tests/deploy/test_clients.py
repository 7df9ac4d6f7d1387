"""The real `tritonclient` and `kserve` clients, each in a process of its own because their stubs clash."""

import subprocess
from pathlib import Path

import pytest

from tests.deploy.tools import TOOLS
from tests.support import ROOT
from tests.support.fake_backend import FakeBackend
from tests.support.processes import frontend

PYTHON = TOOLS / "clients/bin/python"


@pytest.mark.parametrize("client", ["tritonclient", "kserve"])
def test_a_real_client_works_by_rest_and_grpc(client):
    script = Path(__file__).parent / "clients" / f"with_{client}.py"
    with (
        FakeBackend(script=lambda submit: list(" wörld".encode()), model="org/fake") as backend,
        frontend(backend) as server,
    ):
        addresses = server.url.removeprefix("http://"), server.address
        subprocess.run([PYTHON, script, *addresses, "org/fake"], check=True, timeout=300)


@pytest.mark.parametrize("module", ["tritonclient.grpc", "kserve"])
def test_our_client_can_share_a_process_with_theirs(module):
    subprocess.run([PYTHON, "-c", f"import {module}, tokenwire.client"], cwd=ROOT, check=True)
