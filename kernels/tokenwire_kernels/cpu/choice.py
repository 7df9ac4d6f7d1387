"""Picks the fastest instruction set and dot units that give right answers on this machine."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy
import torch

from tokenwire_kernels.codes import CODE_TYPES, Format
from tokenwire_kernels.cpu.arithmetic import BFLOAT16_UNITS, FLOAT32, INTEGER_UNITS, Arithmetic, available_units
from tokenwire_kernels.cpu.kernels import CpuKernels
from tokenwire_kernels.weight import Weight

_OUTPUTS, _INPUTS, _GROUPS = 40, 144, 5
_INTEGER_FORMATS: tuple[Format, ...] = ("int8", "fp4", "uint4", "uint5", "uint6")


def choose_kernels(threads: int, float32: bool, report: Callable[[str], None]) -> CpuKernels | None:
    """Calls `report` with each instruction set or unit that fails its check. None if every instruction set does."""

    def first_right(names: list[str], build: Callable[[str], CpuKernels]) -> str | None:
        for name in names:
            if multiplies_right(build(name)):
                return name
            report(name)
        return None

    isa, arithmetic = first_right(list(CpuKernels.available_isas()), partial(CpuKernels, 1)), FLOAT32
    if isa is None:
        return None
    if not float32:
        probe = partial(CpuKernels, 1, isa)
        arithmetic = Arithmetic(
            first_right(available_units(BFLOAT16_UNITS), lambda unit: probe(Arithmetic(bfloat16=unit))),
            first_right(available_units(INTEGER_UNITS), lambda unit: probe(Arithmetic(integer=unit))),
        )
    return CpuKernels(threads, isa, arithmetic)


def multiplies_right(kernels: CpuKernels) -> bool:
    """Whether products match `Weight.dequantize`, and a row alone gets the bits that it gets among others.

    The inputs are small integers, with 127 in every group, so no arithmetic has to round them.
    """
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(-127, 128, (29, _INPUTS), generator=generator).float()
    x[:, ::16] = 127
    for weight in _sample_weights(generator):
        matrix, together, alone = kernels.pack(weight), torch.empty(len(x), _OUTPUTS), torch.empty(1, _OUTPUTS)
        kernels.linear(together, x, matrix)
        kernels.linear(alone, x[-1:], matrix)
        # numpy's einsum starts no threads, as a matrix product would.
        expected = numpy.einsum("rk,nk->rn", x.numpy(), weight.dequantize().numpy())
        error = numpy.abs(together.numpy() - expected).max() / numpy.abs(expected).max()
        if not (error < 1e-5 and torch.equal(alone, together[-1:])):
            return False
    return True


def _sample_weights(generator: torch.Generator) -> Iterator[Weight]:
    yield Weight(torch.randn(_OUTPUTS, _INPUTS, generator=generator).bfloat16())
    scales, minimums = torch.rand(2, _OUTPUTS, _GROUPS, generator=generator)
    for format in _INTEGER_FORMATS:
        bits, dtype = CODE_TYPES[format]
        codes = torch.randint(2**bits, (_OUTPUTS, _INPUTS), generator=generator, dtype=torch.uint8).view(dtype)
        weight = Weight(codes, format, scales, zero_points=3, group_size=32)
        yield replace(weight, minimums=minimums) if format == "uint5" else weight
