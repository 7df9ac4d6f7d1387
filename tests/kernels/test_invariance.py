"""Conformance: where a kernel set says that it is batch-invariant, a row's bits depend on that row alone.

Triton's interpreter shows the order of a kernel's sums between its dots and reductions, not inside them.
"""

import itertools

import pytest
import torch

from tests.support.kernel_cases import Pages, ints, make_draws, make_heads, make_norm, mix, noise, poisoned, qkv_rows
from tests.support.weight_cases import random_weight
from tokenwire_kernels.ops import LoraStack
from tokenwire_kernels.weight import Weight

DTYPES = [torch.float32, torch.float16]


def check_rows(compute, count, parts=(slice(0, 1), slice(5, 8), slice(3, 36))):
    whole = compute(slice(0, count))
    assert whole.isfinite().all()
    for part in (*parts, slice(count - 1, count)):
        assert torch.equal(compute(part), whole[part]), part


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("int8", "rank"), [(False, 0), (True, 0), (False, 8)])
def test_linear(invariant, dtype, int8, rank):
    x = noise(290, 330, dtype=invariant.activation_dtype(dtype)).to(invariant.device)
    lora = LoraStack(noise(2, rank, 330, dtype=dtype, scale=0.1), noise(2, 80, rank, dtype=dtype)) if rank else None
    matrix = invariant.pack(
        Weight(noise(80, 330, dtype=dtype, scale=0.1)),
        bias=noise(80),
        gated=True,
        lora=lora,
        quantize="int8" if int8 else None,
    )
    adapters = ints(invariant, torch.randint(-1, 2, (290,)).tolist())

    def compute(rows):
        out = poisoned(invariant, len(x[rows]), 40, dtype=x.dtype)
        invariant.linear(out, x[rows], matrix, activation="silu", adapters=adapters[rows])
        return out

    check_rows(compute, 290, (slice(0, 1), slice(5, 8), slice(3, 36), slice(100, 200)))


@pytest.mark.parametrize("layout", ["q4_k", "gptq-act-order", "fp8-block"])
def test_quantized_linear(invariant, layout):
    x = noise(140, 600, dtype=invariant.activation_dtype(torch.float16)).to(invariant.device)
    matrix = invariant.pack(random_weight(layout, 40, 600))

    def compute(rows):
        out = poisoned(invariant, len(x[rows]), 40, dtype=x.dtype)
        invariant.linear(out, x[rows], matrix)
        return out

    check_rows(compute, 140)


@pytest.mark.parametrize("rank", [0, 5])
def test_experts(invariant, rank):
    x, logits = noise(150, 136).to(invariant.device), noise(150, 4).to(invariant.device)
    adapters = ints(invariant, torch.randint(-1, 2, (150,)).tolist())

    def stack(columns, depth, gated):
        lora = LoraStack(noise(8, rank, depth), noise(8, columns, rank)) if rank else None
        return invariant.pack(Weight(noise(4, columns, depth)), gated=gated, lora=lora)

    matrices = stack(48, 136, gated=True), stack(136, 24, gated=False)

    def compute(rows, adapted=True):
        out, chosen = torch.empty_like(x[rows]), adapters[rows] if adapted else None
        mix(
            invariant,
            out,
            x[rows],
            logits[rows],
            *matrices,
            top_k=3,
            normalize=True,
            activation="silu",
            adapters=chosen,
        )
        return out

    check_rows(compute, 150)
    same = (compute(slice(0, 16)) == compute(slice(0, 16), adapted=False)).all(-1)
    assert torch.equal(same, (adapters[:16] < 0) | (rank == 0))


@pytest.mark.parametrize("center", [False, True])
def test_norm(invariant, center):
    x, norm = noise(40, 200).to(invariant.device), make_norm(invariant, 200, center)

    def compute(rows):
        out = torch.empty_like(x[rows])
        invariant.norm(out, x[rows], norm, x[rows].clone())
        return out

    check_rows(compute, 40)


def test_log_softmax_and_sample(invariant):
    logits, keys = noise(9, 5003).to(invariant.device), torch.randint(2**62, (9,))
    check_rows(lambda rows: invariant.log_softmax(logits[rows]), 9, [slice(1, 4)])

    def sample(rows):
        return invariant.sample(logits[rows], make_draws(invariant, len(keys[rows]), top_p=0.9, keys=keys[rows]))

    check_rows(sample, 9, [slice(1, 4)])


@pytest.mark.parametrize(
    ("dtype", "first", "settings"),
    [
        (torch.float16, 0, {"norms": True}),
        (torch.float32, 440, {}),
        (torch.float16, 200, {"k_scale": 0.1, "v_scale": 0.3}),
        (torch.float32, 440, {"window": 200, "soft_cap": 20.0}),
        (torch.float32, 4024, {"window": 600}),  # where Triton's splits come round to the first again
    ],
    ids=str,
)
def test_attention_is_the_same_as_prefill_as_decode_and_in_any_chunks(invariant, dtype, first, settings):
    heads, end = make_heads(invariant, 3, 1, 16, **settings), first + 140
    sequences = [qkv_rows(heads, end, dtype), qkv_rows(heads, 150, dtype)]

    def run(cuts, block_size, beside):
        pages = Pages(
            invariant, heads, dtype, sequences, block_size, torch.float8_e4m3fn if "k_scale" in settings else None
        )
        if first:
            pages.write([(0, 0, first)])
        outs = []
        for (start, stop), others in zip(itertools.pairwise([0, *cuts, 140]), beside, strict=True):
            outs.append(pages.step([*others, (0, first + start, first + stop)], pad_tokens=len(others))[-1])
        return torch.cat(outs)

    whole = run([], 16, [[]])
    assert whole.isfinite().all()
    assert torch.equal(run([1, 71, 72, 73, 77, 139], 4, [[], [(1, 0, 1)], [], [(1, 1, 150)], [], [], []]), whole)
