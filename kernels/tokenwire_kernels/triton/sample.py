"""Gumbel-max sampling with top-k, top-p and min-p, without a sort.

A token's gap is (largest logit - its logit) / temperature. Gaps are never negative, so their bits
order as integers do, and all three filters reduce to one upper limit on those bits. Four launches find:
the largest logit of each chunk of a row; the row's limit; each chunk's best noisy token within the
limit; and the best of the chunks. A greedy row does nothing in the middle two.
"""

import torch
import triton.language as tl
from torch import Tensor

from tokenwire_kernels.ops import SamplingTensors
from tokenwire_kernels.triton.language import INF, Pointer, Value, cdiv, first_max, inline, kernel, next_power_of_2

_MAX_GAP = tl.constexpr(0x7F7FFFFF)  # the bits of the largest finite fp32


def sample(logits: Tensor, sampling: SamplingTensors, num_sms: int) -> Tensor:
    (count, size), stride = logits.shape, logits.stride(0)
    tokens, limits = (logits.new_empty(count, dtype=torch.int32) for _ in range(2))
    if not count:
        return tokens
    chunk, lanes = min(next_power_of_2(size), 2048), min(next_power_of_2(size), 8192)
    chunks = cdiv(size, chunk)
    max_logits, scores = logits.new_empty(count), logits.new_empty((count, chunks))
    winners = torch.empty_like(scores, dtype=torch.int32)
    scratch = logits.new_empty((min(count, 2 * num_sms), cdiv(size, lanes) * lanes), dtype=torch.int32)

    _greedy_chunks[count, chunks](scores, winners, logits, stride, size, chunk)
    _limits[(len(scratch),)](
        limits, max_logits, scratch, scores, logits, stride, sampling.temperature, sampling.top_k, sampling.top_p,
        sampling.min_p, count, size, chunks, next_power_of_2(chunks), lanes, num_warps=max(1, lanes // 512),
    )  # fmt: skip
    _noisy_chunks[count, chunks](
        scores,
        winners,
        logits,
        stride,
        limits,
        max_logits,
        sampling.temperature,
        sampling.keys,
        size,
        chunk,
        num_warps=8,
    )
    _pick[(count,)](tokens, scores, winners, max_logits, chunks, next_power_of_2(chunks), num_warps=1)
    return tokens


@kernel("logits", "stride", "size")
def _greedy_chunks(
    scores: Pointer, winners: Pointer, logits: Pointer, stride: Value, size: Value, CHUNK: tl.constexpr
) -> None:
    row = tl.program_id(0)
    token = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    x = tl.load(logits + row.to(tl.int64) * stride + token, token < size, -INF)
    # A maximum skips NaN. As +inf it marks the row as bad.
    score, winner = first_max(tl.where(x == x, x, INF), token)
    at = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores + at, score)
    tl.store(winners + at, winner)


