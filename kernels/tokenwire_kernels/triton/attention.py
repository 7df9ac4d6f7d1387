"""Paged attention with an online softmax, for any mix of prefill and decode.

A tile's rows are the (token, query head) pairs of one sequence and one KV head, so a group of heads
shares each load of the cache. Short sequences (decodes and drafts) get one launch, with small tiles
and their context split between programs. Long ones get another, with large tiles. Grids come from
shapes and `max_query_len` alone, and a program that finds no work of its kind ends at once.

The context is cut into chunks by position, and runs of chunks are dealt to the splits in turn. In
deterministic mode the chunks, runs and splits are fixed, both launches use one compiled kernel, and
the splits are folded in order by `_fold`, whether in one program or in `_merge`. Chunks and splits
that a row can't see leave its bits as they were. So a token's result is the same in any batch.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tokenwire_kernels.ops import AttentionParams, KVCache, TokenBatch
from tokenwire_kernels.triton.language import INF, Pointer, Value, cdiv, dot, inline, kernel, power_of_two, tanh

_SCRATCH_BYTES = 64 << 20
_FIXED_SPLITS, _FIXED_RUN_BITS = 16, 2
_NO_WINDOW = 1 << 30
_LOG2_E = math.log2(math.e)
_FLOOR = tl.constexpr(-1e30)  # the peak of no scores: finite, so that a difference of two is never NaN
_TAIL = tl.constexpr(4)  # a split's row of scratch ends in its peak, its mass and padding to 16 bytes


class _Tile(NamedTuple):
    rows: int
    chunk: int
    warps: int = 4
    stages: int = 3


def _tiles(lanes: int, element_size: int, group: int, deterministic: bool) -> tuple[_Tile, _Tile]:
    """The tiles of short and of long sequences, sized to fit registers and the 99 KiB of shared memory of an L4."""
    chunk = max(16, min(64, 16384 // (lanes * element_size)))
    if element_size == 4 and lanes > 32:  # without tensor cores, a dot's operands fill the registers
        short = long = both = _Tile(16, chunk, warps=8)
    else:
        short = _Tile(16 if group <= 16 else 32, chunk)
        long = _Tile(128, chunk, warps=8) if lanes <= 128 else _Tile(64, chunk, stages=2)
        both = _Tile(64 if lanes <= 128 else 32, chunk)
    return (both, both) if deterministic else (short, long)


def attention(
    out: Tensor,
    qkv: Tensor,
    cache: KVCache,
    batch: TokenBatch,
    heads: AttentionParams,
    processors: int,
    deterministic: bool,
) -> None:
    sequences, longest, width = len(batch.context_lens), batch.max_query_len, batch.block_table.shape[1]
    group, lanes = heads.num_heads // heads.num_kv_heads, max(16, power_of_two(heads.head_dim))
    short, long = _tiles(lanes, qkv.element_size(), group, deterministic)
    # A few tokens over a long context need splits too, as after a prefix hit.
    all_short = longest * group <= 64 or longest * sequences <= 64
    short_len = longest if all_short else max(1, short.rows // group)
    short_programs = sequences * cdiv(short_len * group, short.rows) * heads.num_kv_heads

    split_size = sequences * short_len * heads.num_heads * (heads.head_dim + _TAIL.value)
    affordable = max(1, _SCRATCH_BYTES // (4 * split_size))
    if deterministic:
        splits, run_bits = _FIXED_SPLITS, _FIXED_RUN_BITS
    else:
        # Even a full batch gets a few splits, or one long context would hold up the step.
        splits = min(max(4, cdiv(4 * processors, short_programs)), 32, affordable)
        run_bits = min((2 * short_programs // processors).bit_length(), 4)
    apart = min(splits, cdiv(width * cache.block_size, short.chunk << run_bits))
    if deterministic and (apart > affordable or short_programs >= 4 * processors):
        apart = 1
    scratch = qkv.new_empty(split_size * apart if apart > 1 else 1, dtype=torch.float32)
    cap = heads.soft_cap

    def launch(tile: _Tile, grid: tuple[int, int], is_long: bool, splits: int) -> None:
        _attend[grid](
            out, scratch, qkv, cache.keys, cache.values,
            batch.query_starts, batch.context_lens, batch.table_rows, batch.block_table, width,
            sequences, short_len, int(is_long), splits, run_bits, min(heads.window or _NO_WINDOW, _NO_WINDOW),
            heads.scale / cap if cap else heads.scale * _LOG2_E, cap * _LOG2_E,
            heads.num_heads, heads.num_kv_heads, heads.head_dim, cache.block_size, cap > 0, deterministic,
            tile.rows, tile.chunk, lanes,
            num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=not deterministic,
        )  # fmt: skip

    if not all_short:
        programs = (len(qkv) * group // long.rows + sequences) * heads.num_kv_heads
        launch(long, (programs, 1), True, splits if deterministic else 1)
    launch(short, (short_programs, apart), False, splits)
    if apart > 1:
        rows = max(1, 512 // lanes)
        _merge[sequences * short_len, cdiv(heads.num_heads, rows)](
            out, scratch, batch.query_starts, batch.context_lens, short_len, apart, short.chunk << run_bits,
            heads.num_heads, heads.head_dim, rows, lanes, enable_fp_fusion=not deterministic,
        )  # fmt: skip


@kernel(
    "starts", "lengths", "table_rows", "table", "table_width",
    "sequences", "short_len", "is_long", "splits", "run_bits", "window",
)  # fmt: skip
def _attend(
    out: Pointer,
    scratch: Pointer,  # [sequences, short_len, heads, programs on the second axis, D + _TAIL]
    qkv: Pointer,
    keys: Pointer,
    values: Pointer,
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
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    CAPPED: tl.constexpr,
    FOLD: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, index = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    split, apart = tl.program_id(1), tl.num_programs(1)
    if is_long != 0:
        # Last first: a prompt's last tiles take the longest.
        sequence, tile = _find(starts, sequences, tl.num_programs(0) // KV_HEADS - 1 - index, GROUP, ROWS)
    else:
        tiles = (short_len * GROUP + ROWS - 1) // ROWS
        sequence, tile = index // tiles, index % tiles
    start = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - start
    cached = tl.load(lengths + sequence) - count
    blocks = table + tl.load(table_rows + sequence).to(tl.int64) * table_width
    # These rows see the positions from `low` up to `end`.
    low = tl.maximum(cached + tile * ROWS // GROUP + 1 - window, 0)
    end = cached + tl.minimum((tile * ROWS + ROWS - 1) // GROUP + 1, count)
    used = tl.minimum(splits, ((end - 1) // CHUNK >> run_bits) + 1)
    if ((count > short_len) != (is_long != 0)) | (tile * ROWS >= count * GROUP) | (split >= used):
        return

    row = tile * ROWS + tl.arange(0, ROWS)
    token, head = row // GROUP, kv_head * GROUP + row % GROUP
    d = tl.arange(0, LANES)[None, :]
    inside = (token < count)[:, None] & (d < D)
    at = (start + token).to(tl.int64)
    q = tl.load(qkv + (at * (HEADS + 2 * KV_HEADS) + head)[:, None] * D + d, inside, 0.0)
    keys += kv_head * BLOCK * D
    values += kv_head * BLOCK * D

    if FOLD:
        peak, mass, total = _nothing(ROWS, LANES)
        for turn in range(split, tl.where(apart > 1, split + 1, used)):
            new_peak, new_mass, new_total = _one_split(
                q, cached + token, keys, values, blocks, low, end, turn, splits, run_bits, window, scale, cap,
                KV_HEADS, D, BLOCK, CAPPED, CHUNK,
            )  # fmt: skip
            peak, mass, total = _fold(peak, mass, total, new_peak, new_mass, new_total)
    else:
        peak, mass, total = _one_split(
            q, cached + token, keys, values, blocks, low, end, split, splits, run_bits, window, scale, cap,
            KV_HEADS, D, BLOCK, CAPPED, CHUNK,
        )  # fmt: skip

    if apart > 1:
        part = scratch + (((sequence * short_len + token) * HEADS + head) * apart + split) * (D + _TAIL)
        tl.store(part[:, None] + d, total, inside)
        tl.store(part + D, peak, token < count)
        tl.store(part + D + 1, mass, token < count)
    else:
        tl.store(out + (at * HEADS + head)[:, None] * D + d, total * tl.div_rn(1.0, mass)[:, None], inside)


@inline
def _find(
    starts: Pointer, sequences: Value, index: Value, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tuple[Value, Value]:
    """The sequence and its tile. Sequence s owns the indices from starts[s] * GROUP // ROWS + s, which is enough."""
    sequence = -1
    for base in range(0, sequences, 256):
        s = base + tl.arange(0, 256)
        first = tl.load(starts + s, s < sequences, 0) * GROUP // ROWS + s
        sequence += tl.sum(((s < sequences) & (first <= index)).to(tl.int32), 0)
    return sequence, index - tl.load(starts + sequence) * GROUP // ROWS - sequence


