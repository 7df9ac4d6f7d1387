"""A quantized Weight's values, and cutting, joining and sizing it."""

import dataclasses

import pytest
import torch

from tests.support.weight_cases import LAYOUTS, random_weight, values_of
from tokenwire_kernels.quantize import quantize_fp8
from tokenwire_kernels.reference import ReferenceKernels
from tokenwire_kernels.weight import FusedWeight, Weight, concat_rows, packed_bytes, stack_experts

REFERENCE = ReferenceKernels(torch.device("cpu"))


def on_meta(weight):
    tensors = {name: each.to("meta") for name, each in vars(weight).items() if isinstance(each, torch.Tensor)}
    return dataclasses.replace(weight, **tensors)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_follow_the_formula(layout):
    weight = random_weight(layout, 5, 600)
    torch.testing.assert_close(weight.dequantize().double(), values_of(weight), atol=0, rtol=1e-6)


@pytest.mark.parametrize("layout", ["float", *LAYOUTS])
def test_cutting_joining_and_stacking_lose_nothing(layout):
    experts = [random_weight(layout, 6, 800) for _ in range(3)]
    stack, values = stack_experts(experts), torch.stack([expert.dequantize() for expert in experts])
    assert torch.equal(stack.expert(2).dequantize(), values[2])
    for start, stop in [(0, 800), (256, 512), (288, 576), (300, 301), (7, 799)]:
        cut = stack.columns(slice(start, stop))
        assert torch.equal(cut.dequantize(), values[..., start:stop])
        assert torch.equal(cut.columns(slice(270, None)).dequantize(), values[..., start:stop][..., 270:])
    order = torch.tensor([5, 0, 3])
    joined = concat_rows([stack.rows(slice(1, 3)), stack.rows(order)])
    assert isinstance(joined, Weight)
    assert torch.equal(joined.dequantize(), values[:, [1, 2, 5, 0, 3]])


@pytest.mark.parametrize(
    ("layouts", "parts"),
    [(["q4_k", "q4_k", "q6_k"], 2), (["q4_0", "float", "q4_0"], 3), (["gptq-act-order"] * 2, 2)],
    ids=str,
)
def test_rows_of_different_layouts_stay_apart(layouts, parts):
    weights = [random_weight(layout, 4, 256) for layout in layouts]
    fused = concat_rows(weights)
    assert isinstance(fused, FusedWeight) and len(fused.parts) == parts
    assert fused.shape == (4 * len(layouts), 256)
    assert torch.equal(fused.dequantize(), torch.cat([weight.dequantize() for weight in weights]))


def test_an_expert_without_a_group_index_stacks_with_one_that_has_it():
    shuffled = random_weight("gptq-act-order", 4, 96)
    experts = [dataclasses.replace(shuffled, group_index=None), shuffled]
    assert torch.equal(stack_experts(experts).dequantize(), torch.stack([each.dequantize() for each in experts]))


@pytest.mark.parametrize(
    ("layout", "bits_in_file"),
    [
        *[("fp8-block", 8), ("awq", 4 + 20 / 128), ("gptq-act-order", 4 + 20 / 32), ("nvfp4", 4.5), ("mxfp4", 4.25)],
        *[("q8_0", 8.5), ("q4_0", 4.5), ("q5_1", 6), ("q4_k", 4.5), ("q5_k", 5.5), ("q6_k", 6.5625)],
    ],
)
def test_the_size_is_near_the_files_and_needs_no_values(layout, bits_in_file):
    weight = random_weight(layout, 512, 1024)
    assert 1 <= weight.nbytes * 8 / (512 * 1024) / bits_in_file < 1.05
    packed = REFERENCE.pack(weight)
    tensors = [packed.weight, packed.quantized.group_index, *packed.quantized.tables.values()]
    assert sum(tensor.nbytes for tensor in tensors if tensor is not None) == weight.nbytes
    real, meta = (
        concat_rows([stack_experts([each.columns(slice(40, 600))] * 2)] * 2) for each in (weight, on_meta(weight))
    )
    assert meta.nbytes == real.nbytes


def test_fp8_at_load_rounds_to_the_nearest_code_and_keeps_nan():
    weight = torch.randn(6, 300, dtype=torch.bfloat16) * torch.logspace(-6, 3, 6)[:, None]
    weight[1], weight[2, 7] = 0, torch.nan
    codes, scales = quantize_fp8(weight)
    quantized = Weight(codes, "fp8", scales)
    values, good = quantized.dequantize(), [0, 1, 3, 4, 5]
    assert ((values - weight).abs() <= torch.maximum(weight.abs() / 16, scales / 1024))[good].all()
    assert values[2].isnan().all()
    assert quantized.nbytes == packed_bytes(quantized.shape, weight.dtype, "fp8")


def test_a_wrong_weight_is_refused():
    weight, change = random_weight("gptq-act-order", 4, 64), dataclasses.replace
    other, plain = random_weight("q4_0", 4, 64), random_weight("float", 4, 64)
    nan = torch.full((4, 64), torch.nan).to(torch.float8_e4m3fn)
    for message, mistake in [
        ("no weight format", lambda: change(weight, format="int3")),
        ("codes must be", lambda: change(weight, format="int8")),
        ("needs scales", lambda: change(weight, scales=None)),
        ("has no scales", lambda: change(plain, scales=weight.scales)),
        (r"scales must have the shape \[4, 4\], not \[4, 2\]", lambda: change(other, group_size=16)),
        ("zero_points cannot have the type", lambda: change(weight, zero_points=weight.zero_points.long())),
        ("no multiple", lambda: change(other, super_group_size=48)),
        ("group_index must be", lambda: change(weight, group_index=weight.group_index[1:])),
        ("outside the 2", lambda: change(weight, group_index=weight.group_index + 1)),
        ("expert 1 differs", lambda: stack_experts([weight, other])),
        ("cannot join", lambda: concat_rows([other, other.columns(slice(32))])),
        ("code 16 does not fit", lambda: REFERENCE.pack(change(other, codes=torch.full_like(other.codes, 16)))),
        ("contain NaN", lambda: REFERENCE.pack(Weight(nan, "fp8", torch.ones(4, 1)))),
        ("quantized again", lambda: REFERENCE.pack(other, quantize="int8")),
        ("only between", lambda: REFERENCE.pack(concat_rows([other, other, plain]), gated=True)),
    ]:
        with pytest.raises(ValueError, match=message):
            mistake()
