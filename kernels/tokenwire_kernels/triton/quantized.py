"""Dequantizes a tile of weights in registers, for any layout of weight.py, and converts to and from fp8.

Cards before sm_89 have no fp8 type, so fp8 tensors are passed as bytes and converted with integer operations.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tokenwire_kernels import codes
from tokenwire_kernels.ops import PackedWeight
from tokenwire_kernels.triton.language import Pointer, Value, cdiv, inline, kernel
from tokenwire_kernels.weight import Weight

_BLOCK = tl.constexpr(codes.BLOCK)
_FP8_MAX = tl.constexpr(codes.FP8_MAX)
_WHOLE_ROW = 1 << 30
_BYTE_FLOATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e8m0fnu: "e8m0"}


class TableArgument(NamedTuple):
    data: Pointer  # [rows, WIDTH], or None
    WIDTH: tl.constexpr
    ENCODING: tl.constexpr  # of floats that are passed as bytes


class ScalingArgument(NamedTuple):
    """A quantized matrix's layout and tables, as one argument of a kernel."""

    scales: TableArgument
    super_scales: TableArgument
    minimums: TableArgument
    super_minimums: TableArgument
    zero_points: TableArgument
    group_index: Pointer
    FORMAT: tl.constexpr
    BITS: tl.constexpr
    DEPTH: tl.constexpr
    ZERO_POINT: tl.constexpr
    FIRST_INPUT: tl.constexpr
    GROUP_SIZE: tl.constexpr
    GROUPS_PER_SUPER: tl.constexpr
    RUN: tl.constexpr  # see run_length


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype in _BYTE_FLOATS else tensor


def run_length(weight: Weight) -> int:
    """Every aligned run of this many inputs lies in one group, so a tile loads one scale for it."""
    return math.gcd(codes.BLOCK, weight.group_size, weight.first_input) if weight.group_index is None else 1


def scaling_of(matrix: PackedWeight) -> ScalingArgument | None:
    if (weight := matrix.quantized) is None:
        return None

    def table(values: Tensor | int | None) -> TableArgument:
        if not isinstance(values, Tensor):
            return TableArgument(None, tl.constexpr(0), tl.constexpr(""))
        return TableArgument(
            as_bytes(values), *map(tl.constexpr, (values.shape[-1], _BYTE_FLOATS.get(values.dtype, "")))
        )

    size = weight.group_size or _WHOLE_ROW
    constants = (
        weight.format,
        codes.CODE_TYPES[weight.format].bits,
        matrix.in_features,
        weight.zero_points if isinstance(weight.zero_points, int) else 0,
        weight.first_input,
        size,
        weight.super_group_size // size or _WHOLE_ROW,
        run_length(weight),
    )
    return ScalingArgument(
        table(weight.scales),
        table(weight.super_scales),
        table(weight.minimums),
        table(weight.super_minimums),
        table(weight.zero_points),
        weight.group_index,
        *map(tl.constexpr, constants),
    )


def embed(out: Tensor, table: PackedWeight, ids: Tensor, factor: float) -> None:
    grid = cdiv(len(out), 16), cdiv(table.in_features, codes.BLOCK)
    _embed_quantized[grid](out, as_bytes(table.weight), scaling_of(table), ids, len(out), float(factor), 16)


