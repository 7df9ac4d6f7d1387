"""The ops with recurrent state. A program keeps some columns of one sequence's state in registers.

It goes token by token, in prefill too. The chunked form would use tensor cores, but its sums depend on where a step
ends, and so would the tokens.
"""

import triton.language as tl
from torch import Tensor

from tokenwire_kernels.ops import RecurrenceParams, TokenBatch
from tokenwire_kernels.triton.epilogue import activate
from tokenwire_kernels.triton.language import Pointer, Value, cdiv, inline, kernel, next_power_of_2, softplus

_CHANNELS, _COLUMNS = 128, 32
_MAX_DT = 1e30  # stands for no limit


def causal_conv(out: Tensor, x: Tensor, states: Tensor, batch: TokenBatch, weight: Tensor, bias: Tensor | None) -> None:
    channels = out.shape[1]
    _causal_conv[len(batch.context_lens), cdiv(channels, _CHANNELS)](
        out, x, x.stride(0), states, batch.query_starts, batch.state_sources, batch.state_targets, weight, bias,
        channels, _CHANNELS, enable_fp_fusion=False,
    )  # fmt: skip


def recurrence(
    out: Tensor, qkv: Tensor, gates: Tensor, states: Tensor, batch: TokenBatch, params: RecurrenceParams
) -> None:
    _recurrence[len(batch.context_lens), params.num_heads, cdiv(params.value_dim, _COLUMNS)](
        out, qkv, gates, gates.stride(0), states, batch.query_starts, batch.state_sources, batch.state_targets,
        params.a_log, params.dt_bias, params.skip, *(float(min(limit, _MAX_DT)) for limit in params.dt_limit),
        params.num_heads, params.num_key_heads, params.key_dim, params.value_dim, next_power_of_2(params.key_dim),
        _COLUMNS, enable_fp_fusion=False,
    )  # fmt: skip


def compress(out: Tensor, x: Tensor, states: Tensor, batch: TokenBatch, bias: Tensor) -> None:
    size = out.shape[1]
    _compress[len(batch.context_lens), cdiv(size, _CHANNELS)](
        out, x, x.stride(0), states, batch.query_starts, batch.state_sources, batch.state_targets, batch.positions,
        bias, *bias.shape, size, _CHANNELS, enable_fp_fusion=False,
    )  # fmt: skip


