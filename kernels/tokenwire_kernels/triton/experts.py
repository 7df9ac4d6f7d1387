"""A mixture of experts as two grouped matmuls, routed on the device so that a graph can capture it.

A pair is one of a token's chosen experts, numbered token * top_k + its place in the token's ranking.
Each pair has its own row of results, and a token's rows are added in that order, without atomics.
LoRA is two more grouped matmuls for each, in which a tile loops over the adapters of its pairs.
"""

import torch
import triton.language as tl
from torch import Tensor

from tokenwire_kernels.ops import Activation, PackedWeight
from tokenwire_kernels.triton.epilogue import apply_epilogue
from tokenwire_kernels.triton.language import INF, Pointer, Value, cdiv, flat_tile, kernel, next_power_of_2
from tokenwire_kernels.triton.matmul import accumulate, by_part, choose_tile, tile_position
from tokenwire_kernels.triton.quantized import ScalingArgument, as_bytes, scaling_of


def fused_experts(
    out: Tensor,
    x: Tensor,
    router_logits: Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    top_k: int,
    normalize: bool,
    activation: Activation,
    adapters: Tensor | None,
    num_sms: int,
) -> None:
    tokens, experts = router_logits.shape
    pairs, lanes = tokens * top_k, next_power_of_2(experts)
    ranks, pair_lists = (x.new_empty((experts, tokens), dtype=torch.int32) for _ in range(2))
    topk_weights = x.new_empty(pairs, dtype=torch.float32)
    counts = x.new_empty(experts, dtype=torch.int32)
    rows = max(1, 512 // lanes)
    _route[(cdiv(tokens, rows),)](ranks, topk_weights, router_logits, tokens, experts, top_k, normalize, rows, lanes)
    _list_pairs[(experts,)](pair_lists, counts, ranks, tokens, top_k, 512)

    # Size the tile for twice an expert's average load, because a second tile would read its weights again.
    rows_per_expert = min(tokens, cdiv(2 * pairs, experts))

    def multiply(
        inputs: Tensor,
        pairs_per_input: int,
        matrix: PackedWeight,
        row_adapters: Tensor | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """With `row_adapters`, `matrix` is a LoRA stack, and pairs without an adapter are not written."""
        result = x.new_empty((pairs, matrix.out_features)) if add_to is None else add_to
        # LoRA's matrices are too thin to fill the largest tile.
        rows = rows_per_expert if row_adapters is None else min(rows_per_expert, 64)
        for y, part in by_part(result, matrix):
            tile = choose_tile(rows, part.out_features * experts, x, part, num_sms)
            max_tiles = min(pairs, (pairs + experts * (tile.rows - 1)) // tile.rows)
            _grouped_matmul[(max_tiles * cdiv(part.out_features, tile.columns),)](
                y, inputs, as_bytes(part.weight), part.scale, scaling_of(part), pair_lists, counts, row_adapters,
                tokens, pairs_per_input, matrix.out_features, part.out_features, part.in_features, experts, top_k,
                add_to is not None, lanes, tile.rows, tile.columns, tile.steps, tile.stages, num_warps=tile.warps,
            )  # fmt: skip
        return result

    def grouped(inputs: Tensor, pairs_per_input: int, matrix: PackedWeight) -> Tensor:
        y = multiply(inputs, pairs_per_input, matrix)
        if matrix.lora is not None and adapters is not None:
            a, b = (PackedWeight(each.shape[1], each.shape[2], False, each) for each in (matrix.lora.a, matrix.lora.b))
            multiply(multiply(inputs, pairs_per_input, a, adapters), 1, b, adapters, add_to=y)
        return y

    inner = x.new_empty((pairs, down.in_features))
    apply_epilogue(inner, grouped(x, top_k, gate_up), activation=activation)
    rows, columns = flat_tile(down.out_features)
    _combine[cdiv(tokens, rows), cdiv(down.out_features, columns)](
        out, grouped(inner, 1, down), topk_weights, tokens, top_k, down.out_features, rows, columns
    )


@kernel("logits", "tokens")
def _route(
    ranks: Pointer,  # [experts, tokens] the expert's place in the token's ranking, or -1
    topk_weights: Pointer,  # [pairs]
    logits: Pointer,
    tokens: Value,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, LANES)[None, :]
    mask = (token < tokens) & (expert < EXPERTS)
    x = tl.load(logits + token * EXPERTS + expert, mask, -INF)
    probability = tl.exp(x - tl.max(x, 1, keep_dims=True))
    # A padding row may hold NaN, and must still name TOP_K distinct experts: its pairs are indices.
    x = tl.where(x == x, x, -INF)
    rank = tl.full((ROWS, LANES), -1, tl.int32)
    for k in range(TOP_K):
        best = tl.max(tl.where(rank < 0, x, -INF), 1, keep_dims=True)
        chosen = tl.min(tl.where((rank < 0) & (x == best), expert, LANES), 1, keep_dims=True)
        rank = tl.where(expert == chosen, k, rank)
    if NORMALIZE:
        probability = tl.where(rank >= 0, probability, 0.0)
    tl.store(
        topk_weights + token * TOP_K + rank, probability / tl.sum(probability, 1, keep_dims=True), mask & (rank >= 0)
    )
    tl.store(ranks + expert * tokens + token, rank, mask)


@kernel("tokens")
def _list_pairs(
    pair_lists: Pointer,  # [experts, tokens] each expert's pairs
    counts: Pointer,
    ranks: Pointer,
    tokens: Value,
    TOP_K: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    count = 0
    for start in range(0, tokens, LANES):
        token = start + tl.arange(0, LANES)
        rank = tl.load(ranks + expert * tokens + token, token < tokens, -1)
        chosen = (rank >= 0).to(tl.int32)
        tl.store(pair_lists + expert * tokens + count + tl.cumsum(chosen, 0) - 1, token * TOP_K + rank, rank >= 0)
        count += tl.sum(chosen, 0)
    tl.store(counts + expert, count)


@kernel("adapters", "tokens", "pairs_per_input")
def _grouped_matmul(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    scales: Pointer,
    scaling: ScalingArgument,
    pair_lists: Pointer,
    counts: Pointer,
    adapters: Pointer,
    tokens: Value,
    pairs_per_input: Value,
    out_stride: Value,
    columns: Value,
    depth: Value,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ADD: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    column_tiles = (columns + COLUMNS - 1) // COLUMNS
    row_tile, column_tile = tile_position(tl.num_programs(0) // column_tiles, column_tiles)
    lane = tl.arange(0, LANES)
    tiles = (tl.load(counts + lane, lane < EXPERTS, 0) + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert < EXPERTS:  # the grid is sized for the worst case
        at = (row_tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
        row_mask = at < tl.load(counts + expert)
        pair = tl.load(pair_lists + expert * tokens + at, row_mask, 0)
        row = (pair // pairs_per_input).to(tl.int64)
        column = column_tile * COLUMNS + tl.arange(0, COLUMNS)
        column_mask = column < columns
        if adapters is None:
            stacked = expert.to(tl.int64) * columns + column
            total = accumulate(
                x, row, row_mask, weight, scales, scaling, expert, stacked, column_mask, depth, 0, depth, STEPS, STAGES
            )
            tl.store(
                out + pair.to(tl.int64)[None, :] * out_stride + column[:, None],
                total,
                column_mask[:, None] & row_mask[None, :],
            )
        else:
            pending = tl.load(adapters + pair // TOP_K, row_mask, -1)
            adapter = tl.max(pending)
            while adapter >= 0:
                has_adapter = pending == adapter
                stacked = (adapter.to(tl.int64) * EXPERTS + expert) * columns + column
                total = accumulate(
                    x, row, has_adapter, weight, None, None, 0, stacked, column_mask, depth, 0, depth, STEPS, STAGES
                )
                results = out + pair.to(tl.int64)[None, :] * out_stride + column[:, None]
                if ADD:
                    total += tl.load(results, column_mask[:, None] & has_adapter[None, :]).to(tl.float32)
                tl.store(results, total, column_mask[:, None] & has_adapter[None, :])
                pending = tl.where(has_adapter, -1, pending)
                adapter = tl.max(pending)


@kernel("tokens")
def _combine(
    out: Pointer,
    y: Pointer,
    topk_weights: Pointer,
    tokens: Value,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (token < tokens) & (column < WIDTH)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        total += tl.load(topk_weights + pair, token < tokens) * tl.load(y + pair * WIDTH + column, mask).to(tl.float32)
    tl.store(out + token * WIDTH + column, total, mask)
