import os
import shutil
import sys

import pytest

from tests.support import SMOL
from tokenwire._common.checkpoint import locate, read_model_files

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Test tensors are tiny, and torch's spinning threads would take the cores from the servers under test.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The tests start hundreds of processes. Without cached bytecode, each would compile the project's source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# Triton reads this as it is imported, whichever test does that first.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def smol_folder():
    return locate(SMOL, weights=True)


@pytest.fixture(scope="session")
def smol_files(smol_folder):
    return read_model_files(smol_folder)
