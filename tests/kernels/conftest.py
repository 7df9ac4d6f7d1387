"""The conformance suite runs on every kernel set. Triton runs on a GPU if there is one, or in its interpreter.

The interpreter is slow, so `make test` runs only the start-up check on it, which covers each op once.
"""

import os

import numpy
import pytest
import torch

from tests.support.interpreter import patch_once_per_launch
from tokenwire_kernels.reference import ReferenceKernels

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

TRITON, DETERMINISTIC = (pytest.param(name, marks=pytest.mark.slow) for name in ("triton", "deterministic"))


def build(name):
    if name == "reference":
        return ReferenceKernels(torch.device("cpu"))
    if name == "cpu":
        from tokenwire_kernels.cpu import CpuKernels

        return CpuKernels(2)
    pytest.importorskip("triton")
    from tokenwire_kernels.triton import TritonKernels

    patch_once_per_launch()
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    return TritonKernels(device, deterministic=name == "deterministic")


@pytest.fixture(scope="module", params=["reference", "cpu", TRITON])
def kernels(request):
    return build(request.param)


@pytest.fixture(scope="module", params=["reference", "cpu", TRITON, DETERMINISTIC])
def any_mode(request):
    """For the ops that Triton's deterministic mode computes in another way."""
    return build(request.param)


@pytest.fixture(scope="module", params=["cpu", DETERMINISTIC])
def invariant(request):
    kernels = build(request.param)
    assert kernels.batch_invariant
    return kernels


@pytest.fixture
def fresh_triton():
    return build("triton")


@pytest.fixture
def fresh_deterministic():
    return build("deterministic")


@pytest.fixture(autouse=True)
def _seeded_and_quiet():
    torch.manual_seed(0)
    with numpy.errstate(all="ignore"):  # the interpreter computes masked lanes too
        yield