@inline
def _nothing(ROWS: tl.constexpr, LANES: tl.constexpr) -> tuple[Value, Value, Value]:
    """A softmax's state: the peak score, the sum of 2 ** (score - peak), and that sum weighting the values."""
    return (
        tl.full((ROWS,), _FLOOR, tl.float32),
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
def _chunk_start(turn: Value, split: Value, splits: Value, run_bits: Value, CHUNK: tl.constexpr) -> Value:
    return (turn + (((turn >> run_bits) * (splits - 1) + split) << run_bits)) * CHUNK


@inline
def _look_up(blocks: Pointer, seen: Value, end: Value, BLOCK: tl.constexpr) -> Value:
    return tl.load(blocks + seen // BLOCK, seen < end, 0)


@inline
def _one_split(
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
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    CAPPED: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[Value, Value, Value]:
    peak, mass, total = _nothing(q.shape[0], q.shape[1])
    d = tl.arange(0, q.shape[1])[None, :]
    first = _chunks_before(low // CHUNK, split, splits, run_bits)
    base = _chunk_start(first, split, splits, run_bits, CHUNK)
    block = _look_up(blocks, base + tl.arange(0, CHUNK), end, BLOCK)
    for turn in range(first, _chunks_before((end + CHUNK - 1) // CHUNK, split, splits, run_bits)):
        seen = _chunk_start(turn, split, splits, run_bits, CHUNK) + tl.arange(0, CHUNK)
        at = (block.to(tl.int64) * (KV_HEADS * BLOCK) + seen % BLOCK)[:, None] * D + d
        # A turn ahead: otherwise the lookup takes a stage of the pipeline, and no load overlaps a dot.
        block = _look_up(
            blocks, _chunk_start(turn + 1, split, splits, run_bits, CHUNK) + tl.arange(0, CHUNK), end, BLOCK
        )
        # Past `end` the cache may hold NaN, which a weight of 0 would not hide.
        written = (seen < end)[:, None] & (d < D)
        k = tl.load(keys + at, written, 0.0)
        v = tl.load(values + at, written, 0.0)

        scores = dot(q, tl.trans(k), tl.full((q.shape[0], CHUNK), 0.0, tl.float32)) * scale
        if CAPPED:
            scores = cap * tanh(scores)
        # A later position is a negative distance, which is huge once unsigned: one test covers both ends.
        distance = (positions[:, None] - seen[None, :]).to(tl.uint32)
        scores = tl.where(distance < window.to(tl.uint32), scores, -INF)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        fade = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores - new_peak[:, None])
        mass = tl.fma(mass, fade, tl.sum(weights, 1))
        total = dot(weights.to(v.dtype), v, total * fade[:, None])
        peak = new_peak
    return peak, mass, total


@inline
def _fold(
    peak: Value, mass: Value, total: Value, new_peak: Value, new_mass: Value, new_total: Value
) -> tuple[Value, Value, Value]:
    """Joins two states. Joining one with `_nothing` gives back its very bits."""
    top = tl.maximum(peak, new_peak)
    old, new = tl.exp2(peak - top), tl.exp2(new_peak - top)
    return top, tl.fma(mass, old, new_mass * new), tl.fma(total, old[:, None], new_total * new[:, None])


@kernel("starts", "lengths", "short_len", "apart", "run_length")
def _merge(
    out: Pointer,
    scratch: Pointer,
    starts: Pointer,
    lengths: Pointer,
    short_len: Value,
    apart: Value,
    run_length: Value,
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
    real = head < HEADS
    inside = real[:, None] & (d < D)
    peak, mass, total = _nothing(ROWS, LANES)
    for split in tl.range(0, tl.minimum(apart, position // run_length + 1), num_stages=6):
        part = scratch + ((tl.program_id(0) * HEADS + head) * apart + split) * (D + _TAIL)
        new_peak, new_mass = tl.load(part + D, real, 0.0), tl.load(part + D + 1, real, 0.0)
        peak, mass, total = _fold(peak, mass, total, new_peak, new_mass, tl.load(part[:, None] + d, inside, 0.0))
    at = (start + token).to(tl.int64) * HEADS + head
    tl.store(out + at[:, None] * D + d, total * tl.div_rn(1.0, mass)[:, None], inside)
