"""ggml's quantized types. A row is a run of blocks, each with the codes and scales of 32 or 256 weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import gguf
import torch
from torch import Tensor

from tokenwire_backend.weights.formats.base import Layout, TensorType
from tokenwire_kernels.quantize import GROUP, quantize
from tokenwire_kernels.weight import Weight, concat_rows

_CONVERTED_AT_ONCE = 1 << 20  # weights
_IQ4_VALUES = torch.tensor(gguf.quants.IQ4_NL.kvalues, dtype=torch.int8)


@dataclass(frozen=True)
class GgmlLayout(Layout):
    type: str

    def tensors(self, height: int, width: int) -> dict[str, TensorType]:
        size, num_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type]]
        return {"blocks": TensorType((height, width // size, num_bytes), (torch.uint8,))}

    def read(self, tensors: Mapping[str, Tensor], width: int, rows: slice) -> Weight:
        blocks = tensors["blocks"][rows]
        return _READERS[self.type](blocks) if self.type in _READERS else _convert(blocks, self.type, width)

    @property
    def note(self) -> str | None:
        if self.type not in _READERS:
            return f"{self.type} weights are converted to int8 as they load, so they take 8.5 bits each"
        if held := _WIDENED.get(self.type):
            return f"{self.type} weights are converted without loss to {held} bits each as they load"
        return None


def is_readable(type: str) -> bool:
    kind = gguf.GGMLQuantizationType[type]
    try:
        gguf.dequantize(torch.zeros(gguf.GGML_QUANT_SIZES[kind][1], dtype=torch.uint8).numpy(), kind)
    except NotImplementedError:
        return False
    return True


# Each reader takes uint8 [rows, blocks, bytes], and starts by naming a block's fields.


def _q8_0(blocks: Tensor) -> Weight:
    scale, codes = _fields(blocks, 2, 32)
    return Weight(codes.flatten(1).view(torch.int8), "int8", _half(scale), group_size=32)


def _q4_0(blocks: Tensor) -> Weight:
    scale, codes = _fields(blocks, 2, 16)
    return Weight(_unpack(codes, 4, 16), "uint4", _half(scale), 8, 32)


def _q4_1(blocks: Tensor) -> Weight:
    scale, minimum, codes = _fields(blocks, 2, 2, 16)
    return Weight(_unpack(codes, 4, 16), "uint4", _half(scale), group_size=32, minimums=_half(minimum))


def _q5_0(blocks: Tensor) -> Weight:
    scale, high, low = _fields(blocks, 2, 4, 16)
    return Weight(_join(_unpack(low, 4, 16), _unpack(high, 1, 1)), "uint5", _half(scale), 16, 32)


def _q5_1(blocks: Tensor) -> Weight:
    scale, minimum, high, low = _fields(blocks, 2, 2, 4, 16)
    codes = _join(_unpack(low, 4, 16), _unpack(high, 1, 1))
    return Weight(codes, "uint5", _half(scale), group_size=32, minimums=_half(minimum))


def _q2_k(blocks: Tensor) -> Weight:
    tables, codes, super_scale, super_minimum = _fields(blocks, 16, 64, 2, 2)
    scales, minimums = (tables & 15).flatten(1), (tables >> 4).flatten(1)
    return Weight(
        _unpack(codes, 2, 32), "uint4", scales, None, 16, minimums, _half(super_scale), -_half(super_minimum), 256
    )


def _q3_k(blocks: Tensor) -> Weight:
    high, low, scales_low, scales_high, super_scale = _fields(blocks, 32, 64, 8, 4, 2)
    codes = _join(_unpack(low, 2, 32), _unpack(high, 1, 32), low_bits=2)
    scales = _join(_unpack(scales_low, 4, 8), _unpack(scales_high, 2, 4)).view(torch.int8) - 32
    return Weight(codes, "uint4", scales, 4, 16, super_scales=_half(super_scale), super_group_size=256)


def _q4_k(blocks: Tensor) -> Weight:
    super_scale, super_minimum, tables, codes = _fields(blocks, 2, 2, 12, 128)
    scales, minimums = _six_bit_tables(tables)
    return Weight(
        _unpack(codes, 4, 32), "uint4", scales, None, 32, minimums, _half(super_scale), -_half(super_minimum), 256
    )


def _q5_k(blocks: Tensor) -> Weight:
    super_scale, super_minimum, tables, high, low = _fields(blocks, 2, 2, 12, 32, 128)
    codes, (scales, minimums) = _join(_unpack(low, 4, 32), _unpack(high, 1, 32)), _six_bit_tables(tables)
    return Weight(codes, "uint5", scales, None, 32, minimums, _half(super_scale), -_half(super_minimum), 256)


def _q6_k(blocks: Tensor) -> Weight:
    low, high, scales, super_scale = _fields(blocks, 128, 64, 16, 2)
    codes, scales = _join(_unpack(low, 4, 64), _unpack(high, 2, 32)), scales.flatten(1).view(torch.int8)
    return Weight(codes, "uint6", scales, 32, 16, super_scales=_half(super_scale), super_group_size=256)


def _iq4_nl(blocks: Tensor) -> Weight:
    scale, codes = _fields(blocks, 2, 16)
    return Weight(_iq4_values(codes), "int8", _half(scale), group_size=32)


def _iq4_xs(blocks: Tensor) -> Weight:
    super_scale, scales_high, scales_low, codes = _fields(blocks, 2, 2, 4, 128)
    scales = _join(_unpack(scales_low, 4, 1), _unpack(scales_high, 2, 1)).view(torch.int8) - 32
    return Weight(_iq4_values(codes), "int8", scales, None, 32, super_scales=_half(super_scale), super_group_size=256)


def _mxfp4(blocks: Tensor) -> Weight:
    exponent, codes = _fields(blocks, 1, 16)
    return Weight(_unpack(codes, 4, 16), "fp4", exponent.flatten(1).view(torch.float8_e8m0fnu), group_size=32)


_READERS: dict[str, Callable[[Tensor], Weight]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
_WIDENED = {"Q2_K": 5.1, "Q3_K": 4.6, "IQ4_NL": 8.5, "IQ4_XS": 8.3}  # the bits that a weight then takes


def _convert(blocks: Tensor, type: str, width: int) -> Weight:
    """Through the gguf package's floats, a few rows at a time."""
    pieces = []
    for rows in torch.split(blocks.flatten(1), max(1, _CONVERTED_AT_ONCE // width)):
        codes, scales = quantize(torch.from_numpy(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[type])))
        pieces.append(Weight(codes, "int8", scales, group_size=GROUP))
    joined = concat_rows(pieces)
    assert isinstance(joined, Weight)
    return joined


def _fields(blocks: Tensor, *sizes: int) -> tuple[Tensor, ...]:
    return torch.split(blocks, list(sizes), dim=-1)


def _half(field: Tensor) -> Tensor:
    return field.clone(memory_format=torch.contiguous_format).view(torch.float16).flatten(1)


def _unpack(field: Tensor, bits: int, run: int) -> Tensor:
    """To uint8 [rows, values]. A run of bytes holds its first values in the lowest bits, and the next above them."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (torch.unflatten(field, -1, (-1, 1, run)) >> shifts).bitwise_and_((1 << bits) - 1).flatten(1)


def _join(low: Tensor, high: Tensor, low_bits: int = 4) -> Tensor:
    return low.add_(high, alpha=1 << low_bits)


def _six_bit_tables(field: Tensor) -> tuple[Tensor, Tensor]:
    """Eight scales and eight minimums. The last four of each keep their top two bits above the first four."""
    scales, minimums, nibbles = _fields(field, 4, 4, 4)
    scales = torch.cat([scales & 63, (nibbles & 15) | (scales >> 6 << 4)], -1)
    minimums = torch.cat([minimums & 63, (nibbles >> 4) | (minimums >> 6 << 4)], -1)
    return scales.flatten(1), minimums.flatten(1)


def _iq4_values(field: Tensor) -> Tensor:
    return torch.from_numpy(_IQ4_VALUES.numpy()[_unpack(field, 4, 16).numpy()])  # torch would widen the indices
