"""A mixture of experts as two grouped matmuls, routed on the device so that a graph can capture it.

A pair is one of a token's chosen experts, numbered token * top_k + its place in the token's ranking.
Each pair has its own row of results, and a token's rows are added in that order, without atomics.
LoRA is two more grouped matmuls for each, in which a tile takes a turn for every adapter among its pairs.
"""

import torch
import triton.language as tl
from torch import Tensor

from tokenwire_kernels.ops import Activation, PackedWeight
from tokenwire_kernels.triton.epilogue import finish
from tokenwire_kernels.triton.language import INF, Pointer, Value, cdiv, flat_tile, kernel, power_of_two
from tokenwire_kernels.triton.matmul import choose_tile, place, product


def mix(
    out: Tensor,
    x: Tensor,
    router_logits: Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    top_k: int,
    normalize: bool,
    activation: Activation,
    adapters: Tensor | None,
    processors: int,
) -> None:
    tokens, experts = router_logits.shape
    pairs, lanes = tokens * top_k, power_of_two(experts)
    places, lists = (x.new_empty((experts, tokens), dtype=torch.int32) for _ in range(2))
    shares = x.new_empty(pairs, dtype=torch.float32)
    counts = x.new_empty(experts, dtype=torch.int32)
    rows = max(1, 512 // lanes)
    _route[(cdiv(tokens, rows),)](places, shares, router_logits, tokens, experts, top_k, normalize, rows, lanes)
    _list_pairs[(experts,)](lists, counts, places, tokens, top_k, 512)

    # A second tile reads an expert's weights again, so leave room for one with twice its share.
    busy = min(tokens, cdiv(2 * pairs, experts))

    def multiply(
        inputs: Tensor,
        pairs_per_input: int,
        weight: Tensor,
        scale: Tensor | None = None,
        by: Tensor | None = None,
        onto: Tensor | None = None,
    ) -> Tensor:
        """With `by`, the adapters, `weight` is a LoRA stack, and the rows of pairs without one are not written."""
        _, columns, depth = weight.shape
        y = x.new_empty((pairs, columns)) if onto is None else onto
        # LoRA's matrices are too thin to fill the largest tile.
        tile = choose_tile(busy if by is None else min(busy, 64), columns * experts, x, scale is not None, processors)
        most_tiles = min(pairs, (pairs + experts * (tile.rows - 1)) // tile.rows)
        _grouped_matmul[(most_tiles * cdiv(columns, tile.columns),)](
            y, inputs, weight, scale, lists, counts, by, tokens, pairs_per_input, columns, depth, experts, top_k,
            onto is not None, lanes, tile.rows, tile.columns, tile.steps, tile.stages, num_warps=tile.warps,
        )  # fmt: skip
        return y

    def grouped(inputs: Tensor, pairs_per_input: int, matrix: PackedWeight) -> Tensor:
        y = multiply(inputs, pairs_per_input, matrix.weight, matrix.scale)
        if matrix.lora is not None and adapters is not None:
            low = multiply(inputs, pairs_per_input, matrix.lora.a, by=adapters)
            multiply(low, 1, matrix.lora.b, by=adapters, onto=y)
        return y

    inner = x.new_empty((pairs, down.in_features))
    finish(inner, grouped(x, top_k, gate_up), activation=activation)
    rows, columns = flat_tile(down.out_features)
    _combine[cdiv(tokens, rows), cdiv(down.out_features, columns)](
        out, grouped(inner, 1, down), shares, tokens, top_k, down.out_features, rows, columns
    )


@kernel("logits", "tokens")
def _route(
    places: Pointer,  # [experts, tokens] the expert's place in the token's ranking, or -1
    shares: Pointer,  # [pairs]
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
    inside = (token < tokens) & (expert < EXPERTS)
    x = tl.load(logits + token * EXPERTS + expert, inside, -INF)
    share = tl.exp(x - tl.max(x, 1, keep_dims=True))
    # A padding row may hold NaN, and must still name TOP_K distinct experts: its pairs are indices.
    x = tl.where(x == x, x, -INF)
    rank = tl.full((ROWS, LANES), -1, tl.int32)
    for turn in range(TOP_K):
        best = tl.max(tl.where(rank < 0, x, -INF), 1, keep_dims=True)
        chosen = tl.min(tl.where((rank < 0) & (x == best), expert, LANES), 1, keep_dims=True)
        rank = tl.where(expert == chosen, turn, rank)
    if NORMALIZE:
        share = tl.where(rank >= 0, share, 0.0)
    tl.store(shares + token * TOP_K + rank, share / tl.sum(share, 1, keep_dims=True), inside & (rank >= 0))
    tl.store(places + expert * tokens + token, rank, inside)


@kernel("tokens")
def _list_pairs(
    lists: Pointer,  # [experts, tokens] each expert's pairs
    counts: Pointer,
    places: Pointer,
    tokens: Value,
    TOP_K: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    count = 0
    for start in range(0, tokens, LANES):
        token = start + tl.arange(0, LANES)
        rank = tl.load(places + expert * tokens + token, token < tokens, -1)
        chosen = (rank >= 0).to(tl.int32)
        tl.store(lists + expert * tokens + count + tl.cumsum(chosen, 0) - 1, token * TOP_K + rank, rank >= 0)
        count += tl.sum(chosen, 0)
    tl.store(counts + expert, count)


@kernel("adapters", "tokens", "pairs_per_input")
def _grouped_matmul(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    scales: Pointer,
    lists: Pointer,
    counts: Pointer,
    adapters: Pointer,
    tokens: Value,
    pairs_per_input: Value,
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
    row_tile, column_tile = place(tl.num_programs(0) // column_tiles, column_tiles)
    lane = tl.arange(0, LANES)
    tiles = (tl.load(counts + lane, lane < EXPERTS, 0) + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert < EXPERTS:  # the grid is sized for the worst case
        at = (row_tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
        live = at < tl.load(counts + expert)
        pair = tl.load(lists + expert * tokens + at, live, 0)
        row = (pair // pairs_per_input).to(tl.int64)
        column = column_tile * COLUMNS + tl.arange(0, COLUMNS)
        real = column < columns
        if adapters is None:
            stacked = expert.to(tl.int64) * columns + column
            total = product(x, row, live, weight, scales, stacked, real, depth, 0, depth, STEPS, STAGES)
            tl.store(out + pair.to(tl.int64)[None, :] * columns + column[:, None], total, real[:, None] & live[None, :])
        else:
            pending = tl.load(adapters + pair // TOP_K, live, -1)
            adapter = tl.max(pending)
            while adapter >= 0:
                mine = pending == adapter
                stacked = (adapter.to(tl.int64) * EXPERTS + expert) * columns + column
                total = product(x, row, mine, weight, None, stacked, real, depth, 0, depth, STEPS, STAGES)
                results = out + pair.to(tl.int64)[None, :] * columns + column[:, None]
                if ADD:
                    total += tl.load(results, real[:, None] & mine[None, :]).to(tl.float32)
                tl.store(results, total, real[:, None] & mine[None, :])
                pending = tl.where(mine, -1, pending)
                adapter = tl.max(pending)


@kernel("tokens")
def _combine(
    out: Pointer,
    y: Pointer,
    shares: Pointer,
    tokens: Value,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < WIDTH)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        total += tl.load(shares + pair, token < tokens) * tl.load(y + pair * WIDTH + column, inside).to(tl.float32)
    tl.store(out + token * WIDTH + column, total, inside)
