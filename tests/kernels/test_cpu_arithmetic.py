"""bf16 and integer arithmetic on every dot unit: natively where the processor has it, and otherwise emulated."""

import functools
import itertools
import platform
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.support import foreign_kernels
from tests.support.kernel_cases import Pages, ints, make_heads, mix, noise, poisoned, qkv_rows
from tests.support.weight_cases import LAYOUTS, random_weight
from tokenwire_kernels.cpu import CpuKernels
from tokenwire_kernels.cpu.arithmetic import BFLOAT16_UNITS, INTEGER_UNITS, Arithmetic, available_units
from tokenwire_kernels.cpu.choice import multiplies_right
from tokenwire_kernels.ops import LoraStack
from tokenwire_kernels.quantize import dequantize, quantize
from tokenwire_kernels.weight import Weight

ISAS = [isa for isa in CpuKernels.available_isas() if isa != "portable"]
UNITS = available_units(BFLOAT16_UNITS + INTEGER_UNITS)
# How many inputs share a scale. The layouts that are left out are multiplied in fp32.
INPUT_GROUPS = {"int8": 64, "w8a16-asymmetric": 64, "awq": 32, "nvfp4": 16, "q6_k": 16}
INPUT_GROUPS |= dict.fromkeys(["mxfp4", "q8_0", "q4_0", "q5_1", "q4_k", "q5_k"], 32)
ROWS, DEPTH = 110, 587  # two bands; more than one block, and no whole number of steps


def arithmetic_of(unit):
    return Arithmetic(bfloat16=unit) if unit in BFLOAT16_UNITS else Arithmetic(integer=unit)


@functools.cache
def native(unit, isa=None, threads=2):
    return CpuKernels(threads, isa, arithmetic_of(unit))


def rounded(x, layout):
    """The inputs as the arithmetic for that layout sees them."""
    if layout == "bfloat16":
        return x.bfloat16().double()
    groups = x.split(INPUT_GROUPS[layout], -1)
    largest = [group.abs().amax(-1, keepdim=True) for group in groups]
    codes = [
        (g.double() * (torch.tensor(127.0) / top).double()).round() for g, top in zip(groups, largest, strict=True)
    ]
    return torch.cat([each * top / 127 for each, top in zip(codes, largest, strict=True)], -1)


def packed(kernels, layout, *shape, **settings):
    """A matrix, and its values. Checkpoints' matrices are cut inside a group, as for a rank."""
    if layout in LAYOUTS:
        weight = random_weight(layout, *shape[:-1], shape[-1] + 113).columns(slice(96, 96 + shape[-1]))
        return kernels.pack(weight, **settings), weight.dequantize().double()
    values = noise(*shape, dtype=torch.bfloat16, scale=shape[-1] ** -0.5)
    if layout == "int8":
        return kernels.pack(Weight(values), quantize="int8", **settings), dequantize(*quantize(values)).double()
    return kernels.pack(Weight(values), **settings), values.double()


def product(kernels, x, matrix, **settings):
    out = poisoned(kernels, len(x), matrix.out_features // (1 + matrix.gated), dtype=torch.float32)
    kernels.linear(out, x, matrix, **settings)
    return out


def assert_close(actual, expected, tolerance=3e-5):
    torch.testing.assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)


def checked_products(kernels):
    """Checks each layout against float64, and for every height of tile. Returns the results."""
    torch.manual_seed(0)
    results = {}
    for layout in INPUT_GROUPS if kernels.arithmetic.integer else ["bfloat16"]:
        x, (matrix, values) = noise(ROWS, DEPTH), packed(kernels, layout, 37, DEPTH)
        results[layout] = whole = product(kernels, x, matrix)
        assert_close(whole, rounded(x, layout) @ values.T)
        for rows in [*range(1, 18), 33]:
            assert torch.equal(product(kernels, x[-rows:], matrix), whole[-rows:]), (layout, rows)
        embedded = torch.empty(3, DEPTH)
        kernels.embed(embedded, matrix, ints(kernels, [36, 3, 20]), 2.0)
        assert_close(embedded, 2 * values[[36, 3, 20]], 1e-6)
    return results


def check_attention(kernels, block_size=16, **settings):
    heads = make_heads(kernels, 6, 2, 48, **settings)
    sequences = [qkv_rows(heads, 300, torch.float32)]
    (expected,) = Pages(CpuKernels(1), heads, torch.bfloat16, sequences).step([(0, 0, 300)])
    (whole,) = Pages(kernels, heads, torch.bfloat16, sequences).step([(0, 0, 300)])
    assert not torch.equal(whole, expected)
    assert_close(whole, expected, 2e-2)
    assert (whole - expected).norm() < 4e-3 * expected.norm()
    pages = Pages(kernels, heads, torch.bfloat16, sequences, block_size)
    parts = [pages.step([(0, *span)])[0] for span in itertools.pairwise([0, 1, 16, 39, 255, 256, 257, 299, 300])]
    assert torch.equal(torch.cat(parts), whole)


def check_unit(kernels):
    assert multiplies_right(kernels)
    results = checked_products(kernels)
    if kernels.arithmetic.bfloat16:
        check_attention(kernels, window=70)
    for unit in available_units(INTEGER_UNITS)[:1] if kernels.arithmetic.integer else []:
        expected = checked_products(native(unit))
        assert [layout for layout in results if not torch.equal(results[layout], expected[layout])] == []


