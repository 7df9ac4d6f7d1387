"""Integer arithmetic on weights in activation order: the same as on sorted weights, with the inputs sorted too."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.test_cpu_arithmetic import assert_close, native, product
from tests.support.kernel_cases import ints, noise
from tests.support.weight_cases import random_weight
from tokenwire_kernels.cpu.arithmetic import INTEGER_UNITS, available_units
from tokenwire_kernels.ops import LoraStack

pytestmark = pytest.mark.parametrize("unit", available_units(INTEGER_UNITS))

DEPTH = 587  # more than one block, and no whole number of steps


def in_order(weight):
    inputs = weight.group_index.argsort(stable=True)
    return replace(weight, codes=weight.codes[:, inputs], group_index=None), inputs


def test_a_product_has_the_bits_of_the_sorted_one_in_any_batch(unit):
    kernels, weight, x = native(unit), random_weight("gptq-act-order", 37, DEPTH), noise(110, DEPTH)
    matrix, (plain, inputs) = kernels.pack(weight), in_order(weight)
    expected = product(kernels, x[:, inputs], kernels.pack(plain))
    assert matrix.unit == unit
    for rows in (1, 5, 110):
        assert torch.equal(product(kernels, x[-rows:], matrix), expected[-rows:])
    embedded = torch.empty(2, DEPTH)
    kernels.embed(embedded, matrix, ints(kernels, [36, 3]))
    assert_close(embedded, weight.dequantize()[[36, 3]], 1e-6)


def test_each_matrix_of_a_stack_has_its_own_order(unit):
    kernels, stack, x = native(unit), random_weight("gptq-act-order", 3, 40, DEPTH), noise(9, 3, DEPTH)
    out = torch.empty(9, 3, 40)
    kernels.linear_by_head(out, x, kernels.pack(stack))
    for index in range(3):
        plain, inputs = in_order(stack.expert(index))
        assert torch.equal(out[:, index], product(kernels, x[:, index][:, inputs], kernels.pack(plain)))


def test_an_adapter_reads_the_inputs_in_their_own_order(unit):
    kernels, weight, x = native(unit), random_weight("gptq-act-order", 37, DEPTH), noise(4, DEPTH)
    lora = LoraStack(noise(1, 8, DEPTH, scale=0.05), noise(1, 37, 8))
    matrix = kernels.pack(weight, lora=lora, dtype=torch.float32)
    update = product(kernels, x, matrix, adapters=ints(kernels, [0] * 4)) - product(kernels, x, matrix)
    assert_close(update, x @ lora.a[0].T @ lora.b[0].T, 1e-4)


def test_a_ranks_uneven_groups_are_multiplied_in_fp32(unit):
    kernels, weight, x = native(unit), random_weight("gptq-act-order", 37, 512).columns(slice(256)), noise(4, 256)
    matrix = kernels.pack(weight)
    assert matrix.unit is None
    assert_close(product(kernels, x, matrix), x @ weight.dequantize().T)
