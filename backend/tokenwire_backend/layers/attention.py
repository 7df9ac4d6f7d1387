"""Self-attention over the paged KV cache. Heads are split between ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenwire.errors import SetupError
from tokenwire_backend.cache.spec import CacheSize, KVCacheSpec
from tokenwire_backend.layers.base import Layer, Scope
from tokenwire_backend.layers.context import StepContext
from tokenwire_backend.layers.linear import (
    ColumnParallelLinear,
    RowParallelLinear,
    Sharded,
    column_parallel,
    row_parallel,
    stored_rows,
)
from tokenwire_backend.layers.norm import Norm
from tokenwire_backend.layers.position_bias import RelativePositionBias
from tokenwire_backend.layers.rope import RotaryEmbedding
from tokenwire_backend.layers.vector import Vector
from tokenwire_backend.weights.loader import WeightLoader
from tokenwire_backend.weights.specs import MatrixSpec, VectorSpec
from tokenwire_kernels.ops import AttentionParams, Kernels, KVCache


@dataclass(frozen=True)
class AttentionHeads:
    num_heads: int
    num_kv_heads: int
    head_dim: int

    def shard(self, scope: Scope) -> tuple[Sharded, Sharded]:
        """This rank's features of the queries, and of the keys or values."""
        if not self._splits_into(scope.num_ranks):
            sizes = ", ".join(str(size) for size in range(1, self.num_heads + 1) if self._splits_into(size))
            raise SetupError(
                f"--tensor-parallel-size {scope.num_ranks} cannot split this model's {self.num_heads} attention heads "
                f"and {self.num_kv_heads} key/value heads evenly: choose one of {sizes}"
            )
        return self._features(self.num_heads, scope), self._features(self.num_kv_heads, scope)

    def _splits_into(self, ranks: int) -> bool:
        return self.num_heads % ranks == 0 and (self.num_kv_heads % ranks == 0 or ranks % self.num_kv_heads == 0)

    def _features(self, num_heads: int, scope: Scope) -> Sharded:
        own = scope.shard(num_heads)
        stop = max(own.stop, own.start + 1)  # with more ranks than heads, several ranks hold the same head
        return Sharded(num_heads * self.head_dim, range(own.start * self.head_dim, stop * self.head_dim))


class PagedAttention(Layer):
    """From projected queries, keys and values to attention's result: the QK norm, RoPE, the cache and the softmax."""

    params: AttentionParams
    group = 0  # which of the model's groups of layers it is in; see cache/groups.py

    def __init__(
        self,
        scope: Scope,
        heads: AttentionHeads,
        *,
        scale: float,
        rope: RotaryEmbedding | None,
        window: int,
        soft_cap: float,
        q_norm: Norm | None,
        k_norm: Norm | None,
        rope_interleaved: bool = False,
        chunked: bool = False,
        sinks: Vector | None = None,
        position_bias: RelativePositionBias | None = None,
    ) -> None:
        self.name = scope.name
        self.heads = heads  # this rank's
        self.scale = scale
        self.rope = rope
        self.window = window
        self.soft_cap = soft_cap
        self.q_norm = q_norm
        self.k_norm = k_norm
        self.rope_interleaved = rope_interleaved
        self.chunked = chunked
        self.sinks = sinks
        self.position_bias = position_bias

    def state(self) -> KVCacheSpec:
        return KVCacheSpec(self.heads.num_kv_heads, self.heads.head_dim)

    def new_cache(self, kernels: Kernels, size: CacheSize, dtype: torch.dtype) -> KVCache:
        return kernels.new_cache(size.num_blocks, size.block_size, self.params, dtype)

    def load(self, loader: WeightLoader) -> None:
        k_scale, v_scale = loader.source.cache_scales(self.name)
        self.params = AttentionParams(
            num_heads=self.heads.num_heads,
            num_kv_heads=self.heads.num_kv_heads,
            head_dim=self.heads.head_dim,
            scale=self.scale,
            window=self.window,
            soft_cap=self.soft_cap,
            rope=self.rope.table if self.rope else None,
            q_norm=self.q_norm.params if self.q_norm else None,
            k_norm=self.k_norm.params if self.k_norm else None,
            k_scale=k_scale,
            v_scale=v_scale,
            rope_interleaved=self.rope_interleaved,
            chunked=self.chunked,
            sinks=self.sinks.values if self.sinks else None,
            position_bias=self.position_bias.table if self.position_bias else None,
        )

    def forward(self, step: StepContext, qkv: Tensor, gate: Tensor | None = None) -> Tensor:
        cache, batch = step.caches[self], step.batch.for_group(self.group)
        if step.images and self.rope and self.rope.axes:
            table, rows = step.images.rope_table(self.rope.table, self.rope.axes)
            step.kernels.rope_and_cache(qkv, cache, replace(batch, positions=rows), replace(self.params, rope=table))
        else:
            step.kernels.rope_and_cache(qkv, cache, batch, self.params)
        step.state_written(self)
        out = step.scratch("attention", self.heads.num_heads * self.heads.head_dim)
        step.kernels.attention(out, qkv, cache, batch, self.params)
        if gate is not None:
            step.kernels.multiply_add(out, out, gate, "sigmoid")
        step.tokens_mixed(self)
        return step.live_rows("attention", out)


