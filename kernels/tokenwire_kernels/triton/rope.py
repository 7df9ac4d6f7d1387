"""Head norms, RoPE and the cache write, in one launch. A tile's rows are (token, head) pairs."""

import triton.language as tl
from torch import Tensor

from tokenwire_kernels.ops import AttentionParams, KVCache, NormParams, TokenBatch
from tokenwire_kernels.triton.language import Pointer, Value, cdiv, inline, kernel, next_power_of_2
from tokenwire_kernels.triton.quantized import as_bytes, to_fp8


def rope_and_cache(qkv: Tensor, cache: KVCache, batch: TokenBatch, params: AttentionParams) -> None:
    tokens, lanes = len(qkv), next_power_of_2(params.head_dim)
    rows = max(1, 1024 // lanes)
    changes_queries = params.rope is not None or params.q_norm is not None
    query_tiles = cdiv(tokens * params.num_heads, rows) if changes_queries else 0
    _rope_and_cache[(query_tiles + cdiv(tokens * params.num_kv_heads, rows),)](
        qkv, as_bytes(cache.keys), as_bytes(cache.values), float(params.k_scale), float(params.v_scale),
        batch.positions, batch.slots, params.rope, tokens, query_tiles,
        *_unpack(params.q_norm), *_unpack(params.k_norm),
        params.num_heads, params.num_kv_heads, params.head_dim, 0 if params.rope is None else params.rope.shape[1] // 2,
        params.rope_interleaved, cache.block_size, rows, lanes,
    )  # fmt: skip


def _unpack(norm: NormParams | None) -> tuple[Tensor | None, Tensor | None, float, bool]:
    return (None, None, 0.0, False) if norm is None else (norm.weight, norm.bias, float(norm.eps), norm.center)


@kernel("positions", "slots", "tokens", "query_tiles")
def _rope_and_cache(
    qkv: Pointer,
    keys: Pointer,
    values: Pointer,
    k_scale: Value,
    v_scale: Value,
    positions: Pointer,
    slots: Pointer,
    rope: Pointer,
    tokens: Value,
    query_tiles: Value,
    q_weight: Pointer,
    q_bias: Pointer,
    q_eps: Value,
    Q_CENTER: tl.constexpr,
    k_weight: Pointer,
    k_bias: Pointer,
    k_eps: Value,
    K_CENTER: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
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
        row_mask = token < tokens
        source = qkv + token.to(tl.int64) * WIDTH + row % HEADS * D
        x = apply_rope(
            source, positions + token, row_mask, d, rope, q_weight, q_bias, q_eps, Q_CENTER, D, HALF, INTERLEAVED
        )
        tl.debug_barrier()  # another thread may not yet have read the value that this one overwrites
        tl.store(source + d, x, row_mask & (d < D))
    else:
        row = (tile - query_tiles) * ROWS + tl.arange(0, ROWS)[:, None]
        token, head = row // KV_HEADS, row % KV_HEADS
        slot = tl.load(slots + token, token < tokens, -1)
        row_mask = slot >= 0
        source = qkv + token.to(tl.int64) * WIDTH + (HEADS + head) * D
        value = tl.load(source + KV_HEADS * D + d, row_mask & (d < D))
        x = apply_rope(
            source, positions + token, row_mask, d, rope, k_weight, k_bias, k_eps, K_CENTER, D, HALF, INTERLEAVED
        )
        at = (((slot // BLOCK).to(tl.int64) * KV_HEADS + head) * BLOCK + slot % BLOCK) * D + d
        tl.store(keys + at, to_cache(x, keys, k_scale), row_mask & (d < D))
        tl.store(values + at, to_cache(value, values, v_scale), row_mask & (d < D))


@inline
def to_cache(x: Value, cache: Pointer, scale: Value) -> Value:
    if cache.dtype.element_ty == tl.uint8:
        x = to_fp8(tl.div_rn(x.to(tl.float32), scale))
    return x


@inline
def apply_rope(
    source: Pointer,
    position: Pointer,
    row_mask: Value,
    d: Value,
    rope: Pointer,
    weight: Pointer,
    bias: Pointer,
    eps: Value,
    CENTER: tl.constexpr,
    D: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> Value:
    mask, rotary_mask = row_mask & (d < D), row_mask & (d < 2 * HALF)
    if INTERLEAVED:
        is_first, partner, pair = d % 2 == 0, d ^ 1, d // 2
    else:
        is_first = d < HALF
        partner, pair = tl.where(is_first, d + HALF, d - HALF), tl.where(is_first, d, d - HALF)
    x = tl.load(source + d, mask, 0.0).to(tl.float32)
    y = tl.load(source + partner, rotary_mask, 0.0).to(tl.float32)
    if weight is not None:
        if CENTER:
            mean = tl.sum(x, 1, keep_dims=True) / D
            x, y = tl.where(mask, x - mean, 0.0), y - mean
        factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + eps)
        x *= factor * tl.load(weight + d, d < D, 0.0)
        y *= factor * tl.load(weight + partner, d < 2 * HALF, 0.0)
        if bias is not None:
            x += tl.load(bias + d, d < D, 0.0)
            y += tl.load(bias + partner, d < 2 * HALF, 0.0)
    if HALF > 0:
        angle = rope + tl.load(position, row_mask, 0).to(tl.int64) * (2 * HALF) + pair
        cos, sin = tl.load(angle, rotary_mask, 1.0), tl.load(angle + HALF, rotary_mask, 0.0)
        x = tl.fma(x, cos, tl.where(is_first, -y, y) * sin)
    return x
