"""x @ weight.T for what cuBLAS can't do: int8 weights, experts, adapters and a fixed order of summation.

The tile varies with the number of rows, but an output's sum does not. It is one accumulator, fed
64 inputs at a time from first to last, and never split between programs. The product is computed
transposed, with weights on the left, so that even one row uses the same tensor-core instruction as
a full tile does (Hopper's needs 64 rows on the left), and so that int8 is widened in registers.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from tokenwire_kernels import quantize
from tokenwire_kernels.ops import PackedWeight
from tokenwire_kernels.triton.language import Pointer, Value, cdiv, dot, inline, kernel, power_of_two

STEP = tl.constexpr(quantize.GROUP)  # so a step of int8 weights has one scale a row
_BAND = tl.constexpr(8)


class Tile(NamedTuple):
    rows: int
    columns: int
    steps: int  # in each turn of the loop
    stages: int
    warps: int


def choose_tile(rows: int, columns: int, x: Tensor, int8: bool, processors: int) -> Tile:
    """Few rows are bound by memory, and want many programs with many bytes in flight. Many rows want large tiles."""
    if x.element_size() == 4:
        return Tile(16 if rows <= 16 else 64, 64, 1, 2, 4)
    if rows > 64 and 4 * cdiv(rows, 128) * cdiv(columns, 128) >= 3 * processors:
        return Tile(128, 128, 1, 4, 8) if int8 else Tile(128, 128, 1, 3, 4)
    if rows > 32:
        return Tile(64, 64, 1, 5, 4)
    return Tile(max(16, power_of_two(rows)), 64, 4 if int8 and rows <= 16 else 2, 4, 4)


def matmul(out: Tensor, x: Tensor, matrix: PackedWeight, processors: int) -> None:
    rows, columns = out.shape
    tile = choose_tile(rows, columns, x, matrix.scale is not None, processors)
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
    row_tile, column_tile = place((rows + ROWS - 1) // ROWS, (columns + COLUMNS - 1) // COLUMNS)
    row = row_tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = column_tile.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    live, real = row < rows, column < columns
    total = product(x, row, live, weight, scales, column, real, depth, 0, depth, STEPS, STAGES)
    tl.store(out + row[None, :] * columns + column[:, None], total, real[:, None] & live[None, :])


@inline
def place(row_tiles: Value, column_tiles: Value) -> tuple[Value, Value]:
    """This program's tile. Neighbours work down a band of rows, so that they share both inputs in L2."""
    band, within = tl.program_id(0) // (_BAND * column_tiles), tl.program_id(0) % (_BAND * column_tiles)
    height = tl.minimum(row_tiles - band * _BAND, _BAND)
    return band * _BAND + within % height, within // height


@inline
def product(
    x: Pointer,
    row: Value,
    live: Value,
    weight: Pointer,
    scales: Pointer,
    column: Value,
    real: Value,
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
            w = tl.load(weights + k[None, :], real[:, None] & (k < stop)[None, :], 0)
            v = tl.load(inputs + k[:, None], live[None, :] & (k < stop)[:, None], 0.0)
            if scales is None:
                total = dot(w, v, total)
            else:
                # A step past the end adds zeros, whatever its scale.
                group = tl.minimum(base, stop - 1) // STEP
                scale = tl.load(scales + column * ((depth + STEP - 1) // STEP) + group, real, 0.0)
                total = tl.fma(dot(_widen(w, v.dtype), v, zeros), scale[:, None], total)
    return total


@inline
def _widen(w: Value, dtype: tl.constexpr) -> Value:
    """int8 as floats, exactly. A conversion instruction would take longer than the tensor cores do.

    Adding w to the bits of a float whose last place is 1 adds w to its value.
    """
    if dtype == tl.float16:
        wide = (w.to(tl.int16) + 0x6600).to(tl.float16, bitcast=True) - 1536.0
    else:
        wide = (w.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
        if dtype == tl.bfloat16:  # the low half is all zeros
            wide = (wide.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return wide
