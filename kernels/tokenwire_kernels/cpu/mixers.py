"""Writes the ops on a latent cache and on recurrent state to a program."""

import struct

from torch import Tensor, float32, int32

from tokenwire_kernels.cpu._native import PANEL
from tokenwire_kernels.cpu.program import TYPES, OpKind, Program, require
from tokenwire_kernels.ops import CONV_TAPS, LatentCache, RecentTokens, RecurrenceParams, TokenBatch, as_groups


def cache_latents(p: Program, x: Tensor, cache: LatentCache, batch: TokenBatch) -> None:
    structs = _latent_cache(p, cache) + p.view("x", as_groups(x), (len(x), 1, cache.rows.shape[1]))
    indices = p.address("slots", batch.slots, int32, len(x)), p.address("positions", batch.positions, int32, len(x))
    p.add(OpKind.CACHE_LATENTS, structs, "2q", *indices)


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
    rope_queries: Tensor | None,
    cache: LatentCache | None,
    batch: TokenBatch,
    scale: float,
    selected: Tensor | None,
    recent: RecentTokens | None,
) -> None:
    (tokens, heads, size), top_k = out.shape, 0 if selected is None else selected.shape[1]
    require(size % PANEL == 0, f"the CPU kernels need a latent size that is a multiple of {PANEL}, not {size}")
    caches = [each for each in (cache, recent and recent.cache) if each]
    kinds = {(each.rows.dtype, each.rows.shape[1], each.block_size) for each in caches}
    require(len(kinds) == 1, "it takes one cache, or two of the same type, block size and width")
    require(not recent or (recent.window > 0 and recent.cache.rate == 1), "recent tokens need a window, uncompressed")
    rope_size = caches[0].rows.shape[1] - size
    require(rope_queries is not None or not rope_size, "the queries must have all of a cached row's dims")
    structs = _latent_cache(p, caches[0], absent=not cache) + _latent_cache(p, caches[-1], absent=not recent)
    structs += _paged_batch(p, batch) + p.view("out", out, out.shape) + p.view("queries", queries, out.shape)
    structs += p.view("rope_queries", rope_queries, (tokens, heads, rope_size))
    sinks = p.address("sinks", recent.sinks if recent else None, float32, heads)
    own_rows = batch.table_rows if not recent or recent.table_rows is None else recent.table_rows
    rows = p.address("the recent tokens' table_rows", own_rows, int32, batch.context_lens.numel())
    fields = p.address("selected", selected, int32, tokens, top_k), sinks, rows, top_k, recent.window if recent else 0
    p.add(OpKind.LATENT_ATTENTION, structs, "5qd", *fields, scale)


def compress(p: Program, out: Tensor, x: Tensor, states: Tensor, batch: TokenBatch, bias: Tensor) -> None:
    (tokens, size), (rate, width) = out.shape, bias.shape
    require(
        rate > 0 and width in (size, 2 * size), "the bias must have a row for each place, of one or two outputs' size"
    )
    structs = _recurrent_batch(p, states, (6, size), batch, tokens) + p.view("out", as_groups(out), (tokens, 1, size))
    structs += p.view("x", as_groups(x), (tokens, 1, 2 * width)) + p.rows("bias", bias)
    p.add(OpKind.COMPRESS, structs, "q", p.address("positions", batch.positions, int32, tokens))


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


def _latent_cache(p: Program, cache: LatentCache, *, absent: bool = False) -> bytes:
    """An `absent` one only has the sizes."""
    (rows, width), dtype, size = cache.rows.shape, cache.rows.dtype, cache.block_size
    require(dtype.is_floating_point and dtype in TYPES, f"a cache cannot hold {dtype}")
    require(size > 0 and size.bit_count() == 1, f"the block size {size} is no power of two")
    require(width % PANEL == 0, f"the CPU kernels need a latent size that is a multiple of {PANEL}, not {width}")
    require(0 < cache.stride <= min(cache.rate, size) and cache.stride.bit_count() == 1, "the stride does not fit")
    address = p.address("the cache", None if absent else cache.rows, dtype, rows, width)
    return struct.pack("7q", address, TYPES[dtype], rows * cache.stride, width, size, cache.rate, cache.stride)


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
