import math

import pytest
import torch
from torch.testing import assert_close

from benchmarks.perplexity import manual_windows, perplexity
from tests.support.stepping import Stepper, oracle_logits, oracle_model, some_tokens
from tests.support.tiny import tiny_adapter
from tokenwire_kernels.cpu import CpuKernels

TOKENS = some_tokens(20)


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_int8_with_an_adapter_is_peft_on_rounded_weights(checkpoint, tmp_path, family, kernels):
    lora = tiny_adapter(tmp_path, checkpoint(family))
    ours = Stepper(checkpoint(family), kernels, int8=True, loras=[lora]).step([(0, TOKENS)], adapters=[0])
    assert_close(ours, oracle_logits(oracle_model(checkpoint(family), lora, int8=True), TOKENS), atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_moe"])
def test_int8_is_batch_invariant(checkpoint, family, cpu_kernels):
    stepper = Stepper(checkpoint(family), cpu_kernels, int8=True)
    one_by_one = stepper.logits([TOKENS], decoded=len(TOKENS) - 1)[0]
    assert torch.equal(stepper.step([(0, some_tokens(70, seed=1)), (0, TOKENS)])[70:], one_by_one)


@pytest.mark.slow
def test_int8_raises_perplexity_by_under_one_percent(smol_folder):
    windows = manual_windows(smol_folder, count=8, length=256)
    full, quantized = (perplexity(smol_folder, CpuKernels(1), windows, method) for method in (None, "int8"))
    assert 0 < abs(quantized / full - 1) < 0.01


def test_the_benchmark_measures_the_perplexity_that_transformers_does(checkpoint, cpu_kernels):
    windows = manual_windows(checkpoint(), count=3, length=50)
    ids = torch.tensor(windows)
    expected = math.exp(oracle_model(checkpoint())(ids, labels=ids).loss.item())
    assert perplexity(checkpoint(), cpu_kernels, windows) == pytest.approx(expected, rel=1e-4)