class GroupedQueryAttention(Layer):
    """Multi-head attention with its projections. Several query heads may share a key/value head."""

    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        heads: AttentionHeads,
        *,
        qkv: Sequence[str],
        out: str,
        rope: RotaryEmbedding | None,
        scale: float | None = None,
        window: int = 0,
        soft_cap: float = 0.0,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
        qkv_bias: bool = False,
        out_bias: bool = False,
        transposed: bool = False,
        rope_interleaved: bool = False,
        chunked: bool = False,
        sinks: str | None = None,
        position_bias: RelativePositionBias | None = None,
        gated: bool = False,
        prepare: Layer | None = None,
    ) -> None:
        """`qkv` names the three projections, or one module that stores them all. A `window` of 0 is no limit.

        If the result is `gated`, the query projection has each head's gate after its query. `prepare` gets the queries,
        keys and values, each [T, heads, head_dim], and changes them in place ahead of the QK norm and RoPE.
        """
        queries, keys = heads.shard(scope)
        own = AttentionHeads(len(queries.own) // heads.head_dim, len(keys.own) // heads.head_dim, heads.head_dim)
        spec = column_parallel(scope, qkv, hidden_size, [queries, keys, keys], bias=qkv_bias, transposed=transposed)
        self.gate_proj = None
        if gated:
            shape, size = (2 * queries.size, hidden_size), heads.head_dim
            query_rows, gate_rows = (
                tuple(stored_rows(scope / qkv[0], shape, 2 * start + offset, size) for start in queries.own[::size])
                for offset in (0, size)
            )
            spec = replace(spec, slices=query_rows + spec.slices[1:])
            self.gate_proj = ColumnParallelLinear(MatrixSpec(gate_rows, bias=qkv_bias), output="gate")
        self.qkv_proj = ColumnParallelLinear(spec)
        self.prepare = prepare
        own_sinks = None
        if sinks:
            own_heads = (scope.shard(heads.num_heads),)
            own_sinks = Vector(VectorSpec((scope / sinks).name, heads.num_heads, identity=0.0, parts=own_heads))
        self.attention = PagedAttention(
            scope,
            own,
            scale=heads.head_dim**-0.5 if scale is None else scale,
            rope=rope,
            window=window,
            soft_cap=soft_cap,
            q_norm=q_norm,
            k_norm=k_norm,
            rope_interleaved=rope_interleaved,
            chunked=chunked,
            sinks=own_sinks,
            position_bias=position_bias,
        )
        self.out_proj = RowParallelLinear(
            row_parallel(scope / out, queries, hidden_size, bias=out_bias, transposed=transposed)
        )

    def forward(self, step: StepContext, x: Tensor) -> Tensor:
        qkv = self.qkv_proj(step, x)  # [T, (heads + 2 * kv_heads) * head_dim]
        if self.prepare:
            heads = self.attention.heads
            by_head = qkv.view(len(qkv), -1, heads.head_dim)
            self.prepare(step, *by_head.split_with_sizes([heads.num_heads, heads.num_kv_heads, heads.num_kv_heads], 1))
        gate = self.gate_proj(step, x) if self.gate_proj else None
        return self.out_proj(step, self.attention(step, qkv, gate))  # [T, H]


class SharedCacheAttention(Layer):
    """A layer with only queries of its own. It attends to what the earlier layer `source` has cached."""

    def __init__(
        self, scope: Scope, hidden_size: int, heads: AttentionHeads, source: PagedAttention, q_norm: Norm, *, bias: bool
    ) -> None:
        queries, _ = heads.shard(scope)
        self.source = source
        self.q_proj = ColumnParallelLinear(column_parallel(scope, ["q_proj"], hidden_size, [queries], bias=bias))
        self.q_norm = q_norm
        self.out_proj = RowParallelLinear(row_parallel(scope / "o_proj", queries, hidden_size, bias=bias))

    def forward(self, step: StepContext, x: Tensor) -> Tensor:
        params, batch, norm = self.source.params, step.batch.for_group(self.source.group), self.q_norm.params
        qkv = step.scratch("queries alone", (params.num_heads + 2 * params.num_kv_heads) * params.head_dim)
        queries = qkv.view(len(x), -1, params.head_dim)[:, : params.num_heads]
        step.kernels.norm_groups(queries, self.q_proj(step, x).view(queries.shape), norm.weight, norm.eps)
        if params.rope is not None:
            step.kernels.rotate(queries, params.rope, batch.positions, params.rope_interleaved)
        out = step.scratch("attention", params.num_heads * params.head_dim)
        step.kernels.attention(out, qkv, step.caches[self.source], batch, params)
        return self.out_proj(step, out)
