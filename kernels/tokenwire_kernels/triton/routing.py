"""Turns rows of logits into weights: for experts, and for residual streams. A tile is some tokens' whole rows."""

import triton.language as tl
from torch import Tensor

from tokenwire_kernels.ops import RoutingParams
from tokenwire_kernels.triton.language import INF, Pointer, Value, cdiv, inline, kernel, next_power_of_2, softplus


def route(chosen: Tensor, weights: Tensor, logits: Tensor, params: RoutingParams, preset: Tensor | None) -> None:
    tokens, experts = logits.shape
    lanes = next_power_of_2(experts)
    rows = max(1, 512 // lanes)
    _route[(cdiv(tokens, rows),)](
        chosen, weights, logits, params.bias, params.expert_scales, preset, tokens, float(params.scale), experts,
        chosen.shape[1], params.scoring, params.normalize, params.groups, params.top_groups, rows, lanes,
    )  # fmt: skip


def stream_weights(x: Tensor, streams: int, scales: Tensor, bias: Tensor, rounds: int, eps: float) -> None:
    _stream_weights[(cdiv(len(x), 8),)](
        x, scales, bias, len(x), float(eps), rounds, streams, x.shape[1], 8, next_power_of_2(streams)
    )


@kernel("logits", "tokens")
def _route(
    chosen: Pointer,
    weights: Pointer,
    logits: Pointer,
    bias: Pointer,
    expert_scales: Pointer,
    preset: Pointer,
    tokens: Value,
    scale: Value,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, LANES)[None, :]
    mask = (token < tokens) & (expert < EXPERTS)
    x = tl.load(logits + token * EXPERTS + expert, mask, -INF)
    if SCORING != "softmax":
        scores = 1 / (1 + tl.exp(-x)) if SCORING == "sigmoid" else tl.sqrt(softplus(x))
        divisor = tl.full((ROWS, 1), 1.0, tl.float32)
    else:
        scores = tl.exp(x - tl.max(x, 1, keep_dims=True))
        divisor = tl.sum(scores, 1, keep_dims=True)
    if preset is not None:  # it may name an expert twice
        place = tl.arange(0, LANES)[None, :]
        is_place = (token < tokens) & (place < TOP_K)
        named = tl.load(preset + token * TOP_K + place, is_place, 0.0).to(tl.int32)
        tl.store(chosen + token * TOP_K + place, named, is_place)
        named = tl.minimum(tl.maximum(named, 0), EXPERTS - 1)
        picked = tl.where(is_place, tl.gather(scores, named, 1), 0.0)
        picked = picked / (tl.sum(picked, 1, keep_dims=True) + 1e-20 if NORMALIZE else divisor) * scale
        if expert_scales is not None:
            picked *= tl.load(expert_scales + named)
        tl.store(weights + token * TOP_K + place, picked, is_place)
        return
    if bias is not None:
        x = scores / divisor + tl.load(bias + expert, expert < EXPERTS, -INF)
    # A padding row may hold NaN, and must still name TOP_K distinct experts: they are indices.
    x = tl.where(x == x, x, -INF)
    if GROUPS > 1:
        x = _keep_best_groups(x, expert, bias is not None, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)
    rank = tl.full((ROWS, LANES), -1, tl.int32)
    for k in range(TOP_K):
        rank = tl.where(expert == _first_best(x, rank < 0, expert), k, rank)
    if NORMALIZE:
        divisor = tl.sum(tl.where(rank >= 0, scores, 0.0), 1, keep_dims=True) + 1e-20
    shares = scores / divisor * scale
    if expert_scales is not None:
        shares *= tl.load(expert_scales + expert, expert < EXPERTS)
    tl.store(weights + token * TOP_K + rank, shares, mask & (rank >= 0))
    tl.store(chosen + token * TOP_K + rank, expert, mask & (rank >= 0))


@inline
def _first_best(x: Value, eligible: Value, ids: Value) -> Value:
    best = tl.max(tl.where(eligible, x, -INF), 1, keep_dims=True)
    return tl.min(tl.where(eligible & (x == best), ids, 0x7FFFFFFF), 1, keep_dims=True)


@inline
def _keep_best_groups(
    x: Value, expert: Value, BEST_TWO: tl.constexpr, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP: tl.constexpr
) -> Value:
    group = expert // SIZE
    merits = tl.full(x.shape, -INF, tl.float32)  # each expert's lane has its group's
    for index in range(GROUPS):
        merit = tl.max(tl.where(group == index, x, -INF), 1, keep_dims=True)
        if BEST_TWO:
            others = (group == index) & (expert != _first_best(x, group == index, expert))
            merit += tl.max(tl.where(others, x, -INF), 1, keep_dims=True)
        merits = tl.where(group == index, merit, merits)
    left_out = tl.full(x.shape, 1, tl.int1)
    for _ in range(TOP):
        left_out &= group != _first_best(merits, left_out, group)
    return tl.where(left_out, -INF, x)


@kernel("tokens", "rounds")
def _stream_weights(
    x: Pointer,
    scales: Pointer,
    bias: Pointer,
    tokens: Value,
    eps: Value,
    rounds: Value,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]
    i, j = tl.arange(0, LANES)[None, :, None], tl.arange(0, LANES)[None, None, :]
    row, mask = x + token * WIDTH, (token < tokens) & (j < N)
    read = tl.load(row + j, mask, 0.0) * tl.load(scales) + tl.load(bias + j, j < N, 0.0)
    if WIDTH > N:
        write = tl.load(row + N + j, mask, 0.0) * tl.load(scales + 1) + tl.load(bias + N + j, j < N, 0.0)
        at, inside = 2 * N + i * N + j, (i < N) & (j < N)
        mix = tl.load(row + at, mask & inside, 0.0) * tl.load(scales + 2) + tl.load(bias + at, inside, 0.0)
        mix = tl.where(j < N, mix, -INF)
        mix = tl.exp(mix - tl.max(mix, 2, keep_dims=True))
        mix = tl.where(inside, mix / tl.sum(mix, 2, keep_dims=True) + eps, 0.0)
        mix /= tl.sum(mix, 1, keep_dims=True) + eps
        for _ in range(rounds - 1):
            mix /= tl.sum(mix, 2, keep_dims=True) + eps
            mix /= tl.sum(mix, 1, keep_dims=True) + eps
        tl.debug_barrier()  # several threads hold each number, and all must have read it
        tl.store(row + N + j, 2 / (1 + tl.exp(-write)), mask)
        tl.store(row + at, mix, mask & inside)
    tl.debug_barrier()
    tl.store(row + j, 1 / (1 + tl.exp(-read)) + eps, mask)
