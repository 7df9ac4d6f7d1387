"""Head norms, RoPE and the cache write, in one launch. A tile's rows are (token, head) pairs."""

import triton.language as tl
from torch import Tensor

from tokenwire_kernels.ops import AttentionParams, KVCache, NormParams, TokenBatch
from tokenwire_kernels.triton.language import Pointer, Value, cdiv, inline, kernel, power_of_two


def rope_and_cache(qkv: Tensor, cache: KVCache, batch: TokenBatch, heads: AttentionParams) -> None:
    tokens, lanes = len(qkv), power_of_two(heads.head_dim)
    rows = max(1, 1024 // lanes)
    turns_queries = heads.rope is not None or heads.q_norm is not None
    query_tiles = cdiv(tokens * heads.num_heads, rows) if turns_queries else 0
    _rope_and_cache[(query_tiles + cdiv(tokens * heads.num_kv_heads, rows),)](
        qkv, cache.keys, cache.values, batch.positions, batch.slots, heads.rope, tokens, query_tiles,
        *_unpack(heads.q_norm), *_unpack(heads.k_norm),
        heads.num_heads, heads.num_kv_heads, heads.head_dim, 0 if heads.rope is None else heads.rope.shape[1] // 2,
        cache.block_size, rows, lanes,
    )  # fmt: skip


def _unpack(norm: NormParams | None) -> tuple[Tensor | None, Tensor | None, float, bool]:
    return (None, None, 0.0, False) if norm is None else (norm.weight, norm.bias, float(norm.eps), norm.center)


@kernel("positions", "slots", "tokens", "query_tiles")
def _rope_and_cache(
    qkv: Pointer,
    keys: Pointer,
    values: Pointer,
    positions: Pointer,
    slots: Pointer,
    rope: Pointer,
    tokens: Value,
    query_tiles: Value,
    q_gain: Pointer,
    q_bias: Pointer,
    q_eps: Value,
    Q_CENTER: tl.constexpr,
    k_gain: Pointer,
    k_bias: Pointer,
    k_eps: Value,
    K_CENTER: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * D
    tile = tl.program_id(0)
    d = tl.arange(0, LANES)[None, :]
    if tile < query_tiles:
        row = tile * ROWS + tl.arange(0, ROWS)[:, None]
        token = row // HEADS
        live = token < tokens
        source = qkv + token.to(tl.int64) * WIDTH + row % HEADS * D
        x = _turn(source, positions + token, live, d, rope, q_gain, q_bias, q_eps, Q_CENTER, D, HALF)
        tl.debug_barrier()  # another thread may not yet have read the value that this one overwrites
        tl.store(source + d, x, live & (d < D))
    else:
        row = (tile - query_tiles) * ROWS + tl.arange(0, ROWS)[:, None]
        token, head = row // KV_HEADS, row % KV_HEADS
        slot = tl.load(slots + token, token < tokens, -1)
        live = slot >= 0
        source = qkv + token.to(tl.int64) * WIDTH + (HEADS + head) * D
        value = tl.load(source + KV_HEADS * D + d, live & (d < D))
        x = _turn(source, positions + token, live, d, rope, k_gain, k_bias, k_eps, K_CENTER, D, HALF)
        at = (((slot // BLOCK).to(tl.int64) * KV_HEADS + head) * BLOCK + slot % BLOCK) * D + d
        tl.store(keys + at, x, live & (d < D))
        tl.store(values + at, value, live & (d < D))


@inline
def _turn(
    source: Pointer,
    position: Pointer,
    live: Value,
    d: Value,
    rope: Pointer,
    gain: Pointer,
    bias: Pointer,
    eps: Value,
    CENTER: tl.constexpr,
    D: tl.constexpr,
    HALF: tl.constexpr,
) -> Value:
    inside, turning = live & (d < D), live & (d < 2 * HALF)
    partner = tl.where(d < HALF, d + HALF, d - HALF)
    x = tl.load(source + d, inside, 0.0).to(tl.float32)
    y = tl.load(source + partner, turning, 0.0).to(tl.float32)
    if gain is not None:
        if CENTER:
            mean = tl.sum(x, 1, keep_dims=True) / D
            x, y = tl.where(inside, x - mean, 0.0), y - mean
        factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + eps)
        x *= factor * tl.load(gain + d, d < D, 0.0)
        y *= factor * tl.load(gain + partner, d < 2 * HALF, 0.0)
        if bias is not None:
            x += tl.load(bias + d, d < D, 0.0)
            y += tl.load(bias + partner, d < 2 * HALF, 0.0)
    if HALF > 0:
        angle = rope + tl.load(position, live, 0).to(tl.int64) * (2 * HALF) + tl.where(d < HALF, d, d - HALF)
        cos, sin = tl.load(angle, turning, 1.0), tl.load(angle + HALF, turning, 0.0)
        x = tl.fma(x, cos, tl.where(d < HALF, -y, y) * sin)
    return x
