"""FP8 arithmetic against float64, with activations rounded by a search among all E4M3 numbers."""

import pytest
import torch
from torch.nn import functional

from tests.support.kernel_cases import assert_near, ints, noise, poisoned
from tests.support.weight_cases import random_weight
from tokenwire_kernels.ops import LoraStack
from tokenwire_kernels.reference import ReferenceKernels
from tokenwire_kernels.weight import concat_rows

E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
SPANS = {"fp8-channel": 10**6, "fp8-block": 128}
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("fresh_triton", "fresh_deterministic")]


@pytest.fixture(params=["reference", *SLOW])
def fp8(request):
    if request.param == "reference":
        return ReferenceKernels(torch.device("cpu"), fp8_arithmetic=True)
    if torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no FP8")
    kernels = request.getfixturevalue(request.param)
    kernels.fp8_arithmetic = True
    return kernels


def activations(rows, depth, dtype):
    """Rows and spans of very different sizes. Each scale is a power of two, so float64 meets the same ties."""
    x = noise(rows, depth).clamp(-2.9, 2.9)
    x[:, ::128] = 448 / 128
    return (x * 2.0 ** torch.randint(-3, 1, (rows, depth // 128 + 1)).repeat_interleave(128, 1)[:, :depth]).to(dtype)


def rounded(x, layout):
    if layout not in SPANS:
        return x.double()
    spans = []
    for span in x.double().split(SPANS[layout], -1):
        scale = span.abs().amax(-1, keepdim=True) / 448
        distances = ((span.abs() / scale)[..., None] - E4M3).abs() + torch.arange(
            127
        ).double() % 2 * 1e-12  # ties to even
        spans.append(E4M3[distances.argmin(-1)] * span.sign() * scale)
    return torch.cat(spans, -1)


def linear(kernels, x, matrix, **settings):
    out = poisoned(kernels, len(x), matrix.out_features, dtype=x.dtype)
    kernels.linear(out, x.to(kernels.device), matrix, **settings)
    return out.cpu()


@pytest.mark.parametrize("layout", SPANS)
@pytest.mark.parametrize(("rows", "depth"), [(1, 4400), (19, 330), (70, 100)])
def test_linear_rounds_its_inputs_but_not_those_of_lora(fp8, layout, rows, depth):
    weight, bias, x = random_weight(layout, 50, depth), noise(50), activations(rows, depth, torch.float16)
    lora = LoraStack(noise(1, 5, depth, dtype=x.dtype, scale=depth**-0.5), noise(1, 50, 5, dtype=x.dtype, scale=0.3))
    out = linear(fp8, x, fp8.pack(weight, bias=bias, lora=lora, dtype=x.dtype), adapters=ints(fp8, [0] * rows))
    rest = bias + x.double() @ lora.a[0].double().T @ lora.b[0].double().T
    assert_near(out, rounded(x, layout) @ weight.dequantize().double().T + rest, x.dtype)
    with pytest.raises(AssertionError):
        assert_near(out, x.double() @ weight.dequantize().double().T + rest, x.dtype)


def test_each_part_of_a_matrix_takes_its_own_arithmetic(fp8):
    layouts = ("fp8-block", "q8_0", "fp8-channel")
    parts, x = [random_weight(layout, 16, 256) for layout in layouts], activations(3, 256, torch.float16)
    expected = [rounded(x, layout) @ part.dequantize().double().T for layout, part in zip(layouts, parts, strict=True)]
    assert_near(linear(fp8, x, fp8.pack(concat_rows(parts))), torch.cat(expected, 1), x.dtype)


def test_weights_that_were_cut_inside_a_block_are_multiplied_in_16_bits(fp8):
    weight, x = random_weight("fp8-block", 32, 512).columns(slice(64, 320)), activations(3, 256, torch.float16)
    assert_near(linear(fp8, x, fp8.pack(weight)), x.double() @ weight.dequantize().double().T, x.dtype)


@pytest.mark.parametrize("layout", SPANS)
def test_zeros_stay_zeros_and_nan_stays_in_its_row(fp8, layout):
    x = activations(3, 256, torch.float16)
    x[0], x[1, 200] = 0, torch.nan
    out = linear(fp8, x, fp8.pack(random_weight(layout, 32, 256)))
    assert not out[0].any() and out[1].isnan().all() and out[2].isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "shape", "dtype", "expected"),
    [
        ("fp8-channel", (48, 256), torch.bfloat16, True),
        ("fp8-channel", (50, 256), torch.bfloat16, False),
        ("fp8-channel", (48, 250), torch.bfloat16, False),
        ("fp8-channel", (48, 256), torch.float16, False),
        ("fp8-block", (48, 256), torch.bfloat16, False),
    ],
)
def test_scaled_mm_takes_what_fits_it_but_nothing_deterministic(fp8, monkeypatch, layout, shape, dtype, expected):
    calls, scaled_mm = [], torch._scaled_mm

    def checked(a, b, a_scales, b_scales, **settings):
        """What torch demands on a GPU, and not on a CPU."""
        assert a.is_contiguous() and b.T.is_contiguous() and b.shape[0] % 16 == b.shape[1] % 16 == 0
        assert (a_scales.shape, b_scales.shape) == ((len(a), 1), (1, b.shape[1]))
        assert all(each.is_contiguous() and each.dtype == torch.float32 for each in (a_scales, b_scales))
        calls.append(scaled_mm(a, b, a_scales, b_scales, **settings))

    monkeypatch.setattr(torch, "_scaled_mm", checked)
    weight, x = random_weight(layout, *shape), activations(5, shape[1], dtype)
    weight = type(weight)(weight.codes, "fp8", weight.scales.bfloat16(), group_size=weight.group_size)
    assert_near(linear(fp8, x, fp8.pack(weight)), rounded(x, layout) @ weight.dequantize().double().T, dtype)
    assert bool(calls) == (expected and fp8.name == "triton" and not fp8.batch_invariant)


@pytest.mark.parametrize("layout", SPANS)
def test_experts_round_the_inputs_of_both_matrices(fp8, layout):
    """In fp32, so that the inner activations reach their rounding as the oracle's do."""
    up, down, x = (
        random_weight(layout, 3, 280, 200),
        random_weight(layout, 3, 200, 140),
        activations(5, 200, torch.float32),
    )
    chosen, expected = [[0, 2], [1, 0], [2, 1], [0, 1], [2, 0]], torch.zeros(5, 200, dtype=torch.float64)
    for row, experts in enumerate(chosen):
        for expert in experts:
            gate, value = (up.dequantize()[expert].double() @ rounded(x[row], layout)).chunk(2)
            expected[row] += down.dequantize()[expert].double() @ rounded(functional.silu(gate) * value, layout)
    out, stacks = poisoned(fp8, 5, 200, dtype=x.dtype), (fp8.pack(up, gated=True), fp8.pack(down))
    fp8.experts(out, x.to(fp8.device), ints(fp8, chosen), None, *stacks, activation="silu")
    assert_near(out, expected, torch.float16 if out.is_cuda else x.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("fp8", ["fresh_deterministic"], indirect=True)
@pytest.mark.parametrize("layout", SPANS)
def test_a_rows_bits_do_not_depend_on_the_batch(fp8, layout):
    matrix, x = fp8.pack(random_weight(layout, 160, 400)), activations(70, 400, torch.bfloat16)
    whole = linear(fp8, x, matrix)
    for rows in (slice(5, 6), slice(3, 27), slice(20, 70)):
        assert torch.equal(linear(fp8, x[rows], matrix), whole[rows])
