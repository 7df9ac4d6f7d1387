"""The rows and columns that llama.cpp's converter puts in another order, and how to put them back."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tokenwire_backend.weights.formats.gguf import GgufConfig
from tokenwire_kernels.weight import Weight

# Their queries and keys are ordered for a RoPE that rotates neighbours. Ours rotates halves.
_ROTATE_NEIGHBOURS = ("llama", "mistral3", "nemotron_h", "nemotron_h_moe")
# Their value heads take turns among the key heads. A checkpoint has each key head's together.
_VALUE_HEADS_TAKE_TURNS = ("qwen35", "qwen35moe")


class GgufOrder:
    def __init__(self, config: GgufConfig, head_dim: int) -> None:
        self._head_dim = head_dim if config.architecture in _ROTATE_NEIGHBOURS else 0
        self._heads = config.delta_net_heads() if config.architecture in _VALUE_HEADS_TAKE_TURNS else None

    def of_rows(self, name: str, height: int) -> Tensor | None:
        """The stored place of each row of a module, or of each entry of a vector. None if they are in place."""
        owner, _, part = name.removesuffix(".weight").rpartition(".")
        if self._head_dim and part in ("q_proj", "k_proj"):
            return _swapped(height, self._head_dim // 2, 2, 1)
        if not self._heads or not owner.endswith("linear_attn") or part in ("norm", "out_proj"):
            return None
        num_key_heads, group, key_dim, _ = self._heads
        keys = 2 * num_key_heads * key_dim if part in ("in_proj_qkv", "conv1d") else 0  # these come first
        values = _swapped(height - keys, group, num_key_heads, (height - keys) // (group * num_key_heads))
        return torch.cat([torch.arange(keys), keys + values])

    def restore_columns(self, module: str, weight: Weight) -> Weight:
        if not self._heads or self._heads.group == 1 or not module.endswith("linear_attn.out_proj"):
            return weight
        num_key_heads, group, _, size = self._heads
        order = _swapped(group * num_key_heads, group, num_key_heads, 1)

        def restored(table: Tensor, span: int) -> Tensor:
            """An entry whose `span` of inputs reaches over two heads is repeated for each."""
            if not span:
                return table
            entries = torch.arange(0, weight.shape[1], math.gcd(span, size)).view(len(order), -1)[order] // span
            return table[:, entries.flatten()]

        changes: dict[str, Any] = {
            name: restored(each, weight.table_span(name)) for name, each in weight.tables.items()
        }
        for name in ("group_size", "super_group_size"):
            changes[name] = getattr(weight, name) and math.gcd(getattr(weight, name), size)
        return replace(weight, codes=restored(weight.codes, 1), **changes)


def _swapped(size: int, outer: int, inner: int, run: int) -> Tensor:
    """The places of what is stored as [..., outer, inner, run], when read as [..., inner, outer, run]."""
    return torch.arange(size).view(-1, outer, inner, run).transpose(1, 2).flatten()
