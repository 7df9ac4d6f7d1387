"""Gated DeltaNet and Mamba 2: token mixers whose state has a fixed size, however long the sequence.

Both project a token to queries, keys and values, pass those through a short convolution, update a matrix for each head,
and gate the result. Mamba calls the three C, B and x. Key heads, which it calls groups, are split between ranks.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tokenwire.errors import SetupError
from tokenwire_backend.cache.spec import CacheSize, RecurrentStateSpec
from tokenwire_backend.layers.base import Layer, Scope
from tokenwire_backend.layers.context import StepContext
from tokenwire_backend.layers.linear import ColumnParallelLinear, RowParallelLinear, Sharded, row_parallel, stored_rows
from tokenwire_backend.layers.norm import RMSNorm
from tokenwire_backend.layers.vector import Vector
from tokenwire_backend.weights.loader import WeightLoader
from tokenwire_backend.weights.specs import MatrixSpec, VectorSpec, WeightSlice
from tokenwire_kernels.ops import CONV_TAPS, Kernels, RecurrenceParams


@dataclass(frozen=True)
class RecurrentHeads:
    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int

    @property
    def key_size(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def value_size(self) -> int:
        return self.num_heads * self.value_dim

    @property
    def qkv_size(self) -> int:
        return 2 * self.key_size + self.value_size

    def shard(self, scope: Scope) -> "RecurrentHeads":
        """This rank's."""
        if self.num_key_heads % (ranks := scope.num_ranks):
            raise SetupError(
                f"--tensor-parallel-size {ranks} cannot split the {self.num_key_heads} key heads of this model's "
                "recurrent layers evenly"
            )
        return replace(self, num_heads=self.num_heads // ranks, num_key_heads=self.num_key_heads // ranks)


class RecurrentCache(NamedTuple):
    history: Tensor  # [slots, CONV_TAPS - 1, qkv_size]: the convolution's last inputs
    matrices: Tensor  # [slots, heads, key_dim * value_dim]


class Recurrence(Layer):
    """From projected queries, keys and values to the heads' results: the convolution and the state."""

    params: RecurrenceParams

    def __init__(
        self,
        scope: Scope,
        heads: RecurrentHeads,
        channels: tuple[range, ...],
        *,
        mamba: bool = False,
        conv_bias: bool = False,
        dt_limit: tuple[float, float] = (0.0, math.inf),
    ) -> None:
        """`channels` are this rank's queries, keys and values among those of the stored convolution."""
        self.heads = heads.shard(scope)
        self._dt_limit = dt_limit

        def by_channel(name: str, identity: float, taps: int = 0) -> Vector:
            return Vector(VectorSpec((scope / name).name, heads.qkv_size, identity, parts=channels, taps=taps))

        def by_head(name: str) -> Vector:
            return Vector(VectorSpec((scope / name).name, heads.num_heads, 0.0, parts=(scope.shard(heads.num_heads),)))

        self.taps = by_channel("conv1d.weight", 1 / CONV_TAPS, CONV_TAPS)
        self.conv_bias = by_channel("conv1d.bias", 0.0) if conv_bias else None
        self.a_log = by_head("A_log")
        self.dt_bias = by_head("dt_bias")
        self.skip = by_head("D") if mamba else None

    def state(self) -> RecurrentStateSpec:
        return RecurrentStateSpec(4 * sum(map(math.prod, self._state_shapes())))

    def new_cache(self, kernels: Kernels, size: CacheSize, dtype: torch.dtype) -> RecurrentCache:
        shapes = self._state_shapes()
        return RecurrentCache(*(kernels.untouched((size.num_states, *shape), torch.float32) for shape in shapes))

    def load(self, loader: WeightLoader) -> None:
        self.params = RecurrenceParams(
            **vars(self.heads),
            a_log=self.a_log.values,
            dt_bias=self.dt_bias.values,
            skip=self.skip.values if self.skip else None,
            dt_limit=self._dt_limit,
        )

    def forward(self, step: StepContext, projected: Tensor, gates: Tensor) -> Tensor:
        cache, bias = step.caches[self], self.conv_bias.values if self.conv_bias else None
        qkv, out = step.scratch("convolved", self.heads.qkv_size), step.scratch("recurrence", self.heads.value_size)
        step.kernels.causal_conv(qkv, projected, cache.history, step.batch, self.taps.values, bias)
        step.kernels.recurrence(out, qkv, gates, cache.matrices, step.batch, self.params)
        step.state_written(self)
        return out

    def _state_shapes(self) -> list[tuple[int, int]]:
        heads = self.heads
        return [(CONV_TAPS - 1, heads.qkv_size), (heads.num_heads, heads.key_dim * heads.value_dim)]


class RecurrentMixer(Layer):
    """`in_proj` gives the queries, keys and values, then the output's gate, then the recurrence's gates."""

    in_proj: ColumnParallelLinear
    recurrence: Recurrence
    out_proj: RowParallelLinear

    def forward(self, step: StepContext, x: Tensor) -> Tensor:
        projected, heads = self.in_proj(step, x), self.recurrence.heads
        gates_at = heads.qkv_size + heads.value_size
        y = self.recurrence(step, projected[:, : heads.qkv_size], projected[:, gates_at:])
        self.norm_and_gate(step, y, projected[:, heads.qkv_size : gates_at])
        step.tokens_mixed(self.recurrence)
        return self.out_proj(step, step.live_rows("recurrence", y))

    def norm_and_gate(self, step: StepContext, y: Tensor, gate: Tensor) -> None:
        raise NotImplementedError


class GatedDeltaNet(RecurrentMixer):
    def __init__(self, scope: Scope, hidden_size: int, heads: RecurrentHeads, eps: float, *, by_key_head: bool) -> None:
        """With `by_key_head`, the projections are stored as in Qwen3-Next, and otherwise as in Qwen3.5."""
        keys, values = heads.key_size, heads.value_size
        channels = _own_parts(scope, (0, keys), (keys, keys), (2 * keys, values))
        if by_key_head:
            slices = _slices_by_key_head(scope, hidden_size, heads)
        else:
            slices = _slices(scope / "in_proj_qkv", (heads.qkv_size, hidden_size), channels)
            for name, size in (("in_proj_z", values), ("in_proj_a", heads.num_heads), ("in_proj_b", heads.num_heads)):
                slices += _slices(scope / name, (size, hidden_size), (scope.shard(size),))
        self.in_proj = ColumnParallelLinear(MatrixSpec(tuple(slices)))
        self.recurrence = Recurrence(scope, heads, channels)
        self.norm = RMSNorm(scope / "norm", heads.value_dim, eps)
        self.out_proj = RowParallelLinear(
            row_parallel(scope / "out_proj", Sharded(values, scope.shard(values)), hidden_size)
        )

    def norm_and_gate(self, step: StepContext, y: Tensor, gate: Tensor) -> None:
        by_head = y.view(len(y), self.recurrence.heads.num_heads, -1)
        self.norm.by_group(step, by_head, by_head)
        step.kernels.multiply_add(y, y, gate, "silu")


class Mamba2(RecurrentMixer):
    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        heads: RecurrentHeads,
        eps: float,
        *,
        bias: bool,
        conv_bias: bool,
        dt_limit: tuple[float, float],
    ) -> None:
        # The convolution is stored as [x, B, C], and the projection as [gate, x, B, C, dt].
        keys, values, gates_at = heads.key_size, heads.value_size, heads.value_size + heads.qkv_size
        qkv = [(values + keys, keys), (values, keys), (0, values)]
        rows = _own_parts(scope, *((values + at, size) for at, size in qkv), (0, values), (gates_at, heads.num_heads))
        slices = _slices(scope / "in_proj", (gates_at + heads.num_heads, hidden_size), rows)
        self.in_proj = ColumnParallelLinear(MatrixSpec(tuple(slices), bias=bias))
        channels = _own_parts(scope, *qkv)
        self.recurrence = Recurrence(scope, heads, channels, mamba=True, conv_bias=conv_bias, dt_limit=dt_limit)
        own = Sharded(values, scope.shard(values))
        self.norm_weight = Vector(VectorSpec((scope / "norm.weight").name, values, identity=1.0, parts=(own.own,)))
        self._eps = eps
        self.out_proj = RowParallelLinear(row_parallel(scope / "out_proj", own, hidden_size, bias=bias))

    def norm_and_gate(self, step: StepContext, y: Tensor, gate: Tensor) -> None:
        step.kernels.multiply_add(y, y, gate, "silu")
        by_group = y.view(len(y), self.recurrence.heads.num_key_heads, -1)
        step.kernels.norm_groups(by_group, by_group, self.norm_weight.values.view(by_group.shape[1:]), self._eps)


def _own_parts(scope: Scope, *spans: tuple[int, int]) -> tuple[range, ...]:
    """This rank's part of each (start, size)."""
    return tuple(range(start + scope.shard(size).start, start + scope.shard(size).stop) for start, size in spans)


def _slices(module: Scope, shape: tuple[int, int], parts: tuple[range, ...]) -> list[WeightSlice]:
    return [stored_rows(module, shape, part.start, len(part)) for part in parts]


def _slices_by_key_head(scope: Scope, hidden_size: int, heads: RecurrentHeads) -> list[WeightSlice]:
    """Each key head has its [q, k, v, z] together in one module, and its [b, a] in another."""
    group = heads.num_heads // heads.num_key_heads
    key, values = heads.key_dim, group * heads.value_dim
    modules = {
        "in_proj_qkvz": [(0, key), (key, key), (2 * key, values), (2 * key + values, values)],
        "in_proj_ba": [(group, group), (0, group)],
    }
    slices = []
    for name, spans in modules.items():
        stride = sum(size for _, size in spans)
        shape = (heads.num_key_heads * stride, hidden_size)
        own = scope.shard(heads.num_key_heads)
        slices += [stored_rows(scope / name, shape, head * stride + at, size) for at, size in spans for head in own]
    return slices
