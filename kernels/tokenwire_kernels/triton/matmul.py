"""x @ weight.T for what cuBLAS can't do: quantized weights, experts, adapters and a fixed order of summation.

The tile's shape varies with the number of rows, but the order of summation does not: each output has one
accumulator, which takes 64 inputs at a time (128 in FP8), and there is no split-K. The product is computed transposed,
with the weights as the left operand. One row then uses the same tensor-core instruction as a full tile
(Hopper's needs 64 rows on the left), and codes are converted in registers.
"""

from collections.abc import Iterable
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from tokenwire_kernels import quantize
from tokenwire_kernels.ops import PackedWeight
from tokenwire_kernels.triton.fp8 import accumulate_fp8, as_operand, quantize_rows
from tokenwire_kernels.triton.language import Pointer, Value, cdiv, dot, inline, kernel, next_power_of_2
from tokenwire_kernels.triton.quantized import ScalingArgument, as_bytes, dequantize_tile, run_length, scaling_of

STEP = tl.constexpr(quantize.GROUP)  # so a step of int8 weights has one scale a row; codes.BLOCK too
_GROUP_ROWS = tl.constexpr(8)


class MatmulTile(NamedTuple):
    rows: int
    columns: int
    steps: int  # unrolled in each iteration
    stages: int
    warps: int


def choose_tile(rows: int, columns: int, x: Tensor, matrix: PackedWeight, num_sms: int) -> MatmulTile:
    """Few rows are bound by memory, and want many programs with many bytes in flight. Many rows want large tiles."""
    int8, quantized = matrix.scale is not None, matrix.quantized is not None
    if x.element_size() == 4:
        return MatmulTile(16 if rows <= 16 else 64, 64, 1, 2, 4)
    if matrix.quantized is not None and run_length(matrix.quantized) < 16:  # their scales fill the registers
        return MatmulTile(min(64, max(16, next_power_of_2(rows))), 64, 1, 3, 4)
    if rows > 64 and 4 * cdiv(rows, 128) * cdiv(columns, 128) >= 3 * num_sms:
        return MatmulTile(128, 128, 1, 4, 8) if int8 or quantized else MatmulTile(128, 128, 1, 3, 4)
    if rows > 32:
        return MatmulTile(64, 64, 1, 5, 4)
    return MatmulTile(max(16, next_power_of_2(rows)), 64, 4 if int8 and rows <= 16 else 2, 4, 4)


def by_part(out: Tensor, matrix: PackedWeight) -> Iterable[tuple[Tensor, PackedWeight]]:
    """Each part of a fused matrix, or the matrix itself, with its columns of `out`."""
    if not matrix.parts:
        return [(out, matrix)]
    return zip(out.split_with_sizes([part.out_features for part in matrix.parts], 1), matrix.parts, strict=True)


def operands(x: Tensor, matrix: PackedWeight, fp8: bool) -> tuple[Tensor, Tensor | None, Tensor]:
    """A kernel's inputs, their scales if they were rounded to FP8, and its weights."""
    if fp8 and (span := quantize.fp8_span(matrix.quantized)):
        rounded, scales = quantize_rows(x, span)
        return as_operand(rounded), scales, as_operand(matrix.weight)
    return x, None, as_bytes(matrix.weight)


def matmul(out: Tensor, x: Tensor, matrix: PackedWeight, num_sms: int, fp8: bool) -> None:
    for y, part in by_part(out, matrix):
        rows, columns = y.shape
        tile = choose_tile(rows, columns, x, part, num_sms)
        _matmul[(cdiv(rows, tile.rows) * cdiv(columns, tile.columns),)](
            y, *operands(x, part, fp8), part.scale, scaling_of(part), rows, matrix.out_features, columns,
            part.in_features, tile.rows, tile.columns, tile.steps, tile.stages, num_warps=tile.warps,
        )  # fmt: skip


@kernel("rows")
def _matmul(
    out: Pointer,
    x: Pointer,
    x_scales: Pointer,
    weight: Pointer,
    scales: Pointer,
    scaling: ScalingArgument,
    rows: Value,
    out_stride: Value,
    columns: Value,
    depth: Value,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    row_tile, column_tile = tile_position((rows + ROWS - 1) // ROWS, (columns + COLUMNS - 1) // COLUMNS)
    row = row_tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = column_tile.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    row_mask, column_mask = row < rows, column < columns
    if x_scales is None:
        total = accumulate(
            x, row, row_mask, weight, scales, scaling, 0, column, column_mask, depth, 0, depth, STEPS, STAGES
        )
    else:
        total = accumulate_fp8(x, x_scales, row, row_mask, weight, scaling, column, column_mask, STEPS, STAGES)
    tl.store(out + row[None, :] * out_stride + column[:, None], total, column_mask[:, None] & row_mask[None, :])


@inline
def tile_position(row_tiles: Value, column_tiles: Value) -> tuple[Value, Value]:
    """This program's tile, in grouped order: neighbouring programs share both operands in L2."""
    band, within = tl.program_id(0) // (_GROUP_ROWS * column_tiles), tl.program_id(0) % (_GROUP_ROWS * column_tiles)
    height = tl.minimum(row_tiles - band * _GROUP_ROWS, _GROUP_ROWS)
    return band * _GROUP_ROWS + within % height, within // height


@inline
def accumulate(
    x: Pointer,
    row: Value,
    row_mask: Value,
    weight: Pointer,
    scales: Pointer,  # of int8 that `pack` made from floats, or None
    scaling: ScalingArgument,  # of any other quantized weight, or None
    expert: Value,
    column: Value,
    column_mask: Value,
    depth: Value,
    first: Value,
    stop: Value,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> Value:
    """[columns, rows] fp32: weight[column, first:stop] @ x[row, first:stop].T, for int64 indices and their masks."""
    inputs = x + row[None, :] * depth
    weights = weight + column[:, None] * depth
    zeros = tl.full((column.shape[0], row.shape[0]), 0.0, tl.float32)
    total = zeros
    for start in tl.range(first, stop, STEP * STEPS, num_stages=STAGES):
        for step in tl.static_range(STEPS):
            base = start + step * STEP
            k = base + tl.arange(0, STEP)
            if scaling is None:
                w = tl.load(weights + k[None, :], column_mask[:, None] & (k < stop)[None, :], 0)
            else:
                w = dequantize_tile(weight, scaling, expert, column, column_mask, base).to(x.dtype.element_ty)
            v = tl.load(inputs + k[:, None], row_mask[None, :] & (k < stop)[:, None], 0.0)
            if scales is None:
                total = dot(w, v, total)
            else:
                # A step past the end adds zeros, whatever its scale.
                group = tl.minimum(base, stop - 1) // STEP
                scale = tl.load(scales + column * ((depth + STEP - 1) // STEP) + group, column_mask, 0.0)
                total = tl.fma(dot(_widen(w, v.dtype), v, zeros), scale[:, None], total)
    return total


@inline
def _widen(w: Value, dtype: tl.constexpr) -> Value:
    """int8 as floats, exactly. A conversion instruction would take longer than the tensor cores do.

    Take a float whose unit in the last place is 1: adding w to its bits adds w to its value.
    """
    if dtype == tl.float16:
        wide = (w.to(tl.int16) + 0x6600).to(tl.float16, bitcast=True) - 1536.0
    else:
        wide = (w.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
        if dtype == tl.bfloat16:  # the low half is all zeros
            wide = (wide.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return wide
