"""A mixture of experts: a router picks a few MLPs for each token.

Each rank has a slice of every expert or, with expert parallelism, some whole experts. Every rank of a stage has every
token, so either way one all-reduce adds up their terms.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tokenwire.errors import SetupError
from tokenwire_backend.layers.base import Layer, Scope
from tokenwire_backend.layers.context import StepContext
from tokenwire_backend.layers.linear import (
    ColumnParallelLinear,
    Linear,
    Sharded,
    column_parallel,
    replicated,
    row_parallel,
)
from tokenwire_backend.layers.mlp import MLP
from tokenwire_backend.layers.vector import Vector
from tokenwire_backend.weights.loader import WeightLoader
from tokenwire_backend.weights.specs import VectorSpec
from tokenwire_kernels.ops import PADDING, Activation, Kernels, RoutingParams


class Router(Layer):
    """Scores each token's experts in fp32. It is whole on every rank, and never quantized at load."""

    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        params: RoutingParams,
        *,
        bias: bool = False,
        score_bias: Scope | None = None,
        expert_scales: Scope | None = None,
        table: Vector | None = None,
    ) -> None:
        """`bias` is that of the matrix. The two scopes name the tensors that complete `params`.

        With a `table`, a token's experts are its id's row of that, and the scores only weigh them.
        """
        self.num_experts = num_experts
        self.top_k = top_k
        self.params = params
        self.gate = Linear(replace(replicated(scope, num_experts, hidden_size), bias=bias))
        self._table = table
        self._score_bias = score_bias and Vector(VectorSpec(score_bias.name, num_experts, identity=0.0))
        self._expert_scales = expert_scales and Vector(VectorSpec(expert_scales.name, num_experts, identity=1.0))

    def load(self, loader: WeightLoader) -> None:
        if self._table and not ((self._table.values >= 0) & (self._table.values < self.num_experts)).all():
            raise SetupError(f"{self._table.spec.name} names an expert that is not among the {self.num_experts}")
        bias, scales = (each.values if each else None for each in (self._score_bias, self._expert_scales))
        self.params = replace(self.params, bias=bias, expert_scales=scales)

    def route(self, step: StepContext, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights, both [T, top_k]."""
        logits = self.gate.project(step, step.scratch("router logits", self.num_experts, torch.float32), x)
        chosen = step.scratch("chosen experts", self.top_k, torch.int32)
        weights = step.scratch("expert weights", self.top_k, torch.float32)
        preset = None
        if self._table:
            preset = step.scratch("preset experts", self.top_k, torch.float32)
            step.kernels.gather(preset, self._table.values, step.batch.token_ids)
        step.kernels.route(chosen, weights, logits, self.params, preset)
        return chosen, weights


class Experts(Layer):
    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        intermediate_size: int,
        activation: Activation,
        count: int,
        *,
        up: Sequence[str] = ("gate_proj", "up_proj"),
        down: str = "down_proj",
        bias: bool = False,
        transposed: bool = False,
        interleaved: bool = False,
    ) -> None:
        """`up` names the gate, if there is one, and the up projection. The last two flags are `MatrixSpec`'s."""
        self.intermediate_size = intermediate_size
        self.activation = activation
        self.own: range | None = None  # the experts that this rank holds whole
        if scope.whole_experts and scope.num_ranks > 1:
            if count < scope.num_ranks:
                raise SetupError(
                    f"--enable-expert-parallel cannot give each of {scope.num_ranks} ranks one of this model's {count} "
                    "experts: leave it out, or lower --tensor-parallel-size"
                )
            self.own, scope = scope.shard(count), Scope(scope.name)
        expert, inner = scope / "{}", Sharded(intermediate_size, scope.shard(intermediate_size))
        up_spec = column_parallel(expert, up, hidden_size, [inner] * len(up), bias=bias, transposed=transposed)
        down_spec = row_parallel(expert / down, inner, hidden_size, bias=bias, transposed=transposed)
        self.up = Linear(
            replace(up_spec, gated=len(up) > 1, experts=count, own_experts=self.own, interleaved=interleaved)
        )
        self.down = Linear(replace(down_spec, experts=count, own_experts=self.own))

    def forward(self, step: StepContext, x: Tensor, chosen: Tensor, weights: Tensor | None) -> Tensor:
        """This rank's term of the result."""
        out, kernels = step.scratch("routed", x.shape[1]), step.kernels
        if self.own is None:
            self._mix(kernels, out, x, chosen, weights, step.adapters)
        elif kernels.name == "triton":
            self._mix_masked_pairs(step, self.own, out, x, chosen, weights)
        else:
            kernels.between_ops(partial(self._mix_own_pairs, kernels, self.own, out, x, chosen, weights, step.adapters))
        return out

    def _mix(
        self, kernels: Kernels, out: Tensor, x: Tensor, chosen: Tensor, weights: Tensor | None, adapters: Tensor | None
    ) -> None:
        stacks = self.up.weight, self.down.weight
        kernels.experts(out, x, chosen, weights, *stacks, activation=self.activation, adapters=adapters)

    def _mix_own_pairs(
        self,
        kernels: Kernels,
        own: range,
        out: Tensor,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor | None,
        adapters: Tensor | None,
    ) -> None:
        """Each pair of a token and one of this rank's experts becomes a row. A token's rows are added best first."""
        tokens, places = torch.where((chosen >= own.start) & (chosen < own.stop))
        out.zero_()
        if len(tokens):
            results, experts = out.new_empty(len(tokens), out.shape[1]), chosen[tokens, places, None] - own.start
            own_weights = None if weights is None else weights[tokens, places, None]
            self._mix(kernels, results, x[tokens], experts, own_weights, None if adapters is None else adapters[tokens])
            out.index_add_(0, tokens, results)

    def _mix_masked_pairs(
        self, step: StepContext, own: range, out: Tensor, x: Tensor, chosen: Tensor, weights: Tensor | None
    ) -> None:
        """The same in fixed shapes, for a graph: every pair is a row, and other ranks' count as padding."""
        kernels, (tokens, top_k), size = step.kernels, chosen.shape, x.shape[1]
        is_own = (chosen >= own.start) & (chosen < own.stop)
        adapters = torch.where(is_own, -1 if step.adapters is None else step.adapters[:, None], PADDING).int()
        experts = (chosen - own.start).clamp_(0, len(own) - 1)
        inputs, results = (step.scratch(name, top_k * size) for name in ("pair inputs", "pair results"))
        kernels.multiply_add(inputs.view(tokens, top_k, size), x[:, None].expand(-1, top_k, -1))
        self._mix(kernels, results.view(-1, size), inputs.view(-1, size), experts.view(-1, 1), None, adapters.view(-1))
        factors = is_own.float() if weights is None else weights * is_own
        total = step.scratch("sum of pairs", size, torch.float32)
        for place, result in enumerate(results.view(tokens, top_k, size).unbind(1)):
            target = out if place == top_k - 1 else total
            kernels.multiply_add(target, result, factors[:, place, None], addend=total if place else None)


class MixtureOfExperts(Layer):
    """Every token also goes through the `shared` expert, if there is one, which a sigmoid may gate."""

    def __init__(
        self, router: Router, experts: Experts, shared: MLP | None = None, shared_gate: Scope | None = None
    ) -> None:
        self.router = router
        self.experts = experts
        self.shared = shared
        self.shared_gate = None
        if shared and shared_gate:
            self.shared_gate = ColumnParallelLinear(replicated(shared_gate, 1, shared.up.spec.shape[1]), output="gate")

    def forward(self, step: StepContext, x: Tensor) -> Tensor:
        out = self.routed(step, x)
        if self.shared:
            gate = self.shared_gate(step, x) if self.shared_gate else None
            step.kernels.multiply_add(out, self.shared.partial_sum(step, x), gate, "sigmoid", addend=out)
        return step.all_reduce(out)

    def routed(self, step: StepContext, x: Tensor) -> Tensor:
        """This rank's term of the chosen experts' sum."""
        return self.experts(step, x, *self.router.route(step, x))
