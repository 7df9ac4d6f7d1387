"""Conformance: linear and experts, against float64."""

import pytest
import torch
from torch.nn import functional

from tests.support.kernel_cases import DTYPES, assert_near, ints, mix, noise, poisoned
from tokenwire_kernels.ops import PADDING, LoraStack
from tokenwire_kernels.quantize import dequantize, quantize
from tokenwire_kernels.reference import ReferenceKernels
from tokenwire_kernels.weight import Weight

ACTIVATIONS = {
    None: lambda y: y,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda y: functional.gelu(y, approximate="tanh"),
}


def weights(*shape, dtype):
    return noise(*shape, dtype=dtype, scale=shape[-1] ** -0.5)


def stored(weight, int8):
    return (dequantize(*quantize(weight)) if int8 else weight).double()


def check_linear(
    kernels, dtype, rows, columns, depth, *, bias=False, gated=False, activation=None, int8=False, rank=0, cap=0.0,
    wide=False,
):  # fmt: skip
    x, weight = noise(rows, depth, dtype=kernels.activation_dtype(dtype)), weights(columns, depth, dtype=dtype)
    offsets = noise(columns, dtype=dtype) if bias else None
    lora = LoraStack(weights(3, rank, depth, dtype=dtype), weights(3, columns, rank, dtype=dtype)) if rank else None
    adapters = torch.randint(-1, 3, (rows,)).tolist()

    y = x.double() @ stored(weight, int8).T + (offsets.double() if bias else 0)
    for row, adapter in enumerate(adapters):
        if lora and adapter >= 0:
            y[row] += lora.b[adapter].double() @ (lora.a[adapter].double() @ x[row].double())
    act = ACTIVATIONS[activation]
    expected = act(y[:, : columns // 2]) * y[:, columns // 2 :] if gated else act(y)
    expected = cap * torch.tanh(expected / cap) if cap else expected

    matrix = kernels.pack(Weight(weight), bias=offsets, gated=gated, lora=lora, quantize="int8" if int8 else None)
    for source in (weight, offsets, lora and lora.a, lora and lora.b):
        if source is not None:
            source.fill_(torch.nan)
    out = poisoned(kernels, rows + 1, expected.shape[1], dtype=torch.float32 if wide else x.dtype)
    kernels.linear(
        out[:rows], x.to(kernels.device), matrix, activation=activation, adapters=ints(kernels, adapters), soft_cap=cap
    )
    assert_near(out[:rows], expected, torch.float32 if wide and not rank else x.dtype)
    assert out[rows].isnan().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("shape", [(1, 64, 128), (3, 1, 7), (17, 131, 200), (70, 257, 65), (300, 96, 192)], ids=str)
def test_shapes(any_mode, dtype, int8, shape):
    check_linear(any_mode, dtype, *shape, int8=int8)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "features",
    [
        {"bias": True},
        {"bias": True, "activation": "gelu_tanh"},
        {"bias": True, "activation": "gelu"},
        {"activation": "silu"},
        {"gated": True, "activation": "silu"},
        {"gated": True, "activation": "gelu_tanh", "bias": True, "int8": True},
        {"wide": True},
        {"wide": True, "cap": 1.5},
        {"wide": True, "cap": 30.0, "int8": True},
        {"rank": 4},
        {"rank": 40, "bias": True, "int8": True},
        {"rank": 16, "gated": True, "activation": "silu"},
    ],
    ids=lambda features: "-".join(f"{key}={value}" for key, value in features.items()),
)
def test_features(any_mode, dtype, features):
    check_linear(any_mode, dtype, 19, 150, 136, **features)


@pytest.mark.parametrize("rows", [1, 70])
def test_lora_on_a_deep_matrix(kernels, rows):
    check_linear(kernels, torch.float32, rows, 40, 1100, rank=8)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_activations_of_huge_inputs_are_finite(kernels, activation):
    x = torch.tensor([[-1e4, -100.0, -20.0, 0.0, 1e-6, 20.0, 100.0, 1e4]])
    out = poisoned(kernels, 1, 8, dtype=torch.float32)
    matrix = kernels.pack(Weight(torch.eye(8)))
    kernels.linear(out, x.to(kernels.device), matrix, activation=activation)
    assert_near(out, ACTIVATIONS[activation](x.double()), torch.float32)
    kernels.linear(out, x.to(kernels.device), matrix, soft_cap=2.0)
    assert_near(out, 2 * torch.tanh(x.double() / 2), torch.float32)


def test_a_bad_row_or_adapter_harms_no_other(any_mode):
    x, weight = noise(4, 48), weights(32, 48, dtype=torch.float32)
    lora = LoraStack(noise(2, 4, 48), noise(2, 32, 4, scale=0.1))
    x[3], lora.b[1] = torch.nan, torch.inf
    matrix, out = any_mode.pack(Weight(weight), lora=lora), poisoned(any_mode, 4, 32, dtype=torch.float32)
    any_mode.linear(out, x.to(any_mode.device), matrix, adapters=ints(any_mode, [-1, 0, 1, 0]))
    assert_near(out[0], weight @ x[0], torch.float32)
    assert_near(out[1], weight @ x[1] + lora.b[0] @ (lora.a[0] @ x[1]), torch.float32)
    any_mode.linear(out, x.to(any_mode.device), matrix)
    assert_near(out[:3], x[:3] @ weight.T, torch.float32)


def check_experts(
    kernels, dtype, logits, top_k, *, normalize=True, int8=False, activation="silu", size=72, inner=40, ranks=(0, 0)
):
    rows, count = logits.shape
    x = noise(rows, size, dtype=kernels.activation_dtype(dtype))
    gate_up, down = weights(count, 2 * inner, size, dtype=dtype), weights(count, size, inner, dtype=dtype)
    first, second = stored(gate_up, int8), stored(down, int8)
    # The third adapter is broken, and no row has it.
    adapters, loras = torch.randint(-1, 2, (rows,)).tolist() if any(ranks) else [-1] * rows, [None, None]
    for index, (rank, (_, columns, depth)) in enumerate(zip(ranks, (gate_up.shape, down.shape), strict=True)):
        if rank:
            a, b = weights(3 * count, rank, depth, dtype=dtype), weights(3 * count, columns, rank, dtype=dtype)
            a[2 * count :] = b[2 * count :] = torch.nan
            loras[index] = LoraStack(a, b)

    def adapted(stack, lora, adapter, expert):
        at = adapter * count + expert
        return stack[expert] + (lora.b[at].double() @ lora.a[at].double() if lora and adapter >= 0 else 0)

    live = logits.isfinite().all(-1)
    x[~live] = torch.nan
    expected = torch.zeros(rows, size, dtype=torch.float64)
    for row in live.nonzero()[:, 0]:
        shares = logits[row].double().softmax(0)
        chosen = sorted(range(count), key=lambda expert: -logits[row, expert].item())[:top_k]
        for expert in chosen:
            gate, up = (adapted(first, loras[0], adapters[row], expert) @ x[row].double()).chunk(2)
            share = shares[expert] / (shares[chosen].sum() if normalize else 1)
            expected[row] += share * (
                adapted(second, loras[1], adapters[row], expert) @ (ACTIVATIONS[activation](gate) * up)
            )

    out = poisoned(kernels, rows + 1, size, dtype=x.dtype)
    matrices = (
        kernels.pack(Weight(gate_up), gated=True, lora=loras[0], quantize="int8" if int8 else None),
        kernels.pack(Weight(down), lora=loras[1], quantize="int8" if int8 else None),
    )
    inputs = x.to(kernels.device), logits.to(kernels.device), *matrices
    mix(
        kernels,
        out[:rows],
        *inputs,
        top_k=top_k,
        normalize=normalize,
        activation=activation,
        adapters=ints(kernels, adapters),
    )
    assert_near(out[:rows].cpu()[live], expected[live], x.dtype)
    assert out[rows].isnan().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("rows", "count", "top_k", "settings"),
    [(1, 8, 2, {}), (21, 5, 3, {"normalize": False, "activation": "gelu_tanh"}), (7, 3, 3, {"int8": True})],
)
def test_experts(kernels, dtype, rows, count, top_k, settings):
    check_experts(kernels, dtype, noise(rows, count), top_k, **settings)


