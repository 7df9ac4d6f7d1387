"""The dot units of csrc/dot.h: instructions that multiply bf16 numbers or bytes, and which weights go to them."""

from dataclasses import dataclass

from torch import Tensor

from tokenwire_kernels.cpu._native import PANEL, has_unit

# Of each kind, the faster come first.
BFLOAT16_UNITS = ("amx_bf16", "avx512_bf16", "neon_bf16")
INTEGER_UNITS = ("amx_int8", "avx512_vnni", "avx_vnni", "avx2_int8", "neon_dot")
UNIT_NUMBERS = {name: number for number, name in enumerate([None, *BFLOAT16_UNITS, *INTEGER_UNITS])}


@dataclass(frozen=True)
class Arithmetic:
    """The unit for each kind of weight. With none, that kind is multiplied in fp32."""

    bfloat16: str | None = None  # for bf16 weights and caches
    integer: str | None = None  # for codes other than FP8's

    @property
    def units(self) -> list[str]:
        return [unit for unit in (self.bfloat16, self.integer) if unit]

    @property
    def fingerprint(self) -> list[str]:
        """Each bf16 unit rounds in its own way, but all integer units give the same bits."""
        return [name for name in (self.bfloat16, self.integer and "int8") if name]


FLOAT32 = Arithmetic()


def available_units(kind: tuple[str, ...]) -> list[str]:
    return [unit for unit in kind if has_unit(UNIT_NUMBERS[unit])]


def input_group_size(groups: Tensor) -> int:
    """How many inputs share a scale in integer arithmetic: the most that never span two of the weights' `groups`.

    It is 0 if there is no such size, and then the matrix is multiplied in fp32.
    """
    if groups.ndim > 1:
        return 0
    starts = groups.diff().nonzero() + 1
    return next((size for size in (4 * PANEL, 2 * PANEL, PANEL) if not (starts % size).any()), 0)
