"""Multi-head latent attention (MLA), and the indexer that makes it sparse.

A token's keys and values are linear in one latent vector, apart from a RoPE key that all heads share. Only those two
are cached. Each head's key matrix is absorbed into its query, and its value matrix is applied after attention, so keys
and values are never formed. Prefill does the same, which keeps a token's result independent of its chunk.

Heads are split between ranks. Every rank has the whole latent, and the whole indexer.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenwire.errors import SetupError
from tokenwire_backend.cache.spec import CacheSize, LatentCacheSpec
from tokenwire_backend.layers.attention import AttentionHeads
from tokenwire_backend.layers.base import Layer, Scope
from tokenwire_backend.layers.context import StepContext
from tokenwire_backend.layers.linear import (
    ColumnParallelLinear,
    PerHeadLinear,
    RowParallelLinear,
    Sharded,
    column_parallel,
    replicated,
    row_parallel,
    stored_rows,
)
from tokenwire_backend.layers.norm import LayerNorm, RMSNorm
from tokenwire_backend.layers.rope import RotaryEmbedding
from tokenwire_backend.weights.specs import MatrixSpec
from tokenwire_kernels.ops import Kernels, LatentCache

_NORM_EPS = 1e-6  # of the norms within this block, whatever the config gives for the others


@dataclass(frozen=True)
class LatentHeads:
    num_heads: int
    query_rank: int  # 0 if queries come straight from the hidden state
    latent_dim: int
    plain_dim: int  # of a query or key, apart from its RoPE dims
    rope_dim: int
    value_dim: int


class PagedLatents(Layer):
    """A layer that caches one vector for each token, or for each run of `rate` tokens."""

    width: int
    rate = 1
    stride = 1  # as in `LatentCache`
    window = 0  # 0 is no limit
    chunked = False
    group = 0  # which of the model's groups of layers it is in; see cache/groups.py

    def state(self) -> LatentCacheSpec:
        return LatentCacheSpec(self.width, self.stride)

    def new_cache(self, kernels: Kernels, size: CacheSize, dtype: torch.dtype) -> LatentCache:
        if size.block_size < self.stride:
            raise SetupError(f"this model's compressed cache needs a --block-size of at least {self.stride}")
        rows = kernels.untouched((size.num_blocks * size.block_size // self.stride, self.width), dtype)
        return LatentCache(rows, size.block_size, self.rate, self.stride)


class SparseIndexer(PagedLatents):
    """A light attention with keys of its own, which picks the `top_k` positions that a token then attends to."""

    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        query_rank: int,
        *,
        num_heads: int,
        head_dim: int,
        rope: RotaryEmbedding,
        rope_interleaved: bool,
    ) -> None:
        self.num_heads = num_heads
        self.width = head_dim
        self.rope = rope
        self._rope_interleaved = rope_interleaved
        queries = column_parallel(scope, ["wq_b"], query_rank, [Sharded.whole(num_heads * head_dim)])
        keys = column_parallel(scope, ["wk"], hidden_size, [Sharded.whole(head_dim)])
        self.q_proj = ColumnParallelLinear(queries, output="index queries")
        self.k_proj = ColumnParallelLinear(keys, output="index keys")
        self.k_norm = LayerNorm(scope / "k_norm", head_dim, _NORM_EPS, adaptable=False)
        self.head_weights = ColumnParallelLinear(
            replicated(scope / "weights_proj", num_heads, hidden_size), output="gate"
        )

    def forward(self, step: StepContext, selected: Tensor, x: Tensor, compressed_queries: Tensor) -> Tensor:
        """The paper's positive factors on the scores are left out, since they change no ranking."""
        queries = self.q_proj(step, compressed_queries).view(len(x), self.num_heads, self.width)
        keys = self.k_norm.in_place(step, self.k_proj(step, x))
        for each in (queries, keys[:, None]):
            step.kernels.rotate(each, self.rope.table, step.batch.positions, self._rope_interleaved)
        step.kernels.cache_latents(keys, step.caches[self], step.batch)
        step.kernels.select_tokens(selected, queries, self.head_weights(step, x), step.caches[self], step.batch)
        return selected


class PagedLatentAttention(PagedLatents):
    def __init__(self, num_heads: int, latent_dim: int, rope_dim: int, scale: float, top_k: int) -> None:
        self.num_heads = num_heads  # this rank's
        self.latent_dim = latent_dim
        self.width = latent_dim + rope_dim
        self.scale = scale
        self.top_k = top_k

    def forward(
        self, step: StepContext, latents: Tensor, queries: Tensor, rope_queries: Tensor, selected: Tensor | None
    ) -> Tensor:
        cache, shape = step.caches[self], (-1, self.num_heads, self.latent_dim)
        step.kernels.cache_latents(latents, cache, step.batch)
        step.state_written(self)
        out = step.scratch("attention", self.num_heads * self.latent_dim)
        step.kernels.latent_attention(out.view(shape), queries, rope_queries, cache, step.batch, self.scale, selected)
        step.tokens_mixed(self)
        return step.live_rows("attention", out).view(shape)


