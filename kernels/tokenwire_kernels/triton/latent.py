"""The latent cache, and attention over it. A tile is some heads of one token, which all read the same rows.

A token's positions are cut into splits by their number alone, and the splits are merged in order, whether one program
or several computed them. So its result is the same in any batch.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from tokenwire_kernels.ops import LatentCache, RecentTokens, TokenBatch
from tokenwire_kernels.triton.attention import add_sink, empty_state, merge_states
from tokenwire_kernels.triton.language import INF, Pointer, Value, cdiv, dot, flat_tile, inline, kernel, next_power_of_2
from tokenwire_kernels.triton.quantized import as_bytes, from_fp8
from tokenwire_kernels.triton.rope import to_cache

_ROWS = 16
_SPLITS, _MIN_SPLIT = tl.constexpr(16), tl.constexpr(128)  # the most splits, and the fewest positions in one
_TAIL = tl.constexpr(4)  # a split's row of scratch ends in its max_score, its exp_sum and padding to 16 bytes

PAGED_ARGUMENTS = ("starts", "lengths", "table_rows", "table", "table_width", "sequences")


def paged_arguments(batch: TokenBatch) -> tuple[Tensor | int, ...]:
    table = batch.block_table
    return batch.query_starts, batch.context_lens, batch.table_rows, table, table.shape[1], len(batch.context_lens)


def cache_latents(x: Tensor, cache: LatentCache, batch: TokenBatch) -> None:
    tokens, width = x.shape
    rows, columns = flat_tile(width)
    _cache_latents[cdiv(tokens, rows), cdiv(width, columns)](
        as_bytes(cache.rows),
        x,
        x.stride(0),
        batch.slots,
        batch.positions,
        tokens,
        1.0,
        cache.rate,
        cache.stride,
        width,
        rows,
        columns,
    )


def latent_attention(
    out: Tensor,
    queries: Tensor,
    rope_queries: Tensor | None,
    cache: LatentCache | None,
    batch: TokenBatch,
    scale: float,
    selected: Tensor | None,
    recent: RecentTokens | None,
    num_sms: int,
) -> None:
    tokens, heads, size = out.shape
    rope_size, *rope_strides = (
        (0, 0, 0) if rope_queries is None else (rope_queries.shape[2], *rope_queries.stride()[:2])
    )
    some_cache, sinks = cache or (recent and recent.cache), recent.sinks if recent else None
    assert some_cache
    tiles, lanes = cdiv(heads, _ROWS), max(16, next_power_of_2(size))
    splits = _SPLITS.value if tokens * tiles < num_sms else 1
    scratch = out.new_empty(tokens * heads * splits * (size + _TAIL.value) if splits > 1 else 1, dtype=torch.float32)
    _attend_latents[tokens, tiles, splits](
        out, scratch, queries, rope_queries, *rope_strides, as_bytes(some_cache.rows), selected,
        recent and as_bytes(recent.cache.rows), recent and recent.table_rows, sinks,
        *paged_arguments(batch), scale * math.log2(math.e), 0 if selected is None else selected.shape[1],
        recent.window if recent else 0, cache.rate if cache else 0, some_cache.stride,
        heads, size, rope_size, some_cache.block_size, _ROWS, 32 if out.element_size() == 2 else 16,
        lanes, max(16, next_power_of_2(rope_size)), num_warps=8, num_stages=2, enable_fp_fusion=False,
    )  # fmt: skip
    if splits > 1:
        _merge_latents[tokens, heads](out, scratch, sinks, heads, size, lanes, enable_fp_fusion=False)


@kernel("slots", "positions", "tokens")
def _cache_latents(
    cache: Pointer,
    x: Pointer,
    x_row: Value,
    slots: Pointer,
    positions: Pointer,
    tokens: Value,
    scale: Value,
    RATE: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    d = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    slot = tl.load(slots + token, token < tokens, -1).to(tl.int64)
    mask = (slot >= 0) & ((tl.load(positions + token, token < tokens, 0) + 1) % RATE == 0) & (d < WIDTH)
    tl.store(cache + slot // STRIDE * WIDTH + d, to_cache(tl.load(x + token * x_row + d, mask), cache, scale), mask)


@inline
def find_context(
    token: Value,
    starts: Pointer,
    lengths: Pointer,
    table_rows: Pointer,
    table: Pointer,
    table_width: Value,
    sequences: Value,
) -> tuple[Pointer, Value]:
    """A token's row of the block table, and how many positions it sees. A padding token sees none."""
    sequence = 0
    for base in range(0, sequences, 256):
        s = base + tl.arange(0, 256)
        sequence += tl.sum((tl.load(starts + s + 1, s < sequences, 0x7FFFFFFF) <= token).to(tl.int32), 0)
    is_live = sequence < sequences
    sequence = tl.minimum(sequence, sequences - 1)
    count = tl.load(lengths + sequence) - tl.load(starts + sequence + 1) + token + 1
    return table + tl.load(table_rows + sequence).to(tl.int64) * table_width, tl.where(is_live, count, 0)


