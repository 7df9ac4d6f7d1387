"""The ops on views of [T, G, D]. A tile's rows are (token, group) pairs, and its shape depends on D alone."""

import triton.language as tl
from torch import Tensor

from tokenwire_kernels.ops import Activation, as_groups
from tokenwire_kernels.triton.epilogue import activate
from tokenwire_kernels.triton.language import Pointer, Value, cdiv, flat_tile, inline, kernel, next_power_of_2
from tokenwire_kernels.triton.rope import apply_rope


def _group_strides(view: Tensor | None) -> tuple[Tensor | None, int, int]:
    if view is None:
        return None, 0, 0
    groups = as_groups(view)
    return groups, groups.stride(0), groups.stride(1)


def norm_groups(out: Tensor, x: Tensor, weight: Tensor | None, eps: float) -> None:
    tokens, groups, size = out.shape
    lanes = next_power_of_2(size)
    rows = max(1, 1024 // lanes)
    weight_stride = weight.stride(0) if weight is not None and weight.ndim == 2 else 0
    _norm_groups[(cdiv(tokens * groups, rows),)](
        *_group_strides(out), *_group_strides(x), weight, weight_stride, tokens, float(eps), groups, size, rows, lanes,
        num_warps=min(16, max(4, lanes // 512)),
    )  # fmt: skip


def multiply_add(
    out: Tensor, x: Tensor, gate: Tensor | None, activation: Activation | None, addend: Tensor | None
) -> None:
    tokens, groups, size = as_groups(out).shape
    gate = None if gate is None else gate.expand(out.shape)
    rows, columns = flat_tile(size)
    _multiply_add[cdiv(tokens * groups, rows), cdiv(size, columns)](
        *_group_strides(out), *_group_strides(x), *_group_strides(gate), *_group_strides(addend), tokens,
        0 if gate is None else gate.stride(-1), activation, groups, size, rows, columns,
    )  # fmt: skip


def rotate(x: Tensor, rope: Tensor, positions: Tensor, interleaved: bool) -> None:
    (tokens, groups, _), lanes = x.shape, next_power_of_2(rope.shape[1])
    rows = max(1, 1024 // lanes)
    _rotate[(cdiv(tokens * groups, rows),)](
        *_group_strides(x), rope, positions, tokens, groups, rope.shape[1] // 2, interleaved, rows, lanes
    )


@inline
def _tile_rows(GROUPS: tl.constexpr, ROWS: tl.constexpr) -> tuple[Value, Value]:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row // GROUPS, row % GROUPS


@kernel("tokens")
def _norm_groups(
    out: Pointer,
    out_row: Value,
    out_group: Value,
    source: Pointer,
    source_row: Value,
    source_group: Value,
    weight: Pointer,
    weight_group: Value,
    tokens: Value,
    eps: Value,
    GROUPS: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    token, group = _tile_rows(GROUPS, ROWS)
    d = tl.arange(0, LANES)[None, :]
    mask = (token < tokens) & (d < D)
    x = tl.load(source + token * source_row + group * source_group + d, mask, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + eps)
    if weight is not None:
        x *= tl.load(weight + group * weight_group + d, mask)
    tl.store(out + token * out_row + group * out_group + d, x, mask)


@kernel("tokens")
def _multiply_add(
    out: Pointer,
    out_row: Value,
    out_group: Value,
    source: Pointer,
    source_row: Value,
    source_group: Value,
    gate: Pointer,
    gate_row: Value,
    gate_group: Value,
    addend: Pointer,
    addend_row: Value,
    addend_group: Value,
    tokens: Value,
    GATE_STEP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GROUPS: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, group = _tile_rows(GROUPS, ROWS)
    d = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (token < tokens) & (d < D)
    x = tl.load(source + token * source_row + group * source_group + d, mask).to(tl.float32)
    if gate is not None:
        factor = tl.load(gate + token * gate_row + group * gate_group + d * GATE_STEP, mask)
        x *= activate(factor.to(tl.float32), ACTIVATION)
    if addend is not None:
        x += tl.load(addend + token * addend_row + group * addend_group + d, mask).to(tl.float32)
    tl.store(out + token * out_row + group * out_group + d, x, mask)


@kernel("positions", "tokens")
def _rotate(
    x: Pointer,
    x_row: Value,
    x_group: Value,
    rope: Pointer,
    positions: Pointer,
    tokens: Value,
    GROUPS: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    token, group = _tile_rows(GROUPS, ROWS)
    d = tl.arange(0, LANES)[None, :]
    source = x + token * x_row + group * x_group
    rotated = apply_rope(
        source, positions + token, token < tokens, d, rope, None, None, 0, False, 2 * HALF, HALF, INTERLEAVED
    )
    tl.debug_barrier()  # another thread may not yet have read the value that this one overwrites
    tl.store(source + d, rotated, (token < tokens) & (d < 2 * HALF))
