"""transformers' module as a `CausalLM`, which the runtime sizes, loads and runs like any other."""

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tokenwire_backend.layers import Scope, StepContext, Workspace
from tokenwire_backend.models.base import CausalLM
from tokenwire_backend.models.fallback.attention import PAGED, InterfaceAttention, handling_attention
from tokenwire_backend.models.fallback.config import TransformersConfig
from tokenwire_backend.models.fallback.experts import mix_experts
from tokenwire_backend.models.fallback.layers import PackedExperts, PackedMatrix, PlainTensor, WidestProjection
from tokenwire_backend.models.fallback.module import SplitModule, empty_module, own_logits, replace_tensor
from tokenwire_backend.weights.loader import WeightLoader
from tokenwire_backend.weights.specs import WeightMap, without_prefix


class TransformersModel(CausalLM):
    """Its steps run op by op: the torch ops between our kernels cannot be recorded, and some wait for the device."""

    config: TransformersConfig

    def __init__(self, config: TransformersConfig) -> None:
        super().__init__(config, Scope())
        anatomy = config.anatomy
        self.max_positions = config.max_position_embeddings
        self._own_matrices = {
            name: PackedMatrix([name.removesuffix(".weight")], use.shape, use.kind, transposed=use.transposed)
            for name, use in anatomy.matrices.items()
        }
        tensors = {name: PlainTensor(name, shape) for name, shape in anatomy.tensors.items()}
        self.tensors = list(tensors.values())
        self.experts = [PackedExperts(name, stack) for name, stack in anatomy.experts.items()]
        self.attention = [
            InterfaceAttention(Scope(without_prefix(call.module)), call, tensors[call.sinks] if call.sinks else None)
            for call in anatomy.attention
        ]
        widths = (use.shape[1] for use in anatomy.matrices.values())
        self.widest = WidestProjection(max(widths, default=config.hidden_size))
        self.tie(anatomy.ties)

    def tie(self, ties: dict[str, str]) -> None:
        """Makes each of these matrices share the weights of the one that it maps to. All others have their own."""
        own = self._own_matrices
        self._matrix_by_name = {name: own.get(ties.get(name, name), matrix) for name, matrix in own.items()}
        self.matrices = list(dict.fromkeys(self._matrix_by_name.values()))

    @property
    def weight_map(self) -> WeightMap:
        specs = tuple(spec for layer in self.walk() for spec in layer.weights())
        return WeightMap(specs, self.renames, self.unused_tensors, (self.matrices[0].spec, self.matrices[-1].spec))

    @property
    def attention_break_even(self) -> float:
        in_use = [matrix for matrix in self.matrices if matrix.spec.kind == "linear"]
        for stack, layer in zip(self.config.anatomy.experts.values(), self.experts, strict=True):
            in_use += layer.up[: stack.top_k] + layer.down[: stack.top_k]
        per_token = sum(math.prod(matrix.shape) for matrix in in_use) + sum(each.spec.size for each in self.tensors)
        return per_token / sum(2 * call.num_heads * call.heads.head_dim for call in self.config.anatomy.attention)

    def load_layers(self, loader: WeightLoader, workspace: Workspace) -> None:
        super().load_layers(loader, workspace)
        self._may_drop_rows = False  # the module holds the residual, with a row for every token
        anatomy = self.config.anatomy
        self._module = empty_module(self.config.module_class, self.config.hf_config)
        self._fill_module(workspace.dtype)
        self._module.to(workspace.kernels.device).config._attn_implementation = PAGED
        self._split = SplitModule(self._module, anatomy.backbone, anatomy.output_class)

    def forward(self, step: StepContext) -> Tensor:
        layers = iter(self.attention)

        def attend(_module: object, query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object) -> Tensor:
            return next(layers)(step, query, key, value)

        with handling_attention(attend):
            hidden = self._split.hidden_states(step.batch.token_ids, step.batch.positions)
        return hidden.to(self.hidden.dtype).contiguous()

    def compute_logits(self, out: Tensor, hidden: Tensor, adapter_slots: Sequence[int] = ()) -> None:
        out.copy_(self._split.logits(hidden))

    def own_logits(self, token_ids: Tensor) -> Tensor:
        """[T, V] for one whole sequence, by the module's own attention and with no cache."""
        return own_logits(self._module, token_ids)

    def _fill_module(self, dtype: torch.dtype) -> None:
        module, anatomy = self._module, self.config.anatomy
        values: dict[str, Any] = dict.fromkeys(anatomy.unused) | self._matrix_by_name
        in_fp32 = module._keep_in_fp32_modules_strict or ()
        for name, tensor in zip(anatomy.tensors, self.tensors, strict=True):
            keeps_fp32 = any(re.search(pattern, name) for pattern in in_fp32)
            values[name] = tensor.values if keeps_fp32 else tensor.values.to(dtype)
        for (name, stack), packed in zip(anatomy.experts.items(), self.experts, strict=True):
            values |= dict.fromkeys(f"{name}.{parameter}" for parameter in stack.parameters)
            experts = module.get_submodule(name)
            up, down = ([matrix.linear for matrix in matrices] for matrices in (packed.up, packed.down))
            experts.forward = partial(mix_experts, experts, up, down)
        for name, value in values.items():
            replace_tensor(module, name, value)
