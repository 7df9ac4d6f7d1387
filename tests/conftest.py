import os

import pytest

from tests.support import SMOL
from tokenwire.checkpoint import locate, read_model_files

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def smol_folder():
    return locate(SMOL, weights=True)


@pytest.fixture(scope="session")
def smol_files(smol_folder):
    return read_model_files(smol_folder)