class LatentAttention(Layer):
    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        heads: LatentHeads,
        *,
        rope: RotaryEmbedding,
        rope_interleaved: bool,
        scale: float,
        bias: bool,
        top_k: int = 0,
        indexer: SparseIndexer | None = None,
    ) -> None:
        """With a `top_k` but no `indexer`, a token attends to what the last layer with an indexer picked."""
        self.heads = heads
        self.rope = rope
        self._rope_interleaved = rope_interleaved
        queries, _ = AttentionHeads(heads.num_heads, heads.num_heads, heads.plain_dim + heads.rope_dim).shard(scope)
        values, _ = AttentionHeads(heads.num_heads, heads.num_heads, heads.value_dim).shard(scope)
        own = scope.shard(heads.num_heads)

        sizes = {"q_a_proj": heads.query_rank, "kv_a_proj_with_mqa": heads.latent_dim + heads.rope_dim}
        parts = {name: Sharded.whole(size) for name, size in sizes.items() if size}
        down = column_parallel(scope, list(parts), hidden_size, list(parts.values()), bias=bias)
        self.down_proj = ColumnParallelLinear(down, output="latents")
        self.latent_norm = RMSNorm(scope / "kv_a_layernorm", heads.latent_dim, _NORM_EPS)
        self.query_norm = RMSNorm(scope / "q_a_layernorm", heads.query_rank, _NORM_EPS) if heads.query_rank else None
        name, inputs = ("q_b_proj", heads.query_rank) if heads.query_rank else ("q_proj", hidden_size)
        self.q_proj = ColumnParallelLinear(column_parallel(scope, [name], inputs, [queries]))
        self.indexer = indexer

        stride = heads.plain_dim + heads.value_dim  # kv_b_proj has each head's key rows and then its value rows
        shape, first = (heads.num_heads * stride, heads.latent_dim), own.start * stride
        key_rows = stored_rows(scope / "kv_b_proj", shape, first, heads.plain_dim)
        value_rows = stored_rows(scope / "kv_b_proj", shape, first + heads.plain_dim, heads.value_dim)
        absorbed = MatrixSpec((key_rows,), kind="replicated", experts=len(own), head_stride=stride, flipped=True)
        self.absorb_keys = PerHeadLinear(absorbed, "absorbed queries")
        self.attention = PagedLatentAttention(len(own), heads.latent_dim, heads.rope_dim, scale, top_k)
        self.value_proj = PerHeadLinear(MatrixSpec((value_rows,), experts=len(own), head_stride=stride), "values")
        self.out_proj = RowParallelLinear(row_parallel(scope / "o_proj", values, hidden_size, bias=bias))

    def forward(self, step: StepContext, x: Tensor) -> Tensor:
        heads, num_heads, top_k = self.heads, self.attention.num_heads, self.attention.top_k
        down = self.down_proj(step, x)[:, None]
        latents = down[..., heads.query_rank :]  # [T, 1, latent_dim + rope_dim]
        self.latent_norm.by_group(step, latents[..., : heads.latent_dim], latents[..., : heads.latent_dim])
        compressed = x
        if self.query_norm:
            compressed = step.scratch("compressed queries", heads.query_rank)
            self.query_norm.by_group(step, compressed[:, None], down[..., : heads.query_rank])

        queries = self.q_proj(step, compressed).view(len(x), num_heads, -1)  # [T, heads, plain_dim + rope_dim]
        rope_queries = queries[..., heads.plain_dim :]
        for each in (rope_queries, latents[..., heads.latent_dim :]):
            step.kernels.rotate(each, self.rope.table, step.batch.positions, self._rope_interleaved)
        plain = step.scratch("plain queries", num_heads * heads.plain_dim).view(len(x), num_heads, -1)
        step.kernels.multiply_add(plain, queries[..., : heads.plain_dim])

        selected = step.scratch("selected positions", top_k, torch.int32) if top_k else None
        if self.indexer:
            self.indexer(step, selected, x, compressed)
        mixed = self.attention(step, latents[:, 0], self.absorb_keys(step, plain), rope_queries, selected)
        return self.out_proj(step, self.value_proj(step, mixed).flatten(1))
