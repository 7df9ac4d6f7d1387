import functools
import json
import shutil

import numpy
import pytest

from tests.kernels.conftest import build
from tests.support.tiny import tiny_checkpoint


@pytest.fixture(scope="module", params=["reference", "cpu", pytest.param("triton", marks=pytest.mark.slow)])
def kernels(request):
    return build(request.param)


@pytest.fixture(scope="module")
def cpu_kernels():
    return build("cpu")


@pytest.fixture(autouse=True)
def _quiet():
    with numpy.errstate(all="ignore"):  # Triton's interpreter computes masked lanes too
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A family's tiny checkpoint, made once. Tests that change it take a `copy`."""
    return functools.cache(lambda family="llama": tiny_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def copy(checkpoint, tmp_path):
    """A copy of a tiny checkpoint, with keys of config.json set, or removed where the value is `...`."""

    def make(family="llama", **changes):
        folder = shutil.copytree(checkpoint(family), tmp_path / family)
        config = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))
        return folder

    return make
