"""The layouts that several formats share: one code in each byte, or two FP4 codes."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenwire_backend.weights.formats.base import Layout, TensorType
from tokenwire_backend.weights.formats.packing import num_groups, unpack_stream
from tokenwire_kernels.codes import CODE_TYPES, Format
from tokenwire_kernels.weight import Weight

SCALES = (torch.bfloat16, torch.float16, torch.float32)
EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)  # powers of two, which most writers store as plain bytes

PER_TENSOR = (0, 0)
PER_CHANNEL = (1, 0)


@dataclass(frozen=True)
class ByteLayout(Layout):
    """FP8 or int8 codes, with a scale for each block."""

    format: Format
    block: tuple[int, int]  # the outputs and inputs that share a scale; 0 is all
    scale_name: str = "weight_scale"
    scale_dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16, torch.float16, *EXPONENTS)
    symmetric: bool = True

    def tensors(self, height: int, width: int) -> dict[str, TensorType]:
        blocks = (num_groups(height, self.block[0]), num_groups(width, self.block[1]))
        tensors = {
            "weight": TensorType((height, width), (CODE_TYPES[self.format].dtype,)),
            self.scale_name: TensorType(blocks, self.scale_dtypes),
        }
        return tensors if self.symmetric else tensors | {"weight_zero_point": TensorType(blocks, (torch.int8,))}

    def read(self, tensors: Mapping[str, Tensor], width: int, rows: slice) -> Weight:
        height = len(tensors["weight"])
        block_of_row = torch.arange(height)[rows] // (self.block[0] or height)
        scales = tensors[self.scale_name]
        scales = _exponents(scales, block_of_row) if scales.dtype in EXPONENTS else scales[block_of_row]
        zero_points = None if self.symmetric else tensors["weight_zero_point"][block_of_row]
        return Weight(tensors["weight"][rows], self.format, scales, zero_points, self.block[1])


@dataclass(frozen=True)
class Nvfp4Layout(Layout):
    """FP4 codes, with an FP8 scale for each group, and one global scale."""

    codes_name: str
    global_name: str
    global_divides: bool
    group_size: int = 16

    def tensors(self, height: int, width: int) -> dict[str, TensorType]:
        return {
            self.codes_name: TensorType((height, -(-width // 2)), (torch.uint8,)),
            "weight_scale": TensorType((height, num_groups(width, self.group_size)), (torch.float8_e4m3fn, *SCALES)),
            self.global_name: TensorType((1, 1), SCALES[::-1]),
        }

    def read(self, tensors: Mapping[str, Tensor], width: int, rows: slice) -> Weight:
        codes, overall = unpack_stream(tensors[self.codes_name][rows], 4, width), tensors[self.global_name].float()
        overall = (overall.reciprocal() if self.global_divides else overall).expand(len(codes), 1)
        return Weight(codes, "fp4", tensors["weight_scale"][rows], group_size=self.group_size, super_scales=overall)


@dataclass(frozen=True)
class Mxfp4Layout(Layout):
    """FP4 codes, with a power of two for each group of 32."""

    codes_name: str
    scale_name: str = "weight_scale"
    in_blocks: bool = False  # the codes are [out, groups, 16]

    def tensors(self, height: int, width: int) -> dict[str, TensorType]:
        groups = num_groups(width, 32)
        shape = (height, groups, 16) if self.in_blocks else (height, -(-width // 2))
        return {
            self.codes_name: TensorType(shape, (torch.uint8, torch.int8)),
            self.scale_name: TensorType((height, groups), EXPONENTS),
        }

    def read(self, tensors: Mapping[str, Tensor], width: int, rows: slice) -> Weight:
        codes = unpack_stream(tensors[self.codes_name][rows].flatten(1).view(torch.uint8), 4, width)
        return Weight(codes, "fp4", _exponents(tensors[self.scale_name], rows), group_size=32)


def _exponents(scales: Tensor, rows: slice | Tensor) -> Tensor:
    return scales.view(torch.uint8)[rows].view(torch.float8_e8m0fnu)