@pytest.mark.parametrize(("isa", "threads"), list(zip(ISAS, [1, 5], strict=False)))
@pytest.mark.parametrize("unit", UNITS)
def test_a_unit_is_right_and_batch_invariant_and_integers_give_the_same_bits_on_all(unit, isa, threads):
    check_unit(native(unit, isa, threads))


def check_foreign_units(command, units):
    for unit in units:
        kernels = foreign_kernels.ForeignKernels(command, arithmetic_of(unit))
        check_unit(kernels)
        kernels.close()


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64" or "avx2_int8" not in UNITS, reason="needs AVX2")
def test_amx_and_avx_vnni_under_emulation(tmp_path):
    header = Path(foreign_kernels.__file__).with_name("emulated_units.h")
    program = foreign_kernels.build(tmp_path, "avx2", ["gcc", "-O1", "-include", header])
    check_foreign_units([program], ["avx_vnni"] + ["amx_bf16", "amx_int8"] * ("avx512_vnni" in UNITS))


@pytest.mark.slow
@foreign_kernels.needs_arm_tools
def test_arm_units_under_emulation(tmp_path):
    check_foreign_units(foreign_kernels.arm_command(tmp_path), ["neon_dot", "neon_bf16"])


@pytest.fixture(params=UNITS)
def unit_and_layout(request):
    return native(request.param), "bfloat16" if request.param in BFLOAT16_UNITS else "int8"


def test_bias_gating_and_adapters_are_applied_in_fp32(unit_and_layout):
    kernels, layout = unit_and_layout
    lora = LoraStack(noise(2, 8, 1700, dtype=torch.bfloat16, scale=0.02), noise(2, 3200, 8, dtype=torch.bfloat16))
    x, bias, adapters = noise(ROWS, 1700), noise(3200), torch.randint(-1, 2, (ROWS,), dtype=torch.int32)
    matrix, values = packed(kernels, layout, 3200, 1700, bias=bias, gated=True, lora=lora)
    updates = torch.einsum("rk,rik,rni->rn", x.double(), lora.a[adapters].double(), lora.b[adapters].double())
    gate, up = (rounded(x, layout) @ values.T + bias + updates * (adapters >= 0)[:, None]).chunk(2, -1)
    actual = product(kernels, x, matrix, activation="silu", adapters=adapters)
    assert_close(actual, torch.nn.functional.silu(gate) * up, 1e-4)


def test_experts_are_the_products_of_their_own_matrices(unit_and_layout):
    kernels, layout = unit_and_layout
    x, logits, out = noise(150, 136), noise(150, 3), torch.empty(150, 136)
    up, down = noise(3, 48, 136, dtype=torch.bfloat16), noise(3, 136, 24, dtype=torch.bfloat16)

    def pack(values, gated=False):
        return kernels.pack(Weight(values), gated=gated, quantize="int8" if layout == "int8" else None)

    mix(kernels, out, x, logits, pack(up, True), pack(down), top_k=1, normalize=True, activation="silu")
    for expert in range(3):
        rows = logits.argmax(-1) == expert
        inner = product(kernels, x[rows], pack(up[expert], True), activation="silu")
        assert torch.equal(out[rows], product(kernels, inner, pack(down[expert])))


def test_a_row_of_zeros_outliers_or_nan_affects_no_other(unit_and_layout):
    kernels, layout = unit_and_layout
    x, (matrix, values) = noise(20, 200), packed(kernels, layout, 40, 200)
    clean = product(kernels, x, matrix)
    x[0], x[1, 7], x[2, 70], x[3, 199] = 0, 1e30, torch.nan, -torch.inf
    out = product(kernels, x, matrix)
    assert not out[0].any() and not out[2:4].isfinite().any() and torch.equal(out[4:], clean[4:])
    assert_close(out[1] / 1e30, values[:, 7], 1e-2)


@pytest.mark.parametrize("unit", available_units(INTEGER_UNITS))
@pytest.mark.parametrize("code", [-128, 127])
def test_the_largest_products_do_not_saturate(unit, code):
    weight = Weight(torch.full((1, 640), code, dtype=torch.int8), "int8", torch.ones(1, 1))
    x = torch.tensor([127.0, -127.0]).repeat(7)[:, None].repeat(1, 640)
    assert torch.equal(product(native(unit), x, native(unit).pack(weight)), x[:, :1] * 640 * code)


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("layout", ["float", *sorted(LAYOUTS.keys() - INPUT_GROUPS.keys() - {"gptq-act-order"})])
def test_other_weights_keep_their_fp32_bits(unit, layout):
    x, weight = noise(5, 300), random_weight(layout, 40, 300)
    for each in [weight, replace(weight, codes=weight.codes.half())] if layout == "float" else [weight]:
        fast, exact = (product(kernels, x, kernels.pack(each)) for kernels in (native(unit), CpuKernels(1)))
        assert torch.equal(fast, exact)


@pytest.mark.parametrize("unit", available_units(BFLOAT16_UNITS))
@pytest.mark.parametrize(
    "settings",
    [{}, {"block_size": 4}, {"window": 1 + 256}, {"window": 32, "chunked": True}, {"soft_cap": 5.0}],
    ids=str,
)
def test_attention_is_close_to_fp32_and_the_same_in_any_chunks(unit, settings):
    check_attention(native(unit), **settings)


def test_a_unit_that_the_processor_lacks_is_refused():
    for unit in {*BFLOAT16_UNITS, *INTEGER_UNITS} - {*UNITS}:
        with pytest.raises(ValueError, match=f"cannot multiply with '{unit}'"):
            CpuKernels(1, arithmetic=arithmetic_of(unit))
