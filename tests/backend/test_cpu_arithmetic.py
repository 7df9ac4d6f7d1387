"""`--cpu-arithmetic`: what a backend picks, what it does when a path is broken, and what that costs in quality."""

import pytest
import torch

from benchmarks.perplexity import manual_windows, perplexity
from tests.support.tiny import tiny_checkpoint
from tokenwire._common.checkpoint import locate
from tokenwire.errors import SetupError
from tokenwire_backend.build import build_backend
from tokenwire_backend.options import EngineOptions
from tokenwire_kernels.cpu import CpuKernels, choice
from tokenwire_kernels.cpu.arithmetic import FLOAT32, INTEGER_UNITS, available_units

UNITS = available_units(INTEGER_UNITS)
pytestmark = pytest.mark.skipif(not UNITS, reason="needs a processor with a dot unit")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    model = str(tiny_checkpoint(tmp_path_factory.mktemp("tiny")))
    return lambda **flags: build_backend(EngineOptions(model=model, threads=1, quantization="int8", **flags))


def test_the_arithmetic_is_in_the_fingerprint_and_not_in_the_digest(build):
    fast, exact = build(), build(cpu_arithmetic="float32")
    assert fast.worker.runner.kernels.arithmetic.integer == UNITS[0] and not fast.worker.fallbacks
    assert exact.worker.runner.kernels.arithmetic == FLOAT32
    assert fast.digest == exact.digest and fast.worker.fingerprint != exact.worker.fingerprint


@pytest.mark.parametrize("broken", [*UNITS[:1], CpuKernels.available_isas()[0]])
def test_a_path_that_gives_wrong_results_is_passed_over_with_a_warning(build, broken, monkeypatch, caplog):
    class Faulty(CpuKernels):
        def linear(self, out, *arguments, **settings):
            super().linear(out, *arguments, **settings)
            if broken in (self.isa, self.arithmetic.integer):
                out[-1, -1] *= 1.01

    monkeypatch.setattr(choice, "CpuKernels", Faulty)
    worker = build().worker
    assert worker.fallbacks == [broken] and f"{broken} path gave a wrong result" in caplog.text
    assert broken not in (worker.runner.kernels.isa, *worker.runner.kernels.arithmetic.units)
    with pytest.raises(SetupError, match=f"--kernels cpu: .* {broken} path"):
        build(kernels="cpu")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
@pytest.mark.parametrize(("quantization", "bound"), [(None, 0.002), ("int8", 0.01)])
def test_perplexity_stays_near_that_of_fp32_arithmetic(model, quantization, bound):
    folder = locate(model, weights=True)
    windows = manual_windows(folder, count=8, length=256)
    exact, fast = (
        perplexity(folder, kernels, windows, quantization, torch.bfloat16)
        for kernels in (CpuKernels(1), choice.choose_kernels(1, False, pytest.fail))
    )
    assert abs(fast / exact - 1) < bound