@pytest.mark.parametrize(
    ("dtype", "rows", "ranks", "int8"),
    [
        (torch.float32, 21, (6, 3), False),
        (torch.float32, 170, (0, 70), True),
        (torch.bfloat16, 9, (32, 16), True),
        (torch.float16, 70, (1, 0), False),
    ],
    ids=str,
)
def test_experts_with_mixed_adapters(kernels, dtype, rows, ranks, int8):
    check_experts(kernels, dtype, noise(rows, 3), 2, ranks=ranks, int8=int8)


def test_many_experts(kernels):
    check_experts(kernels, torch.float32, noise(2, 128), 8, size=32, inner=16)


def test_a_crowded_expert_and_an_idle_one(kernels):
    logits = noise(530, 4) + torch.tensor([0, 50, -50, 0])
    check_experts(kernels, torch.float32, logits, 2, size=32, inner=16)


def test_router_ties_go_to_the_lower_expert(kernels):
    logits = torch.tensor([[0.0, 0, 0, 0], [1, 2, 1, 1], [-1, 3, 3, 3], [-0.0, -0.0, 0.0, 0.0]])
    check_experts(kernels, torch.float32, logits, 2)


def test_padding_rows_with_wild_router_logits_harm_no_other(kernels):
    logits = noise(6, 4)
    logits[1], logits[3], logits[4], logits[5, 2] = torch.nan, -torch.inf, torch.inf, torch.nan
    check_experts(kernels, torch.float32, logits, 2)
    check_experts(kernels, torch.float32, logits, 2, ranks=(2, 2))


@pytest.mark.slow
def test_padding_rows_are_routed_to_no_expert(fresh_triton):
    from tokenwire_kernels.triton.experts import _Pairs

    kernels, reference = fresh_triton, ReferenceKernels(fresh_triton.device)
    chosen, adapters = ints(kernels, [[0, 1], [1, 0], [2, 3], [3, 1]]), ints(kernels, [-1, -1, PADDING, PADDING])
    assert _Pairs(4, chosen, 4, adapters, 2)._counts.tolist() == [2, 2, 0, 0]
    stacks = kernels.pack(Weight(noise(4, 32, 24, scale=0.2)), gated=True), kernels.pack(Weight(noise(4, 24, 16)))
    x, (out, expected) = noise(4, 24).to(kernels.device), poisoned(kernels, 2, 4, 24, dtype=torch.float32)
    kernels.experts(out, x, chosen, None, *stacks, activation="silu", adapters=adapters)
    reference.experts(expected, x, chosen, None, *stacks, activation="silu")
    assert_near(out[:2], expected[:2].cpu(), torch.float32)
    assert not out[2:].any()
