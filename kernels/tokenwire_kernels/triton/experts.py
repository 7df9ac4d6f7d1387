"""A mixture of experts as two grouped matmuls, with its rows sorted on the device so that a graph can capture it.

A pair is one of a token's chosen experts, numbered token * top_k + its place in the token's ranking.
Each pair has its own row of results, and a token's rows are added in that order, without atomics.
LoRA is two more grouped matmuls for each, in which a tile loops over the adapters of its pairs.
A padding token's pairs are in no list, so they read no expert's weights.
"""

import triton.language as tl
from torch import Tensor

from tokenwire_kernels.ops import PADDING, Activation, PackedWeight
from tokenwire_kernels.triton.epilogue import apply_epilogue
from tokenwire_kernels.triton.fp8 import accumulate_fp8
from tokenwire_kernels.triton.language import Pointer, Value, cdiv, flat_tile, inline, kernel, next_power_of_2
from tokenwire_kernels.triton.matmul import accumulate, by_part, choose_tile, operands, tile_position
from tokenwire_kernels.triton.quantized import ScalingArgument, scaling_of

_PADDING = tl.constexpr(PADDING)


class _Pairs:
    """A step's pairs, listed by expert, and their products with stacks of matrices."""

    def __init__(
        self, tokens: int, chosen: Tensor | None, experts: int, adapters: Tensor | None, num_sms: int, fp8: bool = False
    ) -> None:
        """Without `chosen`, each token takes every expert, and no list is needed."""
        self._tokens, self._top_k = tokens, experts if chosen is None else chosen.shape[1]
        self._experts, self._adapters, self._num_sms, self._fp8 = experts, adapters, num_sms, fp8
        self._lists = self._counts = None
        if chosen is not None:
            self._lists, self._counts = chosen.new_empty(chosen.numel()), chosen.new_empty(experts)
            _list_pairs[(experts,)](self._lists, self._counts, chosen, adapters, tokens, self._top_k, 1024)

    def project(self, inputs: Tensor, pairs_per_input: int, matrix: PackedWeight, out: Tensor | None = None) -> Tensor:
        """[pairs, out features], with the bias and the LoRA update."""
        y = self._multiply(inputs, pairs_per_input, matrix, out)
        if matrix.lora is not None and self._adapters is not None:
            a, b = (PackedWeight(each.shape[1], each.shape[2], False, each) for each in (matrix.lora.a, matrix.lora.b))
            self._multiply(self._multiply(inputs, pairs_per_input, a, None, self._adapters), 1, b, y, self._adapters)
        return y

    def _multiply(
        self,
        inputs: Tensor,
        pairs_per_input: int,
        matrix: PackedWeight,
        out: Tensor | None,
        adapters: Tensor | None = None,
    ) -> Tensor:
        """With `adapters`, `matrix` is a LoRA stack: it adds to `out`, and skips the pairs without an adapter."""
        tokens, experts, pairs = self._tokens, self._experts, self._tokens * self._top_k
        result = inputs.new_empty((pairs, matrix.out_features)) if out is None else out
        # Size the tile for twice an expert's average load, because a second tile would read its weights again.
        rows = min(tokens, cdiv(2 * pairs, experts))
        if adapters is not None:  # LoRA's matrices are too thin to fill the largest tile
            rows = min(rows, 64)
        first = 0
        for y, part in by_part(result, matrix):
            tile = choose_tile(rows, part.out_features * experts, inputs, part, self._num_sms)
            max_tiles = min(pairs, (pairs + experts * (tile.rows - 1)) // tile.rows)
            bias, first = None if matrix.bias is None else matrix.bias[:, first:], first + part.out_features
            _grouped_matmul[(max_tiles * cdiv(part.out_features, tile.columns),)](
                y, *operands(inputs, part, self._fp8), part.scale, scaling_of(part), bias, self._lists, self._counts,
                adapters, tokens, pairs_per_input, matrix.out_features, part.out_features, part.in_features, experts,
                self._top_k, adapters is not None and out is not None, next_power_of_2(experts),
                tile.rows, tile.columns, tile.steps, tile.stages, num_warps=tile.warps,
            )  # fmt: skip
        return result


def fused_experts(
    out: Tensor,
    x: Tensor,
    chosen: Tensor,
    weights: Tensor | None,
    up: PackedWeight,
    down: PackedWeight,
    activation: Activation,
    adapters: Tensor | None,
    num_sms: int,
    fp8: bool,
) -> None:
    (tokens, top_k), pairs = chosen.shape, _Pairs(len(chosen), chosen, up.experts, adapters, num_sms, fp8)
    inner = x.new_empty((tokens * top_k, down.in_features))
    apply_epilogue(inner, pairs.project(x, top_k, up), activation=activation)
    rows, columns = flat_tile(down.out_features)
    _combine[cdiv(tokens, rows), cdiv(down.out_features, columns)](
        out, pairs.project(inner, 1, down), weights, adapters, tokens, top_k, down.out_features, rows, columns
    )


def linear_by_head(out: Tensor, x: Tensor, stack: PackedWeight, adapters: Tensor | None, num_sms: int) -> None:
    """Each token chooses every matrix of the stack."""
    _Pairs(len(x), None, stack.experts, adapters, num_sms).project(x.flatten(0, 1), 1, stack, out.flatten(0, 1))


@inline
def _is_live(adapters: Pointer, token: Value, tokens: Value) -> Value:
    live = token < tokens
    if adapters is not None:
        live &= tl.load(adapters + token, live, _PADDING) != _PADDING
    return live


@kernel("adapters", "tokens")
def _list_pairs(
    pair_lists: Pointer,  # [pairs], sorted by expert
    counts: Pointer,
    chosen: Pointer,
    adapters: Pointer,
    tokens: Value,
    TOP_K: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    first, count = 0, 0
    for start in range(0, tokens * TOP_K, LANES):
        pair = start + tl.arange(0, LANES)
        theirs = tl.load(chosen + pair, _is_live(adapters, pair // TOP_K, tokens), -1)
        first += tl.sum(((theirs >= 0) & (theirs < expert)).to(tl.int32), 0)
    for start in range(0, tokens * TOP_K, LANES):
        pair = start + tl.arange(0, LANES)
        own = tl.load(chosen + pair, _is_live(adapters, pair // TOP_K, tokens), -1) == expert
        tl.store(pair_lists + first + count + tl.cumsum(own.to(tl.int32), 0) - 1, pair, own)
        count += tl.sum(own.to(tl.int32), 0)
    tl.store(counts + expert, count)


@kernel("adapters", "tokens", "pairs_per_input")
def _grouped_matmul(
    out: Pointer,
    x: Pointer,
    x_scales: Pointer,
    weight: Pointer,
    scales: Pointer,
    scaling: ScalingArgument,
    bias: Pointer,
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
    sizes = tl.where(lane < EXPERTS, tokens, 0) if counts is None else tl.load(counts + lane, lane < EXPERTS, 0)
    tiles = (sizes + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles, 0) <= row_tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert < EXPERTS:  # the grid is sized for the worst case
        at = (row_tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
        if counts is None:
            row_mask, pair = at < tokens, at * EXPERTS + expert
        else:
            row_mask = at < tl.load(counts + expert)
            pair = tl.load(pair_lists + tl.sum(tl.where(earlier, sizes, 0), 0) + at, row_mask, 0)
        row = (pair // pairs_per_input).to(tl.int64)
        column = column_tile * COLUMNS + tl.arange(0, COLUMNS)
        column_mask = column < columns
        if adapters is None:
            stacked = expert.to(tl.int64) * columns + column
            if x_scales is None:
                total = accumulate(
                    x, row, row_mask, weight, scales, scaling, expert, stacked, column_mask, depth, 0, depth,
                    STEPS, STAGES,
                )  # fmt: skip
            else:
                total = accumulate_fp8(x, x_scales, row, row_mask, weight, scaling, stacked, column_mask, STEPS, STAGES)
            if bias is not None:
                total += tl.load(bias + expert * out_stride + column, column_mask)[:, None]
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


@kernel("adapters", "tokens")
def _combine(
    out: Pointer,
    y: Pointer,
    topk_weights: Pointer,
    adapters: Pointer,
    tokens: Value,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = _is_live(adapters, token, tokens)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        weight = 1.0 if topk_weights is None else tl.load(topk_weights + pair, live, 0.0)
        total += weight * tl.load(y + pair * WIDTH + column, live & (column < WIDTH), 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, total, (token < tokens) & (column < WIDTH))
