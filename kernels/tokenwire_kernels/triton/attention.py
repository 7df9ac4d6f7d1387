"""Paged attention with an online softmax, for any mix of prefill and decode.

A tile's rows are the (token, query head) pairs of one sequence and one KV head, so a group of heads
shares each load of the cache. Short sequences (decodes and drafts) get one launch, with small tiles, and
long ones get another, with large tiles. Grids come from shapes and `max_query_len` alone: the programs
take their work from a list that `attention_plan` makes on the device.

Split-KV: the context is cut into chunks by position, and runs of chunks go to the splits round-robin.
Deterministic mode fixes the sizes of chunks and runs and the number of splits, uses one launch for all
sequences, and merges the splits in order, whether one program or several computed them. A fully
masked chunk or split changes no bit. So a token's result is the same in any batch.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tokenwire_kernels.ops import AttentionParams, KVCache, TokenBatch
from tokenwire_kernels.triton.attention_plan import Division, load_item, plan_items
from tokenwire_kernels.triton.language import INF, Pointer, Value, cdiv, dot, inline, kernel, next_power_of_2, tanh
from tokenwire_kernels.triton.quantized import as_bytes, from_fp8

_SCRATCH_BYTES = 64 << 20
_MAX_SPLITS = 32
_FIXED_SPLITS, _FIXED_RUN = tl.constexpr(16), tl.constexpr(4)
_SHORT_ROWS = 64  # a sequence with no more (token, head) pairs in a group is short
_NO_WINDOW = 1 << 30
_LOG2_E = tl.constexpr(math.log2(math.e))
_EMPTY_MAX = tl.constexpr(-1e30)  # the maximum of no scores. With -inf, a difference of two would be NaN
_TAIL = tl.constexpr(4)  # a split's row of scratch ends in its max_score, its exp_sum and padding to 16 bytes


class _AttentionTile(NamedTuple):
    rows: int
    chunk: int
    warps: int = 4
    stages: int = 3


def _tiles(
    lanes: int, element_size: int, group: int, fp8: bool, deterministic: bool
) -> tuple[_AttentionTile, _AttentionTile]:
    """The tiles of short and of long sequences, sized to fit registers and the 99 KiB of shared memory of an L4."""
    chunk = max(16, min(64, 16384 // (lanes * element_size)))
    if lanes > 256 or (
        element_size == 4 and lanes > 32
    ):  # large heads, or dots without tensor cores, fill the registers
        short = long = both = _AttentionTile(16, chunk, warps=8)
    else:
        short = _AttentionTile(16 if group <= 16 else 32, chunk)
        if fp8 and lanes >= 128:  # converting a chunk takes registers that a large tile needs
            chunk = max(16, chunk // 2)
        long = _AttentionTile(128, chunk, warps=8) if lanes <= 128 else _AttentionTile(64, chunk, stages=2)
        both = _AttentionTile(64 if lanes <= 128 else 32, chunk)
    return (both, both) if deterministic else (short, long)


def attention(
    out: Tensor,
    qkv: Tensor,
    cache: KVCache,
    batch: TokenBatch,
    params: AttentionParams,
    num_sms: int,
    deterministic: bool,
) -> None:
    group, lanes = params.num_heads // params.num_kv_heads, max(16, next_power_of_2(params.head_dim))
    fp8 = cache.keys.dtype == torch.float8_e4m3fn
    short, long = _tiles(lanes, qkv.element_size(), group, fp8, deterministic)
    if params.position_bias is not None:  # each stage holds a tile of it, and three would not fit in an A10 or an L4
        short, long = short._replace(stages=2), long._replace(stages=2)
    bias_reach = 0 if params.position_bias is None else params.position_bias.shape[1] // 2
    cap, scale, v_scale = params.soft_cap, params.scale * (params.k_scale if fp8 else 1), params.v_scale if fp8 else 1
    tokens, longest, width = len(qkv), batch.max_query_len, batch.block_table.shape[1]
    short_len = max(1, _SHORT_ROWS // group)
    if longest <= short_len or short == long:
        launches = [(short, range(1, longest + 1))]
    else:
        launches = [(long, range(short_len + 1, longest + 1)), (short, range(1, short_len + 1))]

    for tile, counts in launches:
        # Programs for each KV head that keep the card busy. An SM holds fewer of the large tiles.
        fill = cdiv((4 if tile.rows <= 32 else 2) * num_sms, params.num_kv_heads)
        sequences = min(len(batch.context_lens), tokens // counts.start)
        max_tiles = min(sequences * cdiv(counts[-1] * group, tile.rows), tokens * group // tile.rows + sequences)
        if not max_tiles:
            continue
        rows = min(tile.rows, counts[-1] * group)  # of scratch, for an item and a KV head
        item_size = params.num_kv_heads * rows * (params.head_dim + _TAIL.value)
        division, split_items = _divide(
            params, tile, counts, rows, max_tiles, fill, item_size, width * cache.block_size, deterministic
        )
        plan = plan_items(batch, division)
        scratch = qkv.new_empty(max(split_items * item_size, 1), dtype=torch.float32)
        # Few of a mixed step's possible tiles exist. An idle program costs time, so the grid is for a usual step.
        usual_tiles = max_tiles if longest <= short_len else tokens * group // long.rows
        _attend[(min(division.max_items, usual_tiles + fill) * params.num_kv_heads,)](
            out, scratch, plan, qkv, as_bytes(cache.keys), as_bytes(cache.values), params.sinks,
            batch.visible_ends, params.position_bias, bias_reach,
            batch.query_starts, batch.context_lens, batch.table_rows, batch.block_table, width, rows, division.window,
            scale / cap if cap else scale * _LOG2_E.value, cap * _LOG2_E.value, float(v_scale),
            params.num_heads, params.num_kv_heads, params.head_dim, cache.block_size, cap > 0, deterministic,
            params.chunked, tile.rows, tile.chunk, lanes,
            num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=not deterministic,
        )  # fmt: skip
        if split_items:
            merged_rows = max(1, 512 // lanes)
            _merge[cdiv(split_items, 2), params.num_kv_heads, cdiv(rows, merged_rows)](
                out, scratch, plan, params.sinks, batch.query_starts, rows, tile.rows, float(v_scale),
                params.num_heads, params.num_kv_heads, params.head_dim, merged_rows, lanes,
                enable_fp_fusion=not deterministic,
            )  # fmt: skip


def _divide(
    params: AttentionParams,
    tile: _AttentionTile,
    counts: range,
    rows: int,
    max_tiles: int,
    fill: int,
    item_size: int,
    max_context: int,
    deterministic: bool,
) -> tuple[Division, int]:
    """How a launch divides its work, and the most items that can then be splits."""
    fixed_run = _FIXED_RUN.value if deterministic else 0
    max_splits = min(
        _FIXED_SPLITS.value if deterministic else _MAX_SPLITS, cdiv(max_context, tile.chunk * max(fixed_run, 1))
    )
    items_per_share = max_splits if deterministic else 1
    shares = max(1, min(fill, _SCRATCH_BYTES // (4 * item_size * items_per_share)))
    split_items = min(shares * items_per_share, max_tiles * max_splits) if max_splits > 1 else 0
    division = Division(
        shortest=counts.start,
        longest=counts[-1],
        window=min(params.window or _NO_WINDOW, _NO_WINDOW),
        shares=shares,
        min_share=max(1, rows // 16),  # a split should read more of the cache than it writes to scratch
        max_splits=max_splits,
        fixed_run=fixed_run,
        group=params.num_heads // params.num_kv_heads,
        rows=tile.rows,
        chunk=tile.chunk,
        max_items=min(max_tiles + split_items, max_tiles * max_splits),
    )
    return division, split_items


@kernel("visible_ends", "starts", "lengths", "table_rows", "table", "table_width", "scratch_rows", "window")
def _attend(
    out: Pointer,
    scratch: Pointer,  # [items, KV_HEADS, scratch_rows, D + _TAIL]
    plan: Pointer,
    qkv: Pointer,
    keys: Pointer,
    values: Pointer,
    sinks: Pointer,
    visible_ends: Pointer,
    bias: Pointer,
    bias_reach: Value,
    starts: Pointer,
    lengths: Pointer,
    table_rows: Pointer,
    table: Pointer,
    table_width: Value,
    scratch_rows: Value,
    window: Value,
    scale: Value,
    cap: Value,
    v_scale: Value,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    CAPPED: tl.constexpr,
    MERGE_IN_ORDER: tl.constexpr,
    CHUNKED: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    keys += kv_head * BLOCK * D
    values += kv_head * BLOCK * D
    for item in tl.range(
        tl.program_id(0) // KV_HEADS, tl.load(plan), tl.num_programs(0) // KV_HEADS, disable_licm=True
    ):
        sequence, tile, split, splits = load_item(plan, item)
        start = tl.load(starts + sequence)
        count = tl.load(starts + sequence + 1) - start
        cached = tl.load(lengths + sequence) - count
        blocks = table + tl.load(table_rows + sequence).to(tl.int64) * table_width
        # These rows see the positions from `low` up to `end`.
        first = cached + tile * ROWS // GROUP
        low = first // window * window if CHUNKED else tl.maximum(first + 1 - window, 0)
        end = cached + tl.minimum((tile * ROWS + ROWS - 1) // GROUP + 1, count)
        if visible_ends is not None:
            end = tl.minimum(cached + count, end - 1 + window)

        row = tile * ROWS + tl.arange(0, ROWS)
        token, head = row // GROUP, kv_head * GROUP + row % GROUP
        d = tl.arange(0, LANES)[None, :]
        mask = (token < count)[:, None] & (d < D)
        at = (start + token).to(tl.int64)
        q = tl.load(qkv + (at * (HEADS + 2 * KV_HEADS) + head)[:, None] * D + d, mask, 0.0)
        reach = ((cached + token) % window + 1)[:, None] if CHUNKED else window
        live_token = tl.minimum(token, count - 1)
        own_ends = None if visible_ends is None else visible_ends + start + live_token
        own_bias = None if bias is None else bias + (2 * head + 1) * bias_reach - (cached + live_token)

        if MERGE_IN_ORDER:
            used = tl.minimum(_FIXED_SPLITS, (end - 1) // (CHUNK * _FIXED_RUN) + 1)
            max_score, exp_sum, acc = empty_state(ROWS, LANES)
            for i in range(split, tl.where(splits > 1, split + 1, used)):
                new_max, new_sum, new_acc = _attend_split(
                    q, cached + token, keys, values, blocks, low, end, i, _FIXED_SPLITS, _FIXED_RUN, reach,
                    scale, cap, own_ends, own_bias, KV_HEADS, D, BLOCK, CAPPED, CHUNK,
                )  # fmt: skip
                max_score, exp_sum, acc = merge_states(max_score, exp_sum, acc, new_max, new_sum, new_acc)
        else:
            max_score, exp_sum, acc = _attend_split(
                q, cached + token, keys, values, blocks, low, end, split, splits, 1, reach,
                scale, cap, own_ends, own_bias, KV_HEADS, D, BLOCK, CAPPED, CHUNK,
            )  # fmt: skip

        if splits > 1:
            part = scratch + ((item * KV_HEADS + kv_head) * scratch_rows + tl.arange(0, ROWS)) * (D + _TAIL)
            tl.store(part[:, None] + d, acc, mask)
            tl.store(part + D, max_score, token < count)
            tl.store(part + D + 1, exp_sum, token < count)
        else:
            divisor = add_sink(exp_sum, max_score, sinks, head, token < count)
            tl.store(out + (at * HEADS + head)[:, None] * D + d, acc * tl.div_rn(v_scale, divisor)[:, None], mask)


@inline
def add_sink(exp_sum: Value, max_score: Value, sinks: Pointer, head: Value, mask: Value) -> Value:
    if sinks is not None:
        exp_sum += tl.exp2(tl.fma(tl.load(sinks + head, mask, 0.0), _LOG2_E, -max_score))
    return exp_sum


@inline
def empty_state(ROWS: tl.constexpr, LANES: tl.constexpr) -> tuple[Value, Value, Value]:
    """The online softmax's state: the largest score, the sum of 2 ** (score - largest), and the weighted values."""
    return (
        tl.full((ROWS,), _EMPTY_MAX, tl.float32),
        tl.full((ROWS,), 0.0, tl.float32),
        tl.full((ROWS, LANES), 0.0, tl.float32),
    )


