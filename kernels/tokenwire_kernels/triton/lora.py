"""The first half of LoRA: a[adapter] @ x for each row. The epilogue does the second.

Which adapters a step uses is read on the device, so one captured graph serves any mix of them.
The inputs are cut into the same slices whatever the batch, and the slices are added in order.
"""

import torch
import triton.language as tl
from torch import Tensor

from tokenwire_kernels.triton.language import Pointer, Value, cdiv, flat_tile, kernel
from tokenwire_kernels.triton.matmul import accumulate

_SLICE = 512  # a has few rows, so without slices a decode step would use only one SM
_ROWS, _COLUMNS = 32, 64


def shrink(x: Tensor, a: Tensor, adapters: Tensor) -> Tensor:
    """[T, rank]. A row without an adapter is left unwritten."""
    count, (choices, rank, depth) = len(x), a.shape
    slices = cdiv(depth, _SLICE)
    parts = x.new_empty((count, slices, rank), dtype=torch.float32)
    _shrink[cdiv(count, _ROWS) * cdiv(rank, _COLUMNS), slices, choices](
        parts, x, a, adapters, count, depth, rank, _SLICE, _ROWS, _COLUMNS
    )
    shrunk = x.new_empty((count, rank))
    columns = min(flat_tile(rank)[1], 128)
    _add_slices[cdiv(count, 128 // columns), cdiv(rank, columns)](
        shrunk, parts, count, slices, rank, 128 // columns, columns
    )
    return shrunk


@kernel("adapters", "count")
def _shrink(
    parts: Pointer,
    x: Pointer,
    a: Pointer,
    adapters: Pointer,
    count: Value,
    depth: Value,
    RANK: tl.constexpr,
    SLICE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    COLUMN_TILES: tl.constexpr = (RANK + COLUMNS - 1) // COLUMNS
    part, adapter = tl.program_id(1), tl.program_id(2)
    row = (tl.program_id(0) // COLUMN_TILES).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    has_adapter = tl.load(adapters + row, row < count, -1) == adapter
    if tl.max(has_adapter.to(tl.int32), 0) > 0:
        column = tl.program_id(0) % COLUMN_TILES * COLUMNS + tl.arange(0, COLUMNS)
        column_mask = column < RANK
        first = part * SLICE
        stop = tl.minimum(first + SLICE, depth)
        stacked = adapter.to(tl.int64) * RANK + column
        total = accumulate(x, row, has_adapter, a, None, None, 0, stacked, column_mask, depth, first, stop, 1, 3)
        at = (row[None, :] * tl.num_programs(1) + part) * RANK + column[:, None]
        tl.store(parts + at, total, column_mask[:, None] & has_adapter[None, :])


@kernel("count")
def _add_slices(
    shrunk: Pointer,
    parts: Pointer,
    count: Value,
    SLICES: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < count) & (column < RANK)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for part in tl.static_range(SLICES):
        total += tl.load(parts + (row * SLICES + part) * RANK + column, mask)
    tl.store(shrunk + row * RANK + column, total, mask)
