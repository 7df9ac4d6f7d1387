"""The sparse indexer: one launch scores each token's positions, and another keeps the best.

Scores are stored as integers that sort as they do. Tokens go through in groups, so that those take bounded memory.
"""

import torch
import triton.language as tl
from torch import Tensor

from tokenwire_kernels.ops import LatentCache, TokenBatch
from tokenwire_kernels.triton.language import Pointer, Value, cdiv, dot, kernel, next_power_of_2
from tokenwire_kernels.triton.latent import PAGED_ARGUMENTS, find_context, find_slots, load_latents, paged_arguments
from tokenwire_kernels.triton.quantized import as_bytes

_MAX_SCORES = 64 << 20
_CHUNK = 64


def select_tokens(
    selected: Tensor, queries: Tensor, weights: Tensor, cache: LatentCache, batch: TokenBatch, num_sms: int
) -> None:
    (tokens, heads, width), top_k = queries.shape, selected.shape[1]
    longest = batch.block_table.shape[1] * cache.block_size
    at_once = max(1, min(tokens, _MAX_SCORES // longest))
    ranks = queries.new_empty((at_once, longest), dtype=torch.int32)
    for first in range(0, tokens, at_once):
        count = min(at_once, tokens - first)
        _score_positions[count, min(cdiv(2 * num_sms, count), cdiv(longest, _CHUNK))](
            ranks, queries, weights, weights.stride(0), as_bytes(cache.rows), *paged_arguments(batch), first, top_k,
            cache.rate, cache.stride, heads, width, cache.block_size, _CHUNK,
            max(16, next_power_of_2(heads)), max(16, next_power_of_2(width)),
            num_stages=2,
        )  # fmt: skip
        _keep_best[(count,)](selected, ranks, *paged_arguments(batch), first, top_k, cache.rate, cache.block_size, 512)


@kernel(*PAGED_ARGUMENTS, "first_token")
def _score_positions(
    ranks: Pointer,  # [tokens of this group, table_width * BLOCK]
    queries: Pointer,
    weights: Pointer,
    weights_row: Value,
    cache: Pointer,
    starts: Pointer,
    lengths: Pointer,
    table_rows: Pointer,
    table: Pointer,
    table_width: Value,
    sequences: Value,
    first_token: Value,
    TOP_K: tl.constexpr,
    RATE: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    token = first_token + tl.program_id(0)
    blocks, count = find_context(token, starts, lengths, table_rows, table, table_width, sequences)
    count //= RATE
    if count <= TOP_K:
        return
    ranks += tl.program_id(0).to(tl.int64) * table_width * BLOCK
    head, d = tl.arange(0, ROWS)[:, None], tl.arange(0, LANES)[None, :]
    q = tl.load(queries + (token.to(tl.int64) * HEADS + head) * D + d, (head < HEADS) & (d < D), 0.0)
    weight = tl.load(weights + token.to(tl.int64) * weights_row + head, head < HEADS, 0.0).to(tl.float32)
    for first in range(tl.program_id(1) * CHUNK, count, tl.num_programs(1) * CHUNK):
        positions = first + tl.arange(0, CHUNK)
        seen = positions < count
        rows = cache + (find_slots(blocks, positions * RATE + (RATE - 1), seen, BLOCK) // STRIDE)[:, None] * D
        keys = load_latents(rows + d, seen[:, None] & (d < D), q.dtype)
        products = dot(q, tl.trans(keys), tl.full((ROWS, CHUNK), 0.0, tl.float32))
        bits = tl.sum(tl.maximum(products, 0.0) * weight, 0).to(tl.int32, bitcast=True)
        tl.store(ranks + positions, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), seen)


@kernel(*PAGED_ARGUMENTS, "first_token")
def _keep_best(
    selected: Pointer,
    ranks: Pointer,
    starts: Pointer,
    lengths: Pointer,
    table_rows: Pointer,
    table: Pointer,
    table_width: Value,
    sequences: Value,
    first_token: Value,
    TOP_K: tl.constexpr,
    RATE: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    token = first_token + tl.program_id(0)
    _, count = find_context(token, starts, lengths, table_rows, table, table_width, sequences)
    count //= RATE
    selected += token.to(tl.int64) * TOP_K
    ranks += tl.program_id(0).to(tl.int64) * table_width * BLOCK
    lane = tl.arange(0, LANES)
    if count <= TOP_K:
        for first in range(0, count, LANES):
            tl.store(selected + first + lane, first + lane, first + lane < count)
        return

    # Finds the TOP_K-th rank four bits at a time, and counts the ranks above it.
    lowest = tl.full((), -(2**31), tl.int32)
    digit = tl.arange(0, 16)
    cutoff, above = lowest, 0
    for step in range(8):
        candidates = cutoff + (digit << (28 - 4 * step))  # wraps around, as an unsigned sum would
        reaching = tl.full((16,), 0, tl.int32)
        for first in range(0, count, LANES):
            rank = tl.load(ranks + first + lane, first + lane < count, lowest)
            reaching += tl.sum((rank[None, :] >= candidates[:, None]).to(tl.int32), 1)
        cutoff = tl.max(tl.where(reaching >= TOP_K, candidates, lowest), 0)
        above = tl.maximum(above, tl.max(tl.where(reaching < TOP_K, reaching, 0), 0))

    kept, ties = 0, TOP_K - above
    for first in range(0, count, LANES):
        rank = tl.load(ranks + first + lane, first + lane < count, lowest)
        is_tie = (rank == cutoff).to(tl.int32)
        keep = ((rank > cutoff) | ((rank == cutoff) & (tl.cumsum(is_tie, 0) <= ties))).to(tl.int32)
        tl.store(selected + kept + tl.cumsum(keep, 0) - 1, first + lane, keep > 0)
        kept += tl.sum(keep, 0)
        ties -= tl.sum(is_tie, 0)