@inline
def _chunks_before(chunk: Value, split: Value, splits: Value, RUN: tl.constexpr) -> Value:
    period = splits * RUN
    return chunk // period * RUN + tl.minimum(tl.maximum(chunk % period - split * RUN, 0), RUN)


@inline
def _chunk_start(i: Value, split: Value, splits: Value, RUN: tl.constexpr, CHUNK: tl.constexpr) -> Value:
    return (i + (i // RUN * (splits - 1) + split) * RUN) * CHUNK


@inline
def _load_block_ids(blocks: Pointer, key_positions: Value, end: Value, BLOCK: tl.constexpr) -> Value:
    return tl.load(blocks + key_positions // BLOCK, key_positions < end, 0)


@inline
def _attend_split(
    q: Value,
    positions: Value,
    keys: Pointer,
    values: Pointer,
    blocks: Pointer,
    low: Value,
    end: Value,
    split: Value,
    splits: Value,
    RUN: tl.constexpr,
    window: Value,
    scale: Value,
    cap: Value,
    visible_ends: Pointer,  # for each row, as is `bias`
    bias: Pointer,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    CAPPED: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[Value, Value, Value]:
    max_score, exp_sum, acc = empty_state(q.shape[0], q.shape[1])
    d = tl.arange(0, q.shape[1])[None, :]
    first = _chunks_before(low // CHUNK, split, splits, RUN)
    base = _chunk_start(first, split, splits, RUN, CHUNK)
    block = _load_block_ids(blocks, base + tl.arange(0, CHUNK), end, BLOCK)
    for i in range(first, _chunks_before((end + CHUNK - 1) // CHUNK, split, splits, RUN)):
        key_positions = _chunk_start(i, split, splits, RUN, CHUNK) + tl.arange(0, CHUNK)
        at = (block.to(tl.int64) * (KV_HEADS * BLOCK) + key_positions % BLOCK)[:, None] * D + d
        # Load the next chunk's block ids now. Loading them when needed would stall the software pipeline.
        block = _load_block_ids(
            blocks, _chunk_start(i + 1, split, splits, RUN, CHUNK) + tl.arange(0, CHUNK), end, BLOCK
        )
        # Outside this range the cache may hold NaN, which a weight of 0 would not hide.
        written = ((key_positions >= low) & (key_positions < end))[:, None] & (d < D)
        k = tl.load(keys + at, written, 0.0)
        v = tl.load(values + at, written, 0.0)
        if k.dtype == tl.uint8:
            k, v = from_fp8(k).to(tl.float32).to(q.dtype), from_fp8(v).to(tl.float32).to(q.dtype)

        scores = dot(q, tl.trans(k), tl.full((q.shape[0], CHUNK), 0.0, tl.float32)) * scale
        if CAPPED:
            scores = cap * tanh(scores)
        if bias is not None:
            scores += tl.load(bias[:, None] + key_positions[None, :], key_positions[None, :] < end, 0.0) * _LOG2_E
        distance = positions[:, None] - key_positions[None, :]
        if visible_ends is not None:
            seen = (tl.abs(distance) < window) & (key_positions[None, :] < tl.load(visible_ends)[:, None])
        else:  # a later position is a negative distance, which is huge once unsigned: one test covers both ends
            seen = distance.to(tl.uint32) < window.to(tl.uint32)
        scores = tl.where(seen, scores, -INF)
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        rescale = tl.exp2(max_score - new_max)
        weights = tl.exp2(scores - new_max[:, None])
        exp_sum = tl.fma(exp_sum, rescale, tl.sum(weights, 1))
        acc = dot(weights.to(v.dtype), v, acc * rescale[:, None])
        max_score = new_max
    return max_score, exp_sum, acc


@inline
def merge_states(
    max_score: Value, exp_sum: Value, acc: Value, new_max: Value, new_sum: Value, new_acc: Value
) -> tuple[Value, Value, Value]:
    """Merges two softmax states. Merging with `empty_state` changes no bit."""
    merged_max = tl.maximum(max_score, new_max)
    old, new = tl.exp2(max_score - merged_max), tl.exp2(new_max - merged_max)
    return merged_max, tl.fma(exp_sum, old, new_sum * new), tl.fma(acc, old[:, None], new_acc * new[:, None])


@kernel("starts", "scratch_rows", "tile_rows")
def _merge(
    out: Pointer,
    scratch: Pointer,
    plan: Pointer,
    sinks: Pointer,
    starts: Pointer,
    scratch_rows: Value,
    tile_rows: Value,
    v_scale: Value,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """It looks at every second item, which finds each split tile once: at its first split or at its second."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    item, kv_head = 2 * tl.program_id(0), tl.program_id(1)
    if item >= tl.load(plan):
        return
    sequence, tile, own_split, splits = load_item(plan, item)
    if (splits == 1) | (own_split > 1):
        return
    start = tl.load(starts + sequence)
    within = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    row = tile * tile_rows + within
    token, head = row // GROUP, kv_head * GROUP + row % GROUP
    row_mask = (within < scratch_rows) & (token < tl.load(starts + sequence + 1) - start)
    d = tl.arange(0, LANES)[None, :]
    mask = row_mask[:, None] & (d < D)
    max_score, exp_sum, acc = empty_state(ROWS, LANES)
    for split in tl.range(0, splits, num_stages=6):
        part = scratch + (((item - own_split + split) * KV_HEADS + kv_head) * scratch_rows + within) * (D + _TAIL)
        new_max, new_sum = tl.load(part + D, row_mask, 0.0), tl.load(part + D + 1, row_mask, 0.0)
        max_score, exp_sum, acc = merge_states(
            max_score, exp_sum, acc, new_max, new_sum, tl.load(part[:, None] + d, mask, 0.0)
        )
    at = (start + token).to(tl.int64) * HEADS + head
    exp_sum = add_sink(exp_sum, max_score, sinks, head, row_mask)
    tl.store(out + at[:, None] * D + d, acc * tl.div_rn(v_scale, exp_sum)[:, None], mask)