@kernel("starts", "sources", "targets")
def _causal_conv(
    out: Pointer,
    x: Pointer,
    x_row: Value,
    states: Pointer,
    starts: Pointer,
    sources: Pointer,
    targets: Pointer,
    weight: Pointer,
    bias: Pointer,
    C: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    sequence, c = tl.program_id(0), tl.program_id(1) * LANES + tl.arange(0, LANES)
    source = tl.load(sources + sequence).to(tl.int64)
    history, resumes = states + source * 3 * C + c, (c < C) & (source >= 0)
    x0, x1, x2 = (
        tl.load(history, resumes, 0.0),
        tl.load(history + C, resumes, 0.0),
        tl.load(history + 2 * C, resumes, 0.0),
    )
    w0, w1 = tl.load(weight + c, c < C), tl.load(weight + C + c, c < C)
    w2, w3 = tl.load(weight + 2 * C + c, c < C), tl.load(weight + 3 * C + c, c < C)
    offset = tl.full((LANES,), 0.0, tl.float32) if bias is None else tl.load(bias + c, c < C)
    start = tl.load(starts + sequence).to(tl.int64)
    for index in range(tl.load(starts + sequence + 1) - start):
        token = start + index
        x3 = tl.load(x + token * x_row + c, c < C).to(tl.float32)
        total = tl.fma(w3, x3, tl.fma(w2, x2, tl.fma(w1, x1, tl.fma(w0, x0, offset))))
        tl.store(out + token * C + c, activate(total, "silu"), c < C)
        x0, x1, x2 = x1, x2, x3
        target = tl.load(targets + token).to(tl.int64)
        if target >= 0:
            tl.store(states + target * 3 * C + c, x0, c < C)
            tl.store(states + target * 3 * C + C + c, x1, c < C)
            tl.store(states + target * 3 * C + 2 * C + c, x2, c < C)


@kernel("starts", "sources", "targets")
def _recurrence(
    out: Pointer,
    qkv: Pointer,
    gates: Pointer,
    gates_row: Value,
    states: Pointer,
    starts: Pointer,
    sources: Pointer,
    targets: Pointer,
    a_log: Pointer,
    dt_bias: Pointer,
    skip: Pointer,
    dt_min: Value,
    dt_max: Value,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    sequence, head = tl.program_id(0), tl.program_id(1)
    d, column = tl.arange(0, LANES), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    mask, within = (d < K)[:, None] & (column < V)[None, :], (head * K + d[:, None]) * V + column[None, :]
    source = tl.load(sources + sequence).to(tl.int64)
    state = tl.load(states + source * (HEADS * K * V) + within, mask & (source >= 0), 0.0)
    rate, offset = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    key_head, start = head // (HEADS // KEY_HEADS), tl.load(starts + sequence).to(tl.int64)
    for index in range(tl.load(starts + sequence + 1) - start):
        token = start + index
        row, own_gates = qkv + token * (2 * KEY_HEADS * K + HEADS * V), gates + token * gates_row + head
        q = tl.load(row + key_head * K + d, d < K, 0.0).to(tl.float32)
        k = tl.load(row + (KEY_HEADS + key_head) * K + d, d < K, 0.0).to(tl.float32)
        v = tl.load(row + 2 * KEY_HEADS * K + head * V + column, column < V, 0.0).to(tl.float32)
        dt = tl.minimum(tl.maximum(softplus(tl.load(own_gates).to(tl.float32) + offset), dt_min), dt_max)
        state *= tl.exp(-rate * dt)
        if skip is None:
            q *= tl.rsqrt((tl.sum(q * q, 0) + 1e-6) * K)
            k *= tl.rsqrt(tl.sum(k * k, 0) + 1e-6)
            beta = activate(tl.load(own_gates + HEADS).to(tl.float32), "sigmoid")
            update = (v - tl.sum(k[:, None] * state, 0)) * beta
        else:
            update = v * dt
        state += k[:, None] * update[None, :]
        result = tl.sum(q[:, None] * state, 0)
        if skip is not None:
            result += tl.load(skip + head) * v
        tl.store(out + (token * HEADS + head) * V + column, result, column < V)
        target = tl.load(targets + token).to(tl.int64)
        if target >= 0:
            tl.store(states + target * (HEADS * K * V) + within, state, mask)


@inline
def _with_token(
    highest: Value, total: Value, values: Value, x: Pointer, bias: Pointer, mask: Value, W: tl.constexpr
) -> tuple[Value, Value, Value]:
    score = tl.load(x + W, mask, 0.0).to(tl.float32) + tl.load(bias, mask, 0.0)
    new_highest = tl.maximum(highest, score)
    kept, weight = tl.exp(highest - new_highest), tl.exp(score - new_highest)
    return new_highest, total * kept + weight, values * kept + weight * tl.load(x, mask, 0.0).to(tl.float32)


@kernel("starts", "sources", "targets", "positions")
def _compress(
    out: Pointer,
    x: Pointer,
    x_row: Value,
    states: Pointer,
    starts: Pointer,
    sources: Pointer,
    targets: Pointer,
    positions: Pointer,
    bias: Pointer,
    RATE: tl.constexpr,
    W: tl.constexpr,
    D: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    sequence, c = tl.program_id(0), tl.program_id(1) * LANES + tl.arange(0, LANES)
    source = tl.load(sources + sequence).to(tl.int64)
    state, resumes = states + source * 6 * D + c, (c < D) & (source >= 0)
    highest, next_highest = tl.load(state, resumes, -1e30), tl.load(state + 3 * D, resumes, -1e30)
    total, next_total = tl.load(state + D, resumes, 0.0), tl.load(state + 4 * D, resumes, 0.0)
    values, next_values = tl.load(state + 2 * D, resumes, 0.0), tl.load(state + 5 * D, resumes, 0.0)
    start = tl.load(starts + sequence).to(tl.int64)
    for index in range(tl.load(starts + sequence + 1) - start):
        token = start + index
        place = tl.load(positions + token) % RATE
        if place == 0:
            highest, total, values = next_highest, next_total, next_values
            next_highest = tl.full((LANES,), -1e30, tl.float32)
            next_total, next_values = tl.full((LANES,), 0.0, tl.float32), tl.full((LANES,), 0.0, tl.float32)
        row, offsets = x + token * x_row + c, bias + place * W + c
        highest, total, values = _with_token(highest, total, values, row + (W - D), offsets + (W - D), c < D, W)
        if W > D:
            next_highest, next_total, next_values = _with_token(
                next_highest, next_total, next_values, row, offsets, c < D, W
            )
        tl.store(out + token * D + c, values / total, c < D)
        target = tl.load(targets + token).to(tl.int64)
        if target >= 0:
            saved = states + target * 6 * D + c
            tl.store(saved, highest, c < D)
            tl.store(saved + D, total, c < D)
            tl.store(saved + 2 * D, values, c < D)
            tl.store(saved + 3 * D, next_highest, c < D)
            tl.store(saved + 4 * D, next_total, c < D)
            tl.store(saved + 5 * D, next_values, c < D)
