"""Paged attention with an online softmax, for any mix of prefill and decode.

A tile's rows are the (token, query head) pairs of one sequence and one KV head, so a group of heads
shares each load of the cache. Short sequences (decodes and drafts) get one launch, with small tiles
and their context split between programs. Long ones get another, with large tiles. Grids come from
shapes and `max_query_len` alone, and a program that finds no work of its kind ends at once.

Split-KV: the context is cut into chunks by position, and runs of chunks go to the splits round-robin.
Deterministic mode fixes the sizes of chunks and runs and the number of splits, uses one compiled
kernel for both launches, and merges the splits in order, whether one program or several computed
them. A fully masked chunk or split changes no bit. So a token's result is the same in any batch.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tokenwire_kernels.ops import AttentionParams, KVCache, TokenBatch
from tokenwire_kernels.triton.language import INF, Pointer, Value, cdiv, dot, inline, kernel, next_power_of_2, tanh
from tokenwire_kernels.triton.quantized import as_bytes, from_fp8

_SCRATCH_BYTES = 64 << 20
_FIXED_SPLITS, _FIXED_RUN_BITS = 16, 2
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
    sequences, longest, width = len(batch.context_lens), batch.max_query_len, batch.block_table.shape[1]
    group, lanes = params.num_heads // params.num_kv_heads, max(16, next_power_of_2(params.head_dim))
    fp8 = cache.keys.dtype == torch.float8_e4m3fn
    short, long = _tiles(lanes, qkv.element_size(), group, fp8, deterministic)
    # A few tokens over a long context need splits too, as after a prefix hit.
    all_short = longest * group <= 64 or longest * sequences <= 64
    short_len = longest if all_short else max(1, short.rows // group)
    short_programs = sequences * cdiv(short_len * group, short.rows) * params.num_kv_heads

    split_size = sequences * short_len * params.num_heads * (params.head_dim + _TAIL.value)
    affordable = max(1, _SCRATCH_BYTES // (4 * split_size))
    if deterministic:
        splits, run_bits = _FIXED_SPLITS, _FIXED_RUN_BITS
    else:
        # Even a full batch gets a few splits, or one long context would hold up the step.
        splits = min(max(4, cdiv(4 * num_sms, short_programs)), 32, affordable)
        run_bits = min((2 * short_programs // num_sms).bit_length(), 4)
    parallel_splits = min(splits, cdiv(width * cache.block_size, short.chunk << run_bits))
    if deterministic and (parallel_splits > affordable or short_programs >= 4 * num_sms):
        parallel_splits = 1
    if batch.visible_ends is not None:  # `_merge` counts a token's splits by its own position
        splits, parallel_splits = splits if deterministic else 1, 1
    bias_reach = 0 if params.position_bias is None else params.position_bias.shape[1] // 2
    scratch = qkv.new_empty(split_size * parallel_splits if parallel_splits > 1 else 1, dtype=torch.float32)
    cap, scale, v_scale = params.soft_cap, params.scale * (params.k_scale if fp8 else 1), params.v_scale if fp8 else 1

    def launch(tile: _AttentionTile, grid: tuple[int, int], is_long: bool, splits: int) -> None:
        _attend[grid](
            out, scratch, qkv, as_bytes(cache.keys), as_bytes(cache.values), params.sinks,
            batch.visible_ends, params.position_bias, bias_reach,
            batch.query_starts, batch.context_lens, batch.table_rows, batch.block_table, width,
            sequences, short_len, int(is_long), splits, run_bits, min(params.window or _NO_WINDOW, _NO_WINDOW),
            scale / cap if cap else scale * _LOG2_E.value, cap * _LOG2_E.value, float(v_scale),
            params.num_heads, params.num_kv_heads, params.head_dim, cache.block_size, cap > 0, deterministic,
            params.chunked, tile.rows, tile.chunk, lanes,
            num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=not deterministic,
        )  # fmt: skip

    if not all_short:
        programs = (len(qkv) * group // long.rows + sequences) * params.num_kv_heads
        launch(long, (programs, 1), True, splits if deterministic else 1)
    launch(short, (short_programs, parallel_splits), False, splits)
    if parallel_splits > 1:
        rows = max(1, 512 // lanes)
        _merge[sequences * short_len, cdiv(params.num_heads, rows)](
            out, scratch, params.sinks, batch.query_starts, batch.context_lens, short_len, parallel_splits,
            short.chunk << run_bits, float(v_scale), params.num_heads, params.head_dim, rows, lanes,
            enable_fp_fusion=not deterministic,
        )  # fmt: skip


@kernel(
    "visible_ends", "starts", "lengths", "table_rows", "table", "table_width",
    "sequences", "short_len", "is_long", "splits", "run_bits", "window",
)  # fmt: skip
def _attend(
    out: Pointer,
    scratch: Pointer,  # [sequences, short_len, heads, programs on the second axis, D + _TAIL]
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
    sequences: Value,
    short_len: Value,
    is_long: Value,
    splits: Value,
    run_bits: Value,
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
    kv_head, index = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    split, parallel_splits = tl.program_id(1), tl.num_programs(1)
    if is_long != 0:
        # In reverse order, because a prompt's last tiles take the longest.
        sequence, tile = _find_sequence(starts, sequences, tl.num_programs(0) // KV_HEADS - 1 - index, GROUP, ROWS)
    else:
        tiles = (short_len * GROUP + ROWS - 1) // ROWS
        sequence, tile = index // tiles, index % tiles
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
    used = tl.minimum(splits, ((end - 1) // CHUNK >> run_bits) + 1)
    if ((count > short_len) != (is_long != 0)) | (tile * ROWS >= count * GROUP) | (split >= used):
        return

    row = tile * ROWS + tl.arange(0, ROWS)
    token, head = row // GROUP, kv_head * GROUP + row % GROUP
    d = tl.arange(0, LANES)[None, :]
    mask = (token < count)[:, None] & (d < D)
    at = (start + token).to(tl.int64)
    q = tl.load(qkv + (at * (HEADS + 2 * KV_HEADS) + head)[:, None] * D + d, mask, 0.0)
    keys += kv_head * BLOCK * D
    values += kv_head * BLOCK * D
    reach = ((cached + token) % window + 1)[:, None] if CHUNKED else window
    live_token = tl.minimum(token, count - 1)
    if visible_ends is not None:
        visible_ends += start + live_token
    if bias is not None:
        bias += (2 * head + 1) * bias_reach - (cached + live_token)

    if MERGE_IN_ORDER:
        max_score, exp_sum, acc = empty_state(ROWS, LANES)
        for i in range(split, tl.where(parallel_splits > 1, split + 1, used)):
            new_max, new_sum, new_acc = _attend_split(
                q, cached + token, keys, values, blocks, low, end, i, splits, run_bits, reach, scale, cap,
                visible_ends, bias, KV_HEADS, D, BLOCK, CAPPED, CHUNK,
            )  # fmt: skip
            max_score, exp_sum, acc = merge_states(max_score, exp_sum, acc, new_max, new_sum, new_acc)
    else:
        max_score, exp_sum, acc = _attend_split(
            q, cached + token, keys, values, blocks, low, end, split, splits, run_bits, reach, scale, cap,
            visible_ends, bias, KV_HEADS, D, BLOCK, CAPPED, CHUNK,
        )  # fmt: skip

    if parallel_splits > 1:
        part = scratch + (((sequence * short_len + token) * HEADS + head) * parallel_splits + split) * (D + _TAIL)
        tl.store(part[:, None] + d, acc, mask)
        tl.store(part + D, max_score, token < count)
        tl.store(part + D + 1, exp_sum, token < count)
    else:
        exp_sum = add_sink(exp_sum, max_score, sinks, head, token < count)
        tl.store(out + (at * HEADS + head)[:, None] * D + d, acc * tl.div_rn(v_scale, exp_sum)[:, None], mask)


@inline
def add_sink(exp_sum: Value, max_score: Value, sinks: Pointer, head: Value, mask: Value) -> Value:
    if sinks is not None:
        exp_sum += tl.exp2(tl.fma(tl.load(sinks + head, mask, 0.0), _LOG2_E, -max_score))
    return exp_sum


@inline
def _find_sequence(
    starts: Pointer, sequences: Value, index: Value, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tuple[Value, Value]:
    """Maps a program's index to a sequence and its tile. Sequence s starts at starts[s] * GROUP // ROWS + s."""
    sequence = -1
    for base in range(0, sequences, 256):
        s = base + tl.arange(0, 256)
        first = tl.load(starts + s, s < sequences, 0) * GROUP // ROWS + s
        sequence += tl.sum(((s < sequences) & (first <= index)).to(tl.int32), 0)
    return sequence, index - tl.load(starts + sequence) * GROUP // ROWS - sequence


