"""DeepSeek V4's attention: a short window of tokens, and one pooled entry for each earlier run of them.

One vector is every head's key and value. RoPE turns its last dims, so the result is turned back. Layers that pool
lightly have an indexer, with entries of its own, that picks which entries a token sees. A run that is not yet
complete is recurrent state.

Heads and the groups of the output projection are split between ranks. Every rank has the whole cache.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenwire.errors import SetupError
from tokenwire_backend.cache.spec import CacheSize, RecurrentStateSpec
from tokenwire_backend.layers.base import Layer, Scope
from tokenwire_backend.layers.context import StepContext
from tokenwire_backend.layers.latent_attention import PagedLatentAttention, PagedLatents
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
from tokenwire_backend.layers.norm import RMSNorm
from tokenwire_backend.layers.rope import RotaryEmbedding
from tokenwire_backend.layers.vector import Vector
from tokenwire_backend.weights.loader import WeightLoader
from tokenwire_backend.weights.specs import MatrixSpec, VectorSpec
from tokenwire_kernels.ops import Kernels, LatentCache, RecentTokens

MIN_RATE = 4


@dataclass(frozen=True)
class CompressedHeads:
    num_heads: int
    head_dim: int
    query_rank: int
    num_groups: int  # of heads, each with an output matrix of its own
    output_rank: int  # of each group


class OpenRuns(Layer):
    """The runs that are still being pooled. With `overlap`, an entry covers the run before its own as well."""

    def __init__(self, scope: Scope, hidden_size: int, size: int, rate: int, *, overlap: bool) -> None:
        self.size = size
        width = Sharded.whole(size * (1 + overlap))
        spec = column_parallel(scope, ["wkv", "wgate"], hidden_size, [width, width])
        self.proj = ColumnParallelLinear(replace(spec, kind="replicated"), output="run inputs")
        self.bias = Vector(VectorSpec((scope / "ape").name, rate, identity=0.0, columns=width.size))

    def state(self) -> RecurrentStateSpec:
        return RecurrentStateSpec(4 * 6 * self.size)

    def new_cache(self, kernels: Kernels, size: CacheSize, dtype: torch.dtype) -> Tensor:
        return kernels.untouched((size.num_states, 6, self.size), torch.float32)

    def forward(self, step: StepContext, x: Tensor) -> Tensor:
        out = step.scratch("pooled", self.size)
        step.kernels.compress(out, self.proj(step, x), step.caches[self], step.batch, self.bias.values)
        return out


class Compressor(PagedLatents):
    stride = MIN_RATE

    def __init__(
        self, scope: Scope, hidden_size: int, size: int, rate: int, rope: RotaryEmbedding, eps: float, *, overlap: bool
    ) -> None:
        self.width = size
        self.rate = rate
        self.rope = rope
        rope.max_lag = max(rope.max_lag, rate - 1)
        self.runs = OpenRuns(scope, hidden_size, size, rate, overlap=overlap)
        self.norm = RMSNorm(scope / "norm", size, eps)

    def update(self, step: StepContext, x: Tensor) -> LatentCache:
        """Caches an entry for each run that ends in this step. RoPE turns it as the run's first token."""
        entries = self.norm.in_place(step, self.runs(step, x))
        _rotate(step, entries[:, None], self.rope.lagging(self.rate - 1))
        cache: LatentCache = step.caches[self]
        step.kernels.cache_latents(entries, cache, step.batch.for_group(self.group))
        return cache


class EntryIndexer(Layer):
    def __init__(
        self, scope: Scope, hidden_size: int, query_rank: int, num_heads: int, top_k: int, keys: Compressor
    ) -> None:
        self.num_heads = num_heads
        self.top_k = top_k
        self.keys = keys
        queries = column_parallel(scope, ["wq_b"], query_rank, [Sharded.whole(num_heads * keys.width)])
        self.q_proj = ColumnParallelLinear(queries, output="index queries")
        self.head_weights = ColumnParallelLinear(
            replicated(scope / "weights_proj", num_heads, hidden_size), output="gate"
        )

    def forward(self, step: StepContext, x: Tensor, compressed_queries: Tensor) -> Tensor:
        queries = self.q_proj(step, compressed_queries).view(len(x), self.num_heads, -1)
        _rotate(step, queries, self.keys.rope.table)
        selected, cache = step.scratch("selected entries", self.top_k, torch.int32), self.keys.update(step, x)
        step.kernels.select_tokens(
            selected, queries, self.head_weights(step, x), cache, step.batch.for_group(self.keys.group)
        )
        return selected


