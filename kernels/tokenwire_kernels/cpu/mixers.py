"""Writes the ops on a latent cache and on recurrent state to a program."""

import struct

from torch import Tensor, float32, int32

from tokenwire_kernels.cpu._native import PANEL
from tokenwire_kernels.cpu.program import TYPES, OpKind, Program, require
from tokenwire_kernels.ops import CONV_TAPS, LatentCache, RecurrenceParams, TokenBatch, as_groups


def cache_latents(p: Program, x: Tensor, cache: LatentCache, batch: TokenBatch) -> None:
    structs = _latent_cache(p, cache) + p.view("x", as_groups(x), (len(x), 1, cache.rows.shape[1]))
    p.add(OpKind.CACHE_LATENTS, structs, "q", p.address("slots", batch.slots, int32, len(x)))


def select_tokens(
    p: Program, selected: Tensor, queries: Tensor, weights: Tensor, cache: LatentCache, batch: TokenBatch
) -> None:
    (tokens, top_k), heads = selected.shape, queries.shape[1]
    require(top_k > 0, "at least one position must be selected")
    structs = _latent_cache(p, cache) + _paged_batch(p, batch)
    structs += p.view("queries", queries, (tokens, heads, cache.rows.shape[1]))
    structs += p.view("weights", as_groups(weights), (tokens, 1, heads))
    p.add(OpKind.SELECT_TOKENS, structs, "2q", p.address("selected", selected, int32, tokens, top_k), top_k)


def latent_attention(
    p: Program,
    out: Tensor,
    queries: Tensor,
    rope_queries: Tensor,
    cache: LatentCache,
    batch: TokenBatch,
    scale: float,
    selected: Tensor | None,
) -> None:
    (tokens, heads, size), top_k = out.shape, 0 if selected is None else selected.shape[1]
    require(size % PANEL == 0, f"the CPU kernels need a latent size that is a multiple of {PANEL}, not {size}")
    structs = _latent_cache(p, cache) + _paged_batch(p, batch)
    structs += p.view("out", out, out.shape) + p.view("queries", queries, out.shape)
    structs += p.view("rope_queries", rope_queries, (tokens, heads, cache.rows.shape[1] - size))
    p.add(OpKind.LATENT_ATTENTION, structs, "2qd", p.address("selected", selected, int32, tokens, top_k), top_k, scale)


def causal_conv(
    p: Program, out: Tensor, x: Tensor, states: Tensor, batch: TokenBatch, weight: Tensor, bias: Tensor | None
) -> None:
    tokens, channels = out.shape
    structs = _recurrent_batch(p, states, (CONV_TAPS - 1, channels), batch, tokens)
    structs += b"".join(p.view(name, as_groups(each), (tokens, 1, channels)) for name, each in (("out", out), ("x", x)))
    addresses = p.address("weight", weight, float32, CONV_TAPS, channels), p.address("bias", bias, float32, channels)
    p.add(OpKind.CAUSAL_CONV, structs, "2q", *addresses)


def recurrence(
    p: Program, out: Tensor, qkv: Tensor, gates: Tensor, states: Tensor, batch: TokenBatch, params: RecurrenceParams
) -> None:
    tokens, heads, size = len(out), params.num_heads, params.value_dim
    require(size % PANEL == 0, f"the CPU kernels need a head size that is a multiple of {PANEL}, not {size}")
    require(heads % params.num_key_heads == 0, f"{heads} heads cannot share {params.num_key_heads} key heads evenly")
    require(qkv.shape == (tokens, params.qkv_size), f"qkv must be {[tokens, params.qkv_size]}, not {list(qkv.shape)}")
    keys, values = (tokens, params.num_key_heads, params.key_dim), (tokens, heads, size)
    parts = qkv.split_with_sizes([keys[1] * keys[2], keys[1] * keys[2], heads * size], 1)
    structs = _recurrent_batch(p, states, (heads, params.key_dim * size), batch, tokens)
    structs += p.view("out", out.view(values), values)
    structs += b"".join(
        p.view("qkv", part.view(shape), shape) for part, shape in zip(parts, (keys, keys, values), strict=True)
    )
    structs += p.view("gates", as_groups(gates), (tokens, 1, heads * (2 if params.skip is None else 1)))
    by_head = (p.address(name, getattr(params, name), float32, heads) for name in ("a_log", "dt_bias", "skip"))
    p.add(OpKind.RECURRENCE, structs, "3q2d", *by_head, *params.dt_limit)


def _latent_cache(p: Program, cache: LatentCache) -> bytes:
    (slots, width), dtype, size = cache.rows.shape, cache.rows.dtype, cache.block_size
    require(dtype.is_floating_point and dtype in TYPES, f"a cache cannot hold {dtype}")
    require(size > 0 and size.bit_count() == 1, f"the block size {size} is no power of two")
    require(width % PANEL == 0, f"the CPU kernels need a latent size that is a multiple of {PANEL}, not {width}")
    return struct.pack("5q", p.address("the cache", cache.rows, dtype, slots, width), TYPES[dtype], slots, width, size)


def _paged_batch(p: Program, batch: TokenBatch) -> bytes:
    sequences, (height, width) = batch.context_lens.numel(), batch.block_table.shape
    return struct.pack(
        "7q",
        p.address("query_starts", batch.query_starts, int32, sequences + 1),
        p.address("context_lens", batch.context_lens, int32, sequences),
        p.address("table_rows", batch.table_rows, int32, sequences),
        p.address("block_table", batch.block_table, int32, height, width),
        sequences,
        height,
        width,
    )


def _recurrent_batch(p: Program, states: Tensor, shape: tuple[int, int], batch: TokenBatch, tokens: int) -> bytes:
    require(batch.state_sources is not None and batch.state_targets is not None, "the batch names no state slots")
    sequences = batch.context_lens.numel()
    return struct.pack(
        "6q",
        p.address("states", states, float32, len(states), *shape),
        p.address("query_starts", batch.query_starts, int32, sequences + 1),
        p.address("state_sources", batch.state_sources, int32, sequences),
        p.address("state_targets", batch.state_targets, int32, tokens),
        len(states),
        sequences,
    )
