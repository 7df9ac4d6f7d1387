"""Conformance: embed, gather and norm."""

import pytest
import torch
from torch.nn import functional

from tests.support.kernel_cases import DTYPES, assert_near, ints, make_norm, noise, poisoned
from tokenwire_kernels.quantize import dequantize, quantize
from tokenwire_kernels.weight import Weight


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("size", "int8"), [(64, False), (1100, False), (200, True)])
def test_embed(kernels, dtype, size, int8):
    weight, ids = noise(101, size, dtype=dtype), [100, 0, 7, 7, 64, 33]
    out = poisoned(kernels, len(ids) + 1, size, dtype=kernels.activation_dtype(dtype))
    kernels.embed(out[:-1], kernels.pack(Weight(weight), quantize="int8" if int8 else None), ints(kernels, ids), 1.5)
    table = dequantize(*quantize(weight)) if int8 else weight
    assert_near(out[:-1], table[ids].double() * 1.5, out.dtype)
    assert out[-1].isnan().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [[], [8], [3, 0, 3, 8, 1]])
def test_gather(kernels, dtype, rows):
    x = noise(9, 1100, dtype=kernels.activation_dtype(dtype)).to(kernels.device)
    out = poisoned(kernels, len(rows) + 1, 1100, dtype=x.dtype)
    kernels.gather(out[:-1], x, ints(kernels, rows))
    assert torch.equal(out[:-1], x[rows])
    assert out[-1].isnan().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [24, 576, 4100])
@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("add", [False, True])
def test_norm(kernels, dtype, size, center, add):
    dtype = kernels.activation_dtype(dtype)
    x, residual = noise(5, size, dtype=dtype) + 1, noise(5, size, dtype=dtype)
    norm = make_norm(kernels, size, center)
    total = (x.double() + residual.double() * add).to(dtype).double()
    if center:
        expected = functional.layer_norm(total, [size], norm.weight.cpu().double(), norm.bias.cpu().double(), norm.eps)
    else:
        expected = functional.rms_norm(total, [size], norm.weight.cpu().double(), norm.eps)

    out, residual = poisoned(kernels, 6, size, dtype=dtype), residual.to(kernels.device)
    kernels.norm(out[:5], x.to(kernels.device), norm, residual if add else None)
    assert_near(out[:5], expected, dtype)
    assert out[5].isnan().all()
    if add:
        assert_near(residual, total, dtype)


def test_norm_in_place_with_values_whose_squares_overflow_fp16(kernels):
    x = noise(3, 96, dtype=kernels.activation_dtype(torch.float16), scale=5000)
    x[1] = 0
    norm = make_norm(kernels, 96)
    expected = functional.rms_norm(x.double(), [96], norm.weight.cpu().double(), norm.eps)
    x = x.to(kernels.device)
    kernels.norm(x, x, norm)
    assert_near(x, expected, x.dtype)


def test_layer_norm_keeps_its_precision_far_from_zero(kernels):
    x, norm = noise(2, 768) + 300, make_norm(kernels, 768, center=True)
    expected = functional.layer_norm(x.double(), [768], norm.weight.cpu().double(), norm.bias.cpu().double(), norm.eps)
    x = x.to(kernels.device)
    kernels.norm(x, x, norm)
    torch.testing.assert_close(x.cpu().double(), expected, atol=1e-3, rtol=0)


def test_ops_take_no_rows(any_mode):
    x, out = poisoned(any_mode, 0, 32, dtype=torch.float32), poisoned(any_mode, 0, 8, dtype=torch.float32)
    any_mode.norm(x, x, make_norm(any_mode, 32))
    any_mode.linear(out, x, any_mode.pack(Weight(noise(8, 32)), bias=noise(8)))
    assert any_mode.log_softmax(out).shape == (0, 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_sum_in_order_rounds_after_each_term(kernels, dtype):
    terms, out = noise(5, 7, 1100, dtype=dtype), poisoned(kernels, 7, 1100, dtype=dtype)
    kernels.sum_in_order(out, terms.to(kernels.device))
    assert out.cpu().numpy().tobytes() == sum(terms.numpy()).tobytes()
