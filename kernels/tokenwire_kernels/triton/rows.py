"""Copies, sums and norms of whole rows. A tile's shape, and so the order of its sums, depends on the width alone."""

import triton.language as tl
from torch import Tensor

from tokenwire_kernels import quantize
from tokenwire_kernels.ops import NormParams
from tokenwire_kernels.triton.language import Pointer, Value, cdiv, flat_tile, kernel, next_power_of_2

_GROUP = tl.constexpr(quantize.GROUP)


def gather_rows(out: Tensor, table: Tensor, ids: Tensor, scales: Tensor | None = None, factor: float = 1.0) -> None:
    """out[r] = table[ids[r]] * factor, with `scales` if the table is int8."""
    count, width = out.shape
    rows, columns = flat_tile(width)
    _gather_rows[cdiv(count, rows), cdiv(width, columns)](
        out, table, scales, ids, count, float(factor), width, rows, columns
    )


@kernel("ids", "count")
def _gather_rows(
    out: Pointer,
    table: Pointer,
    scales: Pointer,
    ids: Pointer,
    count: Value,
    factor: Value,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < count) & (column < WIDTH)
    source = tl.load(ids + row, row < count, 0).to(tl.int64)
    x = tl.load(table + source * WIDTH + column, mask).to(tl.float32)
    if scales is not None:
        x *= tl.load(scales + source * ((WIDTH + _GROUP - 1) // _GROUP) + column // _GROUP, mask)
    tl.store(out + row * WIDTH + column, x * factor, mask)


def sum_in_order(out: Tensor, terms: Tensor) -> None:
    count, width = out.shape
    rows, columns = flat_tile(width)
    _sum_in_order[cdiv(count, rows), cdiv(width, columns)](out, terms, count, len(terms), width, rows, columns)


@kernel("count")
def _sum_in_order(
    out: Pointer,
    terms: Pointer,
    count: Value,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < count) & (column < WIDTH)
    total = tl.load(terms + row * WIDTH + column, mask)
    for index in tl.static_range(1, TERMS):
        term = tl.load(terms + (index * count + row) * WIDTH + column, mask)
        total = (total.to(tl.float32) + term.to(tl.float32)).to(term.dtype)
    tl.store(out + row * WIDTH + column, total, mask)


def normalize(out: Tensor, x: Tensor, norm: NormParams, residual: Tensor | None) -> None:
    count, width = x.shape
    columns = next_power_of_2(width)
    rows = max(1, 1024 // columns)
    _normalize[(cdiv(count, rows),)](
        out, x, residual, norm.weight, norm.bias, count, float(norm.eps), norm.center, width, rows, columns,
        num_warps=min(16, max(4, columns // 512)),
    )  # fmt: skip


@kernel("count")
def _normalize(
    out: Pointer,
    source: Pointer,
    residual: Pointer,
    weight: Pointer,
    bias: Pointer,
    count: Value,
    eps: Value,
    CENTER: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    mask = (row < count) & (column < WIDTH)
    at = row * WIDTH + column
    # Loaded first, so that its latency hides behind the sums.
    gamma = tl.load(weight + column, column < WIDTH)
    x = tl.load(source + at, mask, 0.0).to(tl.float32)
    if residual is not None:
        total = (x + tl.load(residual + at, mask, 0.0).to(tl.float32)).to(residual.dtype.element_ty)
        tl.store(residual + at, total, mask)
        x = total.to(tl.float32)
    if CENTER:
        x = tl.where(mask, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    x = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps) * gamma
    if bias is not None:
        x += tl.load(bias + column, column < WIDTH)
    tl.store(out + at, x, mask)
