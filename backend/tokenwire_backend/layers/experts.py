"""A mixture of experts: a router picks a few gated MLPs for each token. Every rank has a slice of every expert."""

from dataclasses import replace

from torch import Tensor

from tokenwire_backend.layers.base import Layer, Scope
from tokenwire_backend.layers.context import StepContext
from tokenwire_backend.layers.linear import Linear, Router, Sharded, column_parallel, row_parallel
from tokenwire_kernels.ops import Activation


class MixtureOfExperts(Layer):
    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        intermediate_size: int,
        activation: Activation,
        *,
        router: str,
        gate_up: tuple[str, str],
        down: str,
        num_experts: int,
        top_k: int,
        normalize: bool,
    ) -> None:
        """With `normalize`, the weights of a token's `top_k` experts are scaled to sum to 1."""
        self.intermediate_size = intermediate_size
        self.num_experts = num_experts
        self.top_k = top_k
        self._normalize = normalize
        self._activation = activation
        expert, inner = scope / "experts" / "{}", Sharded(intermediate_size, scope.shard(intermediate_size))
        self.router = Router(scope / router, hidden_size, num_experts)
        gate_up_spec = column_parallel(expert, gate_up, hidden_size, [inner, inner])
        self.gate_up = Linear(replace(gate_up_spec, gated=True, experts=num_experts))
        self.down = Linear(replace(row_parallel(expert / down, inner, hidden_size), experts=num_experts))

    def forward(self, step: StepContext, x: Tensor) -> Tensor:
        out = step.scratch("update", x.shape[1])
        step.kernels.experts(
            out,
            x,
            self.router(step, x),  # [T, experts]
            self.gate_up.weight,
            self.down.weight,
            top_k=self.top_k,
            normalize=self._normalize,
            activation=self._activation,
            adapters=step.adapters,
        )
        return step.all_reduce(out)