class WindowAndEntries(PagedLatentAttention):
    def __init__(self, num_heads: int, head_dim: int, window: int, sinks: Vector) -> None:
        super().__init__(num_heads, head_dim, 0, head_dim**-0.5, 0)
        self.window = window
        self.sinks = sinks

    def attend(
        self,
        step: StepContext,
        vectors: Tensor,
        queries: Tensor,
        compressor: Compressor | None,
        selected: Tensor | None,
    ) -> Tensor:
        own = step.batch.for_group(self.group)
        recent = RecentTokens(step.caches[self], self.window, self.sinks.values, own.table_rows)
        entries, batch = (
            (step.caches[compressor], step.batch.for_group(compressor.group)) if compressor else (None, own)
        )
        step.kernels.cache_latents(vectors, recent.cache, own)
        step.state_written(self)
        out = step.scratch("attention", self.num_heads * self.width).view(queries.shape)
        step.kernels.latent_attention(out, queries, None, entries, batch, self.scale, selected, recent)
        return out


class CompressedAttention(Layer):
    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        heads: CompressedHeads,
        *,
        window: int,
        rope: RotaryEmbedding,
        eps: float,
        compressor: Compressor | None,
        indexer: EntryIndexer | None,
    ) -> None:
        if heads.num_groups % scope.num_ranks:
            raise SetupError(
                f"--tensor-parallel-size {scope.num_ranks} cannot split this model's {heads.num_groups} groups of "
                "attention heads evenly"
            )
        self.heads = heads
        self.rope = rope
        self._eps = eps
        own, groups, size = (
            scope.shard(heads.num_heads),
            scope.shard(heads.num_groups),
            heads.num_heads * heads.head_dim,
        )
        parts = [Sharded.whole(heads.query_rank), Sharded.whole(heads.head_dim)]
        self.down_proj = ColumnParallelLinear(
            column_parallel(scope, ["wq_a", "wkv"], hidden_size, parts), output="latents"
        )
        self.query_norm = RMSNorm(scope / "q_norm", heads.query_rank, eps)
        self.kv_norm = RMSNorm(scope / "kv_norm", heads.head_dim, eps)
        self.q_proj = ColumnParallelLinear(
            column_parallel(scope, ["wq_b"], heads.query_rank, [Sharded(size, scope.shard(size))])
        )
        self.compressor = compressor
        self.indexer = indexer
        sinks = Vector(VectorSpec((scope / "attn_sink").name, heads.num_heads, identity=0.0, parts=(own,)))
        self.attention = WindowAndEntries(len(own), heads.head_dim, window, sinks)
        rank, ranks = heads.output_rank, heads.num_groups * heads.output_rank
        rows = stored_rows(scope / "wo_a", (ranks, size // heads.num_groups), groups.start * rank, rank)
        self.group_proj = PerHeadLinear(MatrixSpec((rows,), experts=len(groups), head_stride=rank), "values")
        self.out_proj = RowParallelLinear(row_parallel(scope / "wo_b", Sharded(ranks, scope.shard(ranks)), hidden_size))

    def load(self, loader: WeightLoader) -> None:
        self._conjugate = torch.tensor([1.0, -1.0], device=loader.store.kernels.device).repeat(
            self.rope.table.shape[1] // 2
        )

    def forward(self, step: StepContext, x: Tensor) -> Tensor:
        heads, table = self.heads, self.rope.table
        down, compressed = self.down_proj(step, x)[:, None], step.scratch("compressed queries", heads.query_rank)
        vectors = down[..., heads.query_rank :]  # [T, 1, head_dim]
        self.query_norm.by_group(step, compressed[:, None], down[..., : heads.query_rank])
        self.kv_norm.by_group(step, vectors, vectors)
        queries = self.q_proj(step, compressed).view(len(x), -1, heads.head_dim)
        step.kernels.norm_groups(queries, queries, None, self._eps)
        _rotate(step, queries, table)
        _rotate(step, vectors, table)

        if self.compressor:
            self.compressor.update(step, x)
        selected = self.indexer(step, x, compressed) if self.indexer else None
        out = self.attention.attend(step, vectors[:, 0], queries, self.compressor, selected)
        # Turning back is turning forward between two complex conjugations.
        turned = out[..., -table.shape[1] :]
        step.kernels.multiply_add(turned, turned, self._conjugate)
        _rotate(step, out, table)
        step.kernels.multiply_add(turned, turned, self._conjugate)
        return self.out_proj(step, self.group_proj(step, out.view(len(x), self.group_proj.spec.experts, -1)).flatten(1))


def _rotate(step: StepContext, x: Tensor, table: Tensor) -> None:
    step.kernels.rotate(x[..., -table.shape[1] :], table, step.batch.positions, True)