@inline
def find_slots(blocks: Pointer, positions: Value, mask: Value, BLOCK: tl.constexpr) -> Value:
    return tl.load(blocks + positions // BLOCK, mask, 0).to(tl.int64) * BLOCK + positions % BLOCK


@inline
def load_latents(at: Pointer, mask: Value, dtype: tl.constexpr) -> Value:
    x = tl.load(at, mask, 0.0)
    if x.dtype == tl.uint8:
        x = from_fp8(x).to(tl.float32).to(dtype)
    return x


@kernel(*PAGED_ARGUMENTS)
def _attend_latents(
    out: Pointer,
    scratch: Pointer,  # [tokens, heads, splits, L + _TAIL]
    queries: Pointer,
    rope_queries: Pointer,
    rope_row: Value,
    rope_head: Value,
    cache: Pointer,
    selected: Pointer,
    recent: Pointer,
    recent_rows: Pointer,
    sinks: Pointer,
    starts: Pointer,
    lengths: Pointer,
    table_rows: Pointer,
    table: Pointer,
    table_width: Value,
    sequences: Value,
    scale: Value,
    TOP_K: tl.constexpr,
    WINDOW: tl.constexpr,
    RATE: tl.constexpr,  # 0 if a token sees only recent ones
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    L: tl.constexpr,
    R: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    L_LANES: tl.constexpr,
    R_LANES: tl.constexpr,
) -> None:
    token, own_split, is_shared = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2) > 1
    blocks, length = find_context(tl.program_id(0), starts, lengths, table_rows, table, table_width, sequences)
    recent_blocks = blocks
    if recent_rows is not None:
        recent_blocks, _ = find_context(tl.program_id(0), starts, lengths, recent_rows, table, table_width, sequences)
    count = length // RATE if RATE > 0 else 0 * length
    if selected is not None:
        count = tl.minimum(count, TOP_K)
    num_recent = tl.minimum(length, WINDOW)  # these come first
    count += num_recent
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    d, r = tl.arange(0, L_LANES)[None, :], tl.arange(0, R_LANES)[None, :]
    mask, at = (head < HEADS)[:, None] & (d < L), (token * HEADS + head)[:, None] * L + d
    q = tl.load(queries + at, mask, 0.0)
    if R > 0:
        at_rope = rope_queries + token * rope_row + head[:, None] * rope_head + r
        q_rope = tl.load(at_rope, (head < HEADS)[:, None] & (r < R), 0.0)

    span = tl.cdiv(tl.maximum(count, 1), _SPLITS * _MIN_SPLIT) * _MIN_SPLIT
    merged_max, merged_sum, merged = empty_state(ROWS, L_LANES)
    for split in range(own_split, tl.minimum(tl.cdiv(count, span), tl.where(is_shared, own_split + 1, _SPLITS))):
        max_score, exp_sum, acc = empty_state(ROWS, L_LANES)
        for first in range(split * span, tl.minimum(split * span + span, count), CHUNK):
            index = first + tl.arange(0, CHUNK)
            seen = index < count
            entry, is_entry = index - num_recent, seen & (index >= num_recent)
            if selected is not None:
                entry = tl.load(selected + token * TOP_K + entry, is_entry, 0)
            positions = tl.where(is_entry, entry * RATE + (RATE - 1), length - num_recent + index)
            rows = cache + find_slots(blocks, positions, is_entry, BLOCK)[:, None] // STRIDE * (L + R)
            if WINDOW > 0:
                slots = find_slots(recent_blocks, positions, seen & (index < num_recent), BLOCK)[:, None]
                rows = tl.where(is_entry[:, None], rows, recent + slots * (L + R))
            latents = load_latents(rows + d, seen[:, None] & (d < L), q.dtype)
            scores = dot(q, tl.trans(latents), tl.full((ROWS, CHUNK), 0.0, tl.float32))
            if R > 0:
                scores = dot(q_rope, tl.trans(load_latents(rows + L + r, seen[:, None] & (r < R), q.dtype)), scores)
            scores = tl.where(seen[None, :], scores * scale, -INF)
            new_max = tl.maximum(max_score, tl.max(scores, 1))
            rescale = tl.exp2(max_score - new_max)
            weights = tl.exp2(scores - new_max[:, None])
            exp_sum = tl.fma(exp_sum, rescale, tl.sum(weights, 1))
            acc = dot(weights.to(q.dtype), latents, acc * rescale[:, None])
            max_score = new_max
        merged_max, merged_sum, merged = merge_states(merged_max, merged_sum, merged, max_score, exp_sum, acc)

    if is_shared:
        part = scratch + ((token * HEADS + head) * _SPLITS + own_split) * (L + _TAIL)
        tl.store(part[:, None] + d, merged, mask)
        tl.store(part + L, merged_max, head < HEADS)
        tl.store(part + L + 1, merged_sum, head < HEADS)
    else:
        tl.store(out + at, _divide(merged, add_sink(merged_sum, merged_max, sinks, head, head < HEADS)), mask)


@inline
def _divide(acc: Value, exp_sum: Value) -> Value:
    """The sum is at least 1, except for a padding token, which gets zeros."""
    return acc * tl.div_rn(1.0, tl.maximum(exp_sum, 0.5))[:, None]


@kernel()
def _merge_latents(
    out: Pointer, scratch: Pointer, sinks: Pointer, HEADS: tl.constexpr, L: tl.constexpr, LANES: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * HEADS + tl.program_id(1) + tl.arange(0, 1)
    d = tl.arange(0, LANES)[None, :]
    max_score, exp_sum, acc = empty_state(1, LANES)
    for split in range(_SPLITS):
        part = scratch + (row * _SPLITS + split) * (L + _TAIL)
        values = tl.load(part[:, None] + d, d < L, 0.0)
        max_score, exp_sum, acc = merge_states(
            max_score, exp_sum, acc, tl.load(part + L), tl.load(part + L + 1), values
        )
    exp_sum = add_sink(exp_sum, max_score, sinks, row % HEADS, row >= 0)
    tl.store(out + row[:, None] * L + d, _divide(acc, exp_sum), d < L)