@kernel("ids", "count")
def _embed_quantized(
    out: Pointer,
    table: Pointer,
    scaling: ScalingArgument,
    ids: Pointer,
    count: Value,
    factor: Value,
    ROWS: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * _BLOCK
    x = dequantize_tile(table, scaling, 0, tl.load(ids + row, row < count, 0).to(tl.int64), row < count, first)
    k = first + tl.arange(0, _BLOCK)[None, :]
    tl.store(out + row[:, None] * scaling.DEPTH + k, x * factor, (row < count)[:, None] & (k < scaling.DEPTH))


@inline
def dequantize_tile(weight: Pointer, s: ScalingArgument, expert: Value, row: Value, mask: Value, first: Value) -> Value:
    """[rows, BLOCK] fp32, from input `first` on. In a stack, the int64 `row` counts on through the experts.

    Past the last input, and where `mask` is false, the values are finite but unspecified.
    """
    row, mask = row[:, None], mask[:, None]
    values = _load_codes(weight, s, row, mask, first)
    run_start = tl.minimum(first + tl.arange(0, _BLOCK // s.RUN) * s.RUN, s.DEPTH - 1)[None, :]
    if s.group_index is None:
        group = (s.FIRST_INPUT + run_start) // s.GROUP_SIZE
    else:
        group = tl.load(s.group_index + expert * s.DEPTH + run_start)

    scale = load_table(s.scales, row, mask, group)
    if s.super_scales.data is not None:
        scale *= load_table(s.super_scales, row, mask, group // s.GROUPS_PER_SUPER)
    if s.zero_points.data is not None:
        values -= _spread(load_table(s.zero_points, row, mask, group), s.RUN)
    elif s.ZERO_POINT != 0:
        values -= s.ZERO_POINT
    if s.minimums.data is None:
        values *= _spread(scale, s.RUN)
    else:
        minimum = load_table(s.minimums, row, mask, group)
        if s.super_minimums.data is not None:
            minimum *= load_table(s.super_minimums, row, mask, group // s.GROUPS_PER_SUPER)
        values = tl.fma(values, _spread(scale, s.RUN), _spread(minimum, s.RUN))
    return values


@inline
def _load_codes(weight: Pointer, s: ScalingArgument, row: Value, mask: Value, first: Value) -> Value:
    """The number that each code stands for, in fp32. `codes.pack_bits` describes the bytes."""
    if s.BITS == 8:
        k = first + tl.arange(0, _BLOCK)[None, :]
        bits = tl.load(weight + row * s.DEPTH + k, mask & (k < s.DEPTH), 0)
    else:
        PADDED: tl.constexpr = (s.DEPTH + _BLOCK - 1) // _BLOCK * _BLOCK
        start, mask = weight + row * (PADDED * s.BITS // 8), mask & (first < s.DEPTH)
        bits = _load_fields(start, mask, first, 4)
        if s.BITS > 4:
            bits |= _load_fields(start + PADDED // 2, mask, first, s.BITS - 4) << 4
    if s.FORMAT == "fp8":
        values = from_fp8(bits).to(tl.float32)
    elif s.FORMAT == "fp4":  # as in from_fp8
        half = ((bits & 8).to(tl.uint16) << 12) | ((bits & 7).to(tl.uint16) << 9)
        values = half.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    else:  # as in matmul._widen
        values = (bits.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    return values


@inline
def _load_fields(start: Pointer, mask: Value, first: Value, WIDTH: tl.constexpr) -> Value:
    """[rows, BLOCK] fields of WIDTH bits."""
    BYTES: tl.constexpr = _BLOCK * WIDTH // 8
    packed = tl.load(start + first // _BLOCK * BYTES + tl.arange(0, BYTES)[None, :], mask, 0)
    shifts = (tl.arange(0, 8 // WIDTH) * WIDTH).to(tl.uint8)
    return tl.reshape((packed[:, :, None] >> shifts[None, None, :]) & (2**WIDTH - 1), (packed.shape[0], _BLOCK))


@inline
def load_table(table: TableArgument, row: Value, mask: Value, index: Value) -> Value:
    entries = tl.load(table.data + row * table.WIDTH + index, mask, 0)
    if table.ENCODING == "e4m3":
        entries = from_fp8(entries)
    elif table.ENCODING == "e8m0":
        entries = (entries.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return entries.to(tl.float32)


@inline
def _spread(by_run: Value, RUN: tl.constexpr) -> Value:
    """[rows, runs] to [rows, BLOCK]."""
    rows: tl.constexpr = by_run.shape[0]
    return tl.reshape(tl.broadcast_to(by_run[:, :, None], (rows, _BLOCK // RUN, RUN)), (rows, _BLOCK))


@inline
def from_fp8(bits: Value) -> Value:
    """E4M3 bytes to fp16, exactly; NaN reads as 480. Moved into an fp16's fields, the bits give the value / 256."""
    wide = bits.to(tl.uint16)
    return (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.float16, bitcast=True) * 256.0


@inline
def to_fp8(x: Value) -> Value:
    """fp32 to the nearest E4M3 number's byte, with ties to even. Anything larger, and NaN, becomes the largest."""
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    size = tl.where(tl.abs(x) < _FP8_MAX, tl.abs(x), _FP8_MAX)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # the sum's last place is 2^-9, as is the result's
    bits = size.to(tl.int32, bitcast=True) - ((127 - 7) << 23)
    normal = (bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20
    return (sign | tl.where(size < 0.015625, subnormal, normal)).to(tl.uint8)
