"""Conformance: linear, experts and embed on quantized weights, against float64."""

import dataclasses

import pytest
import torch
from torch.nn import functional

from tests.support.kernel_cases import DTYPES, assert_near, ints, mix, noise, poisoned
from tests.support.weight_cases import LAYOUTS, random_weight
from tokenwire_kernels.ops import LoraStack
from tokenwire_kernels.quantize import quantize_fp8
from tokenwire_kernels.weight import Weight, concat_rows


def random_lora(count, weight, dtype):
    columns, depth = weight.shape[-2:]
    return LoraStack(noise(count, 5, depth, dtype=dtype, scale=0.05), noise(count, columns, 5, dtype=dtype, scale=0.3))


def project(x, values, lora, update):
    y = values.double() @ x.double()
    return y + lora.b[update].double() @ (lora.a[update].double() @ x.double()) if update >= 0 else y


def gate(y):
    return functional.silu(y[: len(y) // 2]) * y[len(y) // 2 :]


def check_linear(kernels, weight, dtype=torch.float32, row_counts=(1, 19), gated=False):
    values, lora, bias = weight.dequantize(), random_lora(2, weight, dtype), noise(weight.shape[0])
    matrix = kernels.pack(weight, bias=bias, gated=gated, lora=lora, dtype=dtype)
    for rows in row_counts:
        x = noise(rows, weight.shape[1], dtype=kernels.activation_dtype(dtype))
        adapters = torch.randint(-1, 2, (rows,)).tolist()
        sums = [project(row, values, lora, adapter) + bias for row, adapter in zip(x, adapters, strict=True)]
        expected = torch.stack([gate(y) if gated else y for y in sums])
        out = poisoned(kernels, rows + 1, expected.shape[1], dtype=x.dtype)
        settings = {"activation": "silu" if gated else None, "adapters": ints(kernels, adapters)}
        kernels.linear(out[:rows], x.to(kernels.device), matrix, **settings)
        assert_near(out[:rows], expected, x.dtype)
        assert out[rows].isnan().all()


def look_up(kernels, table, ids, scale=1.0):
    out = poisoned(kernels, len(ids), table.in_features, dtype=torch.float32)
    kernels.embed(out, table, ints(kernels, ids), scale)
    return out.cpu()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_linear(kernels, layout):
    check_linear(kernels, random_weight(layout, 50, 330), DTYPES[list(LAYOUTS).index(layout) % 3])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("inputs", [slice(0, 600), slice(288, 576), slice(263, 590)], ids=str)
def test_embed_gives_each_weights_value_wherever_it_was_cut(kernels, layout, inputs):
    weight, ids = random_weight(layout, 50, 600), [49, 0, 17, 17, 32]
    expected = weight.dequantize()[ids, inputs] * 2
    actual = look_up(kernels, kernels.pack(weight.columns(inputs)), ids, 2.0)
    torch.testing.assert_close(actual, expected, atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("layout", ["fp8-block", "gptq-act-order", "nvfp4", "q5_k"])
@pytest.mark.parametrize("inputs", [slice(288, 576), slice(263, 590)], ids=str)
def test_a_cut_inside_a_group(kernels, layout, inputs):
    check_linear(kernels, random_weight(layout, 44, 600).columns(inputs), gated=True)


@pytest.mark.parametrize(
    ("parts", "gated"),
    [
        ([("q4_k", 48), ("q4_k", 16), ("q6_k", 16)], False),
        ([("gptq-act-order", 7), ("gptq-act-order", 33), ("float", 5)], False),
        ([("q5_1", 21), ("fp8-channel", 21)], True),
        ([("float", 40), ("mxfp4", 40)], True),
    ],
    ids=str,
)
def test_parts_of_different_layouts(kernels, parts, gated):
    check_linear(kernels, concat_rows([random_weight(layout, rows, 256) for layout, rows in parts]), gated=gated)


@pytest.mark.parametrize(
    "layouts", [("mxfp4", "mxfp4", "mxfp4"), ("q4_k", "q5_k", "q6_k"), ("gptq-act-order",) * 3], ids=str
)
def test_experts(kernels, layouts):
    gate_up = concat_rows([random_weight(layout, 3, 40, 72) for layout in layouts[:2]])
    down = random_weight(layouts[2], 3, 72, 40)
    first, second = random_lora(6, gate_up, torch.float32), random_lora(6, down, torch.float32)
    x, logits, adapters = noise(9, 72), noise(9, 3), torch.randint(-1, 2, (9,)).tolist()
    expected = torch.zeros(9, 72, dtype=torch.float64)
    for row, adapter in enumerate(adapters):
        best = logits[row].double().topk(2)
        for share, expert in zip(best.values.softmax(0), best.indices, strict=True):
            inner = gate(project(x[row], gate_up.dequantize()[expert], first, adapter * 3 + expert))
            expected[row] += share * project(inner, down.dequantize()[expert], second, adapter * 3 + expert)

    out = poisoned(kernels, 9, 72, dtype=torch.float32)
    matrices = (
        kernels.pack(gate_up, gated=True, lora=first, dtype=x.dtype),
        kernels.pack(down, lora=second, dtype=x.dtype),
    )
    inputs = x.to(kernels.device), logits.to(kernels.device), *matrices
    mix(kernels, out, *inputs, top_k=2, normalize=True, activation="silu", adapters=ints(kernels, adapters))
    assert_near(out, expected, torch.float32)


def test_fp8_at_load(kernels):
    weight = noise(40, 100, dtype=torch.bfloat16)
    codes, scales = quantize_fp8(weight)
    actual = look_up(kernels, kernels.pack(Weight(weight), quantize="fp8"), range(40))
    assert torch.equal(actual, codes.float() * scales)


def test_every_8_bit_float_is_read_exactly(kernels):
    fp8 = torch.tensor([[byte for byte in range(256) if byte & 0x7F != 0x7F]]).byte().view(torch.float8_e4m3fn)
    assert torch.equal(look_up(kernels, kernels.pack(Weight(fp8, "fp8", torch.ones(1, 1))), [0]), fp8.float())
    for scales in fp8, torch.arange(1, 255).byte().view(torch.float8_e8m0fnu)[None]:
        weight = Weight(torch.ones(1, 254, dtype=torch.uint8), "uint4", scales, group_size=1)
        assert torch.equal(look_up(kernels, kernels.pack(weight), [0]), scales.float())


def test_a_packed_weight_shares_no_memory_with_its_source(kernels):
    weight = random_weight("gptq-act-order", 32, 64)
    expected, table = weight.dequantize(), kernels.pack(weight)
    for field in dataclasses.fields(weight):
        if isinstance(tensor := getattr(weight, field.name), torch.Tensor):
            tensor.zero_()
    assert torch.equal(look_up(kernels, table, range(32)), expected)
