"""A weight on the host, in the format that its checkpoint stores it in. Readers make one; `Kernels.pack` takes it."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tokenwire_kernels.quantize import GROUP

Quantization = Literal["int8"]


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix [out, in], or a stack of experts [experts, out, in]. `Weight(tensor)` is a plain float weight."""

    codes: Tensor
    format: Literal["float"] = "float"
    scales: Tensor | None = None
    zero_points: Tensor | None = None
    group_size: int = 0

    def __post_init__(self) -> None:
        if self.format != "float" or self.scales is not None or self.zero_points is not None or self.group_size:
            raise ValueError("a weight must have the format 'float', which has no scales, zero points or groups")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    def dequantize(self) -> Tensor:
        """The values in fp32."""
        return self.codes.float()


def packed_bytes(shape: tuple[int, ...], dtype: torch.dtype, quantize: Quantization | None = None) -> int:
    """The size of a float weight after `Kernels.pack(weight, quantize=quantize)`."""
    columns = shape[-1]
    row = columns + 4 * -(-columns // GROUP) if quantize == "int8" else columns * dtype.itemsize
    return math.prod(shape[:-1]) * row