@inline
def empty_state(ROWS: tl.constexpr, LANES: tl.constexpr) -> tuple[Value, Value, Value]:
    """The online softmax's state: the largest score, the sum of 2 ** (score - largest), and the weighted values."""
    return (
        tl.full((ROWS,), _EMPTY_MAX, tl.float32),
        tl.full((ROWS,), 0.0, tl.float32),
        tl.full((ROWS, LANES), 0.0, tl.float32),
    )


@inline
def _chunks_before(chunk: Value, split: Value, splits: Value, run_bits: Value) -> Value:
    period = splits << run_bits
    return (chunk // period << run_bits) + tl.minimum(
        tl.maximum(chunk % period - (split << run_bits), 0), 1 << run_bits
    )


@inline
def _chunk_start(i: Value, split: Value, splits: Value, run_bits: Value, CHUNK: tl.constexpr) -> Value:
    return (i + (((i >> run_bits) * (splits - 1) + split) << run_bits)) * CHUNK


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
    run_bits: Value,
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
    first = _chunks_before(low // CHUNK, split, splits, run_bits)
    base = _chunk_start(first, split, splits, run_bits, CHUNK)
    block = _load_block_ids(blocks, base + tl.arange(0, CHUNK), end, BLOCK)
    for i in range(first, _chunks_before((end + CHUNK - 1) // CHUNK, split, splits, run_bits)):
        key_positions = _chunk_start(i, split, splits, run_bits, CHUNK) + tl.arange(0, CHUNK)
        at = (block.to(tl.int64) * (KV_HEADS * BLOCK) + key_positions % BLOCK)[:, None] * D + d
        # Load the next chunk's block ids now. Loading them when needed would stall the software pipeline.
        block = _load_block_ids(
            blocks, _chunk_start(i + 1, split, splits, run_bits, CHUNK) + tl.arange(0, CHUNK), end, BLOCK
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


@kernel("starts", "lengths", "short_len", "parallel_splits", "run_length")
def _merge(
    out: Pointer,
    scratch: Pointer,
    sinks: Pointer,
    starts: Pointer,
    lengths: Pointer,
    short_len: Value,
    parallel_splits: Value,
    run_length: Value,
    v_scale: Value,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    sequence, token = tl.program_id(0) // short_len, tl.program_id(0) % short_len
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    position = tl.load(lengths + sequence) - count + token
    if (token >= count) | (count > short_len):
        return
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    d = tl.arange(0, LANES)[None, :]
    head_mask = head < HEADS
    mask = head_mask[:, None] & (d < D)
    max_score, exp_sum, acc = empty_state(ROWS, LANES)
    for split in tl.range(0, tl.minimum(parallel_splits, position // run_length + 1), num_stages=6):
        part = scratch + ((tl.program_id(0) * HEADS + head) * parallel_splits + split) * (D + _TAIL)
        new_max, new_sum = tl.load(part + D, head_mask, 0.0), tl.load(part + D + 1, head_mask, 0.0)
        max_score, exp_sum, acc = merge_states(
            max_score, exp_sum, acc, new_max, new_sum, tl.load(part[:, None] + d, mask, 0.0)
        )
    at = (start + token).to(tl.int64) * HEADS + head
    exp_sum = add_sink(exp_sum, max_score, sinks, head, head_mask)
    tl.store(out + at[:, None] * D + d, acc * tl.div_rn(v_scale, exp_sum)[:, None], mask)
