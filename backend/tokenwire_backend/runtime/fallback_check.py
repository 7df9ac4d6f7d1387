"""Checks a fallback model: a short prompt in chunks on the paged cache, against the module's own forward pass."""

from itertools import pairwise

import torch
from torch import Tensor

from tokenwire.errors import SetupError
from tokenwire_backend.engine.step import StepInput
from tokenwire_backend.models.fallback import TransformersModel
from tokenwire_backend.runtime.runner import ModelRunner

_LENGTH = 24
_CHUNK = 11  # no divisor of a block, and the last chunk is short


def check_against_module(runner: ModelRunner, model: TransformersModel) -> None:
    """It leaves the runner with a small cache, in the activations' type so that only rounding can differ."""
    length, dtype = min(_LENGTH, runner.limits.max_len), model.hidden.dtype
    token_ids = [(model.vocab_size // 3 + 37 * index) % model.vocab_size for index in range(length)]
    expected = model.own_logits(torch.tensor(token_ids, device=runner.device.torch)).float()
    name = model.config.module_class.__name__
    if not expected.isfinite().all():
        raise SetupError(f"{name} computes NaN or infinity: check its weights or, in float16, try --dtype bfloat16")
    difference = _paged_logits(runner, token_ids, dtype) - expected
    errors = difference.norm(dim=1) / (expected - expected.mean(1, keepdim=True)).norm(dim=1).clamp(min=1e-6)
    # Rounding may send a token to another expert, so a few rows are allowed to differ.
    error, tolerance = float(errors.quantile(0.75)), 0.02 if dtype == torch.float32 else 0.1
    if not error <= tolerance:
        raise SetupError(
            f"{name} is not supported by the transformers fallback: on the paged cache its logits differ from those "
            f"of its own forward pass by {error:.2g} of their size, and the limit is {tolerance}"
        )


def _paged_logits(runner: ModelRunner, token_ids: list[int], dtype: torch.dtype) -> Tensor:
    num_blocks = -(-len(token_ids) // runner.limits.block_size)
    runner.allocate_cache(num_blocks, dtype)
    logits = []
    for start, stop in pairwise([*range(0, len(token_ids), min(_CHUNK, runner.limits.max_tokens)), len(token_ids)]):
        step = StepInput(
            token_ids=token_ids[start:stop],
            query_lens=[stop - start],
            context_lens=[stop],
            table_rows=[0],
            adapters=[-1],
            output_rows=list(range(stop - start)),
            num_samples=1,
            table_updates=[(0, block, block) for block in range(num_blocks * len(runner.windows))],
        )
        runner.forward_locally(step)
        logits.append(runner.logits_locally(0, stop - start).clone())
    return torch.cat(logits)
