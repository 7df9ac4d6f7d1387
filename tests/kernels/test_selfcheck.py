"""The start-up check passes right kernels and names wrong ones."""

import dataclasses

import pytest
import torch

from tests.support.kernel_cases import make_heads, make_recurrence
from tests.support.weight_cases import random_weight
from tokenwire_kernels.reference import ReferenceKernels
from tokenwire_kernels.selfcheck import LatentShape, check_ops


def check(kernels, dtype=torch.float32, **settings):
    heads = [make_heads(kernels, 2, 1, 16, norms=True, window=100, soft_cap=4.0, k_scale=0.3, v_scale=0.02)] * 3
    shapes = {"hidden_size": 48, "intermediate_size": 80, "vocab_size": 301, "block_size": 16}
    shapes |= {"latents": [LatentShape(2, 16, 32), LatentShape(2, 16, 16)], "indexers": [LatentShape(3, 16, 16)]}
    shapes |= {"pooling": [(4, 16, 32)], "streams": 2}
    shapes["recurrences"] = [make_recurrence(kernels, 2, 1, 16, 16)]
    return check_ops(kernels, dtype=dtype, heads=heads, experts=3, experts_per_token=2, **shapes, **settings)


def test_triton_passes(fresh_triton):
    assert check(fresh_triton, torch.bfloat16) == {}


@pytest.mark.slow
def test_deterministic_triton_passes_with_int8_and_lora(fresh_deterministic):
    assert check(fresh_deterministic, torch.float16, int8=True, lora_rank=4) == {}


def quantized_model(kernels):
    weights = [("q4_k", 8, 48), ("gptq-act-order", 8, 48), ("mxfp4", 3, 8, 48)]
    return {"matrices": [kernels.pack(random_weight(*each)) for each in weights], "cache_dtype": torch.float8_e4m3fn}


@pytest.mark.slow
def test_deterministic_triton_passes_with_quantized_weights_and_an_fp8_cache(fresh_deterministic):
    assert check(fresh_deterministic, torch.float16, **quantized_model(fresh_deterministic)) == {}


@pytest.mark.slow
def test_triton_passes_in_fp8_arithmetic(fresh_triton):
    fresh_triton.fp8_arithmetic = True
    weights = [("fp8-channel", 8, 48), ("fp8-block", 8, 256), ("fp8-block", 3, 8, 256)]
    matrices = [fresh_triton.pack(random_weight(*each)) for each in weights]
    shapes = {"hidden_size": 144, "intermediate_size": 16, "vocab_size": 20, "block_size": 16, "experts_per_token": 2}
    assert check_ops(fresh_triton, dtype=torch.bfloat16, heads=[], matrices=matrices, **shapes) == {}


def test_a_fault_in_one_of_the_models_layouts_is_found():
    def fault(op, out, x, matrix, **rest):
        op(out, x, changed(matrix, quantized=matrix.quantized and changed(matrix.quantized, group_index=None)), **rest)

    kernels = plant(ReferenceKernels(torch.device("cpu")), "linear", fault)
    assert check(kernels) == {}
    assert list(check(kernels, **quantized_model(kernels))) == ["linear"]


def changed(value, **changes):
    return dataclasses.replace(value, **changes)


