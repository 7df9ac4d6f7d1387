"""The feed-forward block: down(activation(gate(x)) * up(x)), or down(activation(up(x))) where there is no gate."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from tokenwire_backend.layers.base import Layer, Scope
from tokenwire_backend.layers.context import StepContext
from tokenwire_backend.layers.linear import (
    ColumnParallelLinear,
    RowParallelLinear,
    Sharded,
    column_parallel,
    row_parallel,
)
from tokenwire_kernels.ops import Activation


class MLP(Layer):
    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        intermediate_size: int,
        activation: Activation,
        *,
        up: Sequence[str],
        down: str,
        gated: bool = True,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        """For a gated MLP, `up` names the gate and the up projection, or one module that stores both."""
        self.intermediate_size = intermediate_size
        inner = Sharded(intermediate_size, scope.shard(intermediate_size))
        up_spec = column_parallel(scope, up, hidden_size, [inner] * (1 + gated), bias=bias, transposed=transposed)
        self.up = ColumnParallelLinear(replace(up_spec, gated=gated), activation)
        self.down = RowParallelLinear(row_parallel(scope / down, inner, hidden_size, bias=bias, transposed=transposed))

    def forward(self, step: StepContext, x: Tensor) -> Tensor:
        return self.down(step, self.up(step, x))

    def partial_sum(self, step: StepContext, x: Tensor) -> Tensor:
        return self.down.partial_sum(step, self.up(step, x))
