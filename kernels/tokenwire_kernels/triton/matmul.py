"""x @ weight.T for what cuBLAS can't do: int8 weights, experts, adapters and a fixed order of summation.

The tile's shape varies with the number of rows, but the order of summation does not: each output has one
accumulator, which takes 64 inputs at a time, and there is no split-K. The product is computed transposed,
with the weights as the left operand. One row then uses the same tensor-core instruction as a full tile
(Hopper's needs 64 rows on the left), and int8 is converted in registers.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from tokenwire_kernels import quantize
from tokenwire_kernels.ops import PackedWeight
from tokenwire_kernels.triton.language import Pointer, Value, cdiv, dot, inline, kernel, next_power_of_2

STEP = tl.constexpr(quantize.GROUP)  # so a step of int8 weights has one scale a row
_GROUP_ROWS = tl.constexpr(8)


class MatmulTile(NamedTuple):
    rows: int
    columns: int
    steps: int  # unrolled in each iteration
    stages: int
    warps: int


def choose_tile(rows: int, columns: int, x: Tensor, int8: bool, num_sms: int) -> MatmulTile:
    """Few rows are bound by memory, and want many programs with many bytes in flight. Many rows want large tiles."""
    if x.element_size() == 4:
        return MatmulTile(16 if rows <= 16 else 64, 64, 1, 2, 4)
    if rows > 64 and 4 * cdiv(rows, 128) * cdiv(columns, 128) >= 3 * num_sms:
        return MatmulTile(128, 128, 1, 4, 8) if int8 else MatmulTile(128, 128, 1, 3, 4)
    if rows > 32:
        return MatmulTile(64, 64, 1, 5, 4)
    return MatmulTile(max(16, next_power_of_2(rows)), 64, 4 if int8 and rows <= 16 else 2, 4, 4)


def matmul(out: Tensor, x: Tensor, matrix: PackedWeight, num_sms: int) -> None:
    rows, columns = out.shape
    tile = choose_tile(rows, columns, x, matrix.scale is not None, num_sms)
    _matmul[(cdiv(rows, tile.rows) * cdiv(columns, tile.columns),)](
        out, x, matrix.weight, matrix.scale, rows, columns, matrix.in_features,
        tile.rows, tile.columns, tile.steps, tile.stages, num_warps=tile.warps,
    )  # fmt: skip


@kernel("rows")
def _matmul(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    scales: Pointer,
    rows: Value,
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
    total = accumulate(x, row, row_mask, weight, scales, column, column_mask, depth, 0, depth, STEPS, STAGES)
    tl.store(out + row[None, :] * columns + column[:, None], total, column_mask[:, None] & row_mask[None, :])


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
    scales: Pointer,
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
            w = tl.load(weights + k[None, :], column_mask[:, None] & (k < stop)[None, :], 0)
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