# Each takes the right op, and then that op's arguments.
FAULTS = [
    ("embed", lambda op, out, table, ids, scale: op(out, table, ids)),
    ("gather", lambda op, out, x, rows: op(out[:-1], x, rows[:-1])),
    ("sum_in_order", lambda op, out, terms: op(out, terms[:-1])),
    ("norm", lambda op, out, x, norm, residual=None: op(out, x, changed(norm, center=False), residual)),
    ("norm", lambda op, out, x, norm, residual=None: op(out, x if residual is None else x + residual, norm)),
    ("linear", lambda op, out, x, matrix, **rest: op(out, x, changed(matrix, lora=None), **rest)),
    ("linear", lambda op, out, x, matrix, **rest: op(out, x.half().float(), matrix, **rest)),  # as tf32 would
    ("linear", lambda op, out, *a, **k: (op(out, *a, **k), out[64:, -1].zero_())),  # only in large batches
    ("route", lambda op, *a: op(*a[:-1], changed(a[-1], normalize=False))),
    ("experts", lambda op, out, x, chosen, weights, *a, **k: op(out, x, chosen, None, *a, **k)),
    ("norm_groups", lambda op, out, x, weight, eps: op(out, x, weight[0], eps)),
    ("multiply_add", lambda op, out, x, gate, activation, addend=None: op(out, x, gate, activation)),
    ("rotate", lambda op, x, rope, positions, interleaved: op(x, rope, positions, False)),
    ("linear_by_head", lambda op, out, x, stack, adapters: op(out, x, stack)),
    ("cache_latents", lambda op, x, cache, batch: op(x, cache, changed(batch, slots=batch.slots.abs()))),
    ("select_tokens", lambda op, selected, queries, weights, *a: op(selected, queries, weights.abs(), *a)),
    ("latent_attention", lambda op, *a: op(*a[:-2])),
    ("compress", lambda op, *a: op(*a[:-1], a[-1].roll(1, 0))),
    ("stream_weights", lambda op, *a: op(*a[:-2], 1, a[-1])),
    (
        "causal_conv",
        lambda op, o, x, s, batch, *a: op(o, x, s, changed(batch, state_sources=0 * batch.state_sources), *a),
    ),
    ("recurrence", lambda op, o, x, g, states, *a: op(o, x, g, states.clone(), *a)),
    ("experts", lambda op, *a, **k: op(*a[:-1], changed(a[-1], lora=None), **k)),
    ("rope_and_cache", lambda op, q, cache, batch, h: op(q, cache, changed(batch, slots=batch.slots.abs()), h)),
    ("rope_and_cache", lambda op, q, cache, batch, h: op(q, cache, batch, changed(h, k_norm=None))),
    ("attention", lambda op, *a: op(*a[:-1], changed(a[-1], window=101))),
    ("attention", lambda op, *a: op(*a[:-1], changed(a[-1], soft_cap=0.0))),
    ("attention", lambda op, o, q, c, batch, h: op(o, q, c, changed(batch, context_lens=batch.context_lens + 1), h)),
    ("adjust", lambda op, x, rows, ids, penalty, offset: op(x, rows, ids, 1 / penalty, offset)),
    ("mask", lambda op, x, rows, bits: op(x, rows, bits | 1)),
    ("log_softmax", lambda op, x: x - x.amax(-1, keepdim=True)),
    ("sample", lambda op, x, draws: op(x, changed(draws, top_k=draws.top_k * 0))),
    ("sample", lambda op, x, draws: op(x, draws).clamp(min=0)),
]


def plant(kernels, name, fault):
    op = getattr(kernels, name)
    setattr(kernels, name, lambda *args, **keywords: fault(op, *args, **keywords))
    return kernels


@pytest.mark.parametrize(("name", "fault"), FAULTS)
def test_a_wrong_op_is_named_and_no_other(name, fault):
    failures = check(plant(ReferenceKernels(torch.device("cpu")), name, fault), lora_rank=4)
    assert list(failures) == [name]
    assert "raised" not in failures[name]


def test_an_op_that_raises_has_failed():
    def fault(*_):
        raise RuntimeError("out of resource:\n shared memory")

    failures = check(plant(ReferenceKernels(torch.device("cpu")), "attention", fault))
    assert failures == {"attention": "it raised RuntimeError: out of resource: shared memory"}


def test_running_out_of_memory_is_no_fault_of_an_op():
    def fault(*_):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        check(plant(ReferenceKernels(torch.device("cpu")), "attention", fault))


def test_a_false_claim_of_batch_invariance_fails():
    def fault(op, out, *args, **keywords):
        op(out, *args, **keywords)
        out *= 1 + 1e-6 * (len(out) == 24)

    kernels = plant(ReferenceKernels(torch.device("cpu")), "linear", fault)
    assert check(kernels) == {}
    kernels.batch_invariant = True
    assert "bits differ" in check(kernels)["linear"]


@pytest.mark.slow
def test_falling_back_mends_an_op_and_says_whether_graphs_still_work(fresh_triton):
    plant(fresh_triton, *FAULTS[0])
    fresh_triton.fall_back("embed")
    assert fresh_triton.capturable
    for name in ("attention", "experts", "sample"):
        fresh_triton.fall_back(name)
    assert not fresh_triton.capturable
    assert check(fresh_triton) == {}
