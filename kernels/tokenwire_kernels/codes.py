"""The number formats of a quantized weight's codes, and the way that the reference and Triton pack them into bytes."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Format = Literal["float", "int8", "fp8", "fp4", "uint4", "uint5", "uint6"]


class CodeType(NamedTuple):
    bits: int
    dtype: torch.dtype  # in a `Weight`, which has one element for each code


CODE_TYPES: dict[Format, CodeType] = {
    "int8": CodeType(8, torch.int8),
    "fp8": CodeType(8, torch.float8_e4m3fn),
    "fp4": CodeType(4, torch.uint8),  # E2M1: the sign is bit 3
    "uint4": CodeType(4, torch.uint8),
    "uint5": CodeType(5, torch.uint8),
    "uint6": CodeType(6, torch.uint8),
}
FP8_MAX = 448.0
BLOCK = 64  # a row of packed codes is padded to a multiple of this many

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def decode(codes: Tensor, format: Format) -> Tensor:
    """The number that each code stands for, in fp32."""
    if format != "fp4":
        return codes.float()
    magnitudes = torch.tensor(_FP4_MAGNITUDES, device=codes.device)
    return torch.cat([magnitudes, -magnitudes])[codes.int()]


def check_codes(codes: Tensor, format: Format) -> None:
    """Refuses codes that the kernels would read as some other number."""
    if format == "float" or codes.is_meta:
        return
    if format == "fp8" and (codes.view(torch.uint8) & 0x7F).amax() == 0x7F:
        raise ValueError("the fp8 codes contain NaN")
    bits = CODE_TYPES[format].bits
    if bits < 8 and (largest := int(codes.amax())) >= 2**bits:
        raise ValueError(f"the code {largest} does not fit in {format}")


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """[..., in] codes of 4 to 6 bits to bytes. A row holds every code's low four bits, then their other bits."""
    codes = functional.pad(codes, (0, -codes.shape[-1] % BLOCK))
    low = _pack_fields(codes & 15, 4)
    return low if bits == 4 else torch.cat([low, _pack_fields(codes >> 4, bits - 4)], -1)


def unpack_bits(packed: Tensor, bits: int, size: int) -> Tensor:
    """The inverse of `pack_bits`, for rows of `size` codes."""
    low_bytes = packed.shape[-1] * 4 // bits
    codes = _unpack_fields(packed[..., :low_bytes], 4)
    if bits > 4:
        codes |= _unpack_fields(packed[..., low_bytes:], bits - 4) << 4
    return codes[..., :size]


def _pack_fields(fields: Tensor, width: int) -> Tensor:
    """A byte holds neighbouring fields, the first in its lowest bits."""
    first, *others = torch.unflatten(fields, -1, (-1, 8 // width)).unbind(-1)
    packed = first.clone(memory_format=torch.contiguous_format)
    for index, field in enumerate(others, 1):
        packed |= field << index * width
    return packed


def _unpack_fields(packed: Tensor, width: int) -> Tensor:
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=packed.device)
    return ((packed[..., None] >> shifts) & ((1 << width) - 1)).flatten(-2)
