"""Stands behind transformers' interface for experts. The module keeps its own router and activation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Projection = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class ExpertStack:
    """One layer's experts, which the module holds in two parameters of three dimensions."""

    count: int
    top_k: int
    hidden_size: int
    intermediate_size: int
    gated: bool
    transposed: bool  # each expert's matrix is [in, out]

    @classmethod
    def of(cls, module: Any, top_k: int) -> "ExpertStack":
        count, *shape = module.down_proj.shape
        hidden_size, intermediate_size = reversed(shape) if module.is_transposed else shape
        return cls(count, top_k, hidden_size, intermediate_size, module.has_gate, module.is_transposed)

    @property
    def parameters(self) -> dict[str, tuple[str, ...]]:
        """For the first projection and then the second: its parameter, and its parts in each expert."""
        first = {"gate_up_proj": ("gate_proj", "up_proj")} if self.gated else {"up_proj": ("up_proj",)}
        return {**first, "down_proj": ("down_proj",)}


def implements_experts(module: object) -> bool:
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "_apply_gate", "down_proj"))


def mix_experts(
    module: Any,
    up: Sequence[Projection],
    down: Sequence[Projection],
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """[T, H]. A row adds its experts' results in the order of their indices, whatever the other rows chose."""
    experts, order = top_k_index.flatten().sort(stable=True)
    rows = order // top_k_index.shape[-1]
    chosen, counts = (each.tolist() for each in torch.unique_consecutive(experts, return_counts=True))

    def project(matrices: Sequence[Projection], x: Tensor, name: str) -> Tensor:
        y = torch.cat([matrices[expert](part) for expert, part in zip(chosen, x.split_with_sizes(counts), strict=True)])
        return y + getattr(module, f"{name}_bias")[experts] if module.has_bias else y

    if module.has_gate:
        inner = module._apply_gate(project(up, hidden_states[rows], "gate_up_proj"))
    else:
        inner = module.act_fn(project(up, hidden_states[rows], "up_proj"))
    results = project(down, inner, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        results = module._apply_post_expert_norm(results, experts)
    weighted = results.float() * top_k_weights.flatten()[order, None]
    total = weighted.new_zeros(hidden_states.shape).index_add_(0, rows, weighted)
    return total.to(hidden_states.dtype)