@kernel("logits", "stride", "temperatures", "top_ks", "top_ps", "min_ps", "count", "size")
def _limits(
    limits: Pointer,
    max_logits: Pointer,
    scratch: Pointer,
    scores: Pointer,
    logits: Pointer,
    stride: Value,
    temperatures: Pointer,
    top_ks: Pointer,
    top_ps: Pointer,
    min_ps: Pointer,
    count: Value,
    size: Value,
    CHUNKS: tl.constexpr,
    CHUNK_LANES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    scratch += tl.program_id(0).to(tl.int64) * ((size + LANES - 1) // LANES) * LANES
    chunk = tl.arange(0, CHUNK_LANES)
    for row in range(tl.program_id(0), count, tl.num_programs(0)):
        max_logit = tl.max(tl.load(scores + row * CHUNKS + chunk, chunk < CHUNKS, -INF), 0)
        temperature, top_k, top_p = tl.load(temperatures + row), tl.load(top_ks + row), tl.load(top_ps + row)
        top_k = tl.where(top_k < size, top_k, 0)
        limit = tl.minimum(_bits(tl.log(tl.load(min_ps + row))), _MAX_GAP)
        if (temperature > 0) & (tl.abs(max_logit) < INF) & ((top_k > 0) | (top_p < 1)):
            source = logits + stride.to(tl.int64) * row
            limit = tl.minimum(
                limit, _top_k_top_p_limit(source, scratch, size, max_logit, temperature, top_k, top_p, LANES)
            )
        tl.store(max_logits + row, max_logit)
        tl.store(limits + row, limit)


@inline
def _top_k_top_p_limit(
    logits: Pointer,
    scratch: Pointer,
    size: Value,
    max_logit: Value,
    temperature: Value,
    top_k: Value,
    top_p: Value,
    LANES: tl.constexpr,
) -> Value:
    """The limit that top-k and top-p set. A cheap bound leaves few tokens, and an exact search runs on those.

    Threads pass data through `scratch`, so a barrier stands between each write and the reads on either side.
    """
    lane = tl.arange(0, LANES)
    min_gaps = tl.full((LANES,), INF, tl.float32)
    masses = tl.full((LANES,), 0.0, tl.float32)
    for start in range(0, size, LANES):
        gap = _gap(logits, start + lane, size, max_logit, temperature)
        min_gaps = tl.minimum(min_gaps, gap)
        masses += tl.exp(-gap)
    mass = tl.sum(masses, 0)
    if top_k > 0:
        # Each lane's best is a different token, so the k-th best of these bounds the k-th best overall.
        tl.store(scratch + lane, _bits(min_gaps))
        tl.debug_barrier()
        limit = _search(scratch, LANES, top_k.to(tl.float32), False, LANES)
        tl.debug_barrier()
    else:
        # The tokens with a larger gap together have less than half of the mass that top-p drops.
        limit = _bits(tl.log(2 * size.to(tl.float32) / ((1 - top_p) * mass)))

    kept = 0
    for start in range(0, size, LANES):
        bits = _bits(_gap(logits, start + lane, size, max_logit, temperature))
        keep = (bits <= limit).to(tl.int32)
        found = tl.sum(keep, 0)
        if found > 0:
            tl.store(scratch + kept + tl.cumsum(keep, 0) - 1, bits, bits <= limit)
        kept += found
    tl.debug_barrier()
    if top_k > 0:
        limit = tl.minimum(limit, _search(scratch, kept, top_k.to(tl.float32), False, LANES))
        mass = _measure(scratch, kept, limit, True, LANES)
    if top_p < 1:
        limit = tl.minimum(limit, _search(scratch, kept, top_p * mass, True, LANES))
    tl.debug_barrier()
    return limit


@inline
def _search(gaps: Pointer, count: Value, target: Value, WEIGH: tl.constexpr, LANES: tl.constexpr) -> Value:
    """Binary search for the lowest limit at which `_measure` reaches the target."""
    limit = 0
    for i in range(31):
        bit = 0x40000000 >> i
        if _measure(gaps, count, limit + (bit - 1), WEIGH, LANES) < target:
            limit += bit
    return tl.minimum(limit, _MAX_GAP)


@inline
def _measure(gaps: Pointer, count: Value, limit: Value, WEIGH: tl.constexpr, LANES: tl.constexpr) -> Value:
    """The probability mass (with WEIGH) or the number of the tokens within the limit."""
    lane = tl.arange(0, LANES)
    sums = tl.full((LANES,), 0.0, tl.float32)
    for start in range(0, count, LANES):
        bits = tl.load(gaps + start + lane, start + lane < count, 0)
        weight = tl.exp(-bits.to(tl.float32, bitcast=True)) if WEIGH else 1.0
        sums += tl.where((start + lane < count) & (bits <= limit), weight, 0.0)
    return tl.sum(sums, 0)


@inline
def _gap(logits: Pointer, token: Value, size: Value, max_logit: Value, temperature: Value) -> Value:
    return tl.div_rn(max_logit - tl.load(logits + token, token < size, -INF), temperature)


@inline
def _bits(x: Value) -> Value:
    """The bits of abs(x), which are 0 for -0.0 too."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@kernel("logits", "stride", "temperatures", "keys", "size")
def _noisy_chunks(
    scores: Pointer,
    winners: Pointer,
    logits: Pointer,
    stride: Value,
    limits: Pointer,
    max_logits: Pointer,
    temperatures: Pointer,
    keys: Pointer,
    size: Value,
    CHUNK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        token = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
        gap = _gap(logits + row.to(tl.int64) * stride, token, size, tl.load(max_logits + row), temperature)
        key = tl.load(keys + row)
        noise = _murmur_mix(_murmur_mix(token.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
        uniform = ((noise >> 9).to(tl.float32) + 0.5) * (1 / 8388608)
        noisy = -tl.log(-tl.log(uniform)) - gap
        score, winner = first_max(tl.where(_bits(gap) <= tl.load(limits + row), noisy, -INF), token)
        at = row * tl.num_programs(1) + tl.program_id(1)
        tl.store(scores + at, score)
        tl.store(winners + at, winner)


@inline
def _murmur_mix(x: Value) -> Value:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@kernel()
def _pick(
    tokens: Pointer, scores: Pointer, winners: Pointer, max_logits: Pointer, CHUNKS: tl.constexpr, LANES: tl.constexpr
) -> None:
    row = tl.program_id(0)
    chunk = tl.arange(0, LANES)
    at, real = row * CHUNKS + chunk, chunk < CHUNKS
    _, token = first_max(tl.load(scores + at, real, -INF), tl.load(winners + at, real, 0))
    tl.store(tokens + row, tl.where(tl.abs(tl.load(max_logits + row)) < INF, token, -1))
