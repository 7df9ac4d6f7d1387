"""Builds transformers' module with no weights, and calls it in two halves: the backbone, and then the head."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn


class Unsupported(Exception):
    """The fallback cannot run a model correctly. The message says why, and the caller adds the model's name."""


def empty_module(module_class: Any, hf_config: Any) -> Any:
    """What a checkpoint would fill is on the meta device. Computed buffers, such as RoPE's frequencies, are real."""
    with torch.device("meta"):
        module = module_class._from_config(deepcopy(hf_config), dtype=torch.float32, attn_implementation="eager")
    stored = stored_tensors(module)
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        if name not in stored and buffer.is_meta:
            owner, _, attribute = name.rpartition(".")
            module.get_submodule(owner)._buffers[attribute] = torch.zeros(buffer.shape, dtype=buffer.dtype)
    for each in module.modules():
        if type(each).__name__ == "FalconLinear":  # it spells out the product, which would keep it off our kernels
            each.__class__ = nn.Linear
    for tensor in module.parameters():
        tensor._is_hf_initialized = True
    module.initialize_weights()
    return module.eval()


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that a checkpoint holds, by their names in the module."""
    return {
        f"{prefix}.{name}".lstrip("."): tensor
        for prefix, owner in module.named_modules()
        for name, tensor in (owner._parameters | owner._buffers).items()
        if tensor is not None and name not in owner._non_persistent_buffers_set
    }


def replace_tensor(module: nn.Module, name: str, value: object) -> None:
    """Unlike `setattr`, this takes any object in place of a parameter."""
    path, _, attribute = name.rpartition(".")
    owner = module.get_submodule(path)
    delattr(owner, attribute)
    setattr(owner, attribute, nn.Parameter(value, requires_grad=False) if isinstance(value, Tensor) else value)


@contextmanager
def attention_implementation(module: Any, name: str) -> Iterator[None]:
    before, module.config._attn_implementation = module.config._attn_implementation, name
    try:
        yield
    finally:
        module.config._attn_implementation = before


def own_logits(module: Any, token_ids: Tensor) -> Tensor:
    """[T, V] for one whole sequence, with the module's own attention, masks and positions."""
    with torch.no_grad(), attention_implementation(module, "eager"):
        logits: Tensor = module(input_ids=token_ids[None], use_cache=False, return_dict=True).logits
    return logits[0]


class SplitModule:
    """The engine needs hidden states for every token of a step, and logits for only a few."""

    def __init__(self, module: Any, backbone: str, output_class: type) -> None:
        self._module = module
        self._backbone = module.get_submodule(backbone)
        self._output_class = output_class

    @torch.no_grad()
    def hidden_states(self, token_ids: Tensor, positions: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        """[T, H]. The tokens may be from any number of sequences."""
        output = self._backbone(
            input_ids=token_ids[None].long(),
            position_ids=positions[None].long(),
            attention_mask=padding_mask,
            use_cache=False,
            return_dict=True,
        )
        hidden: Tensor = output.last_hidden_state
        return hidden[0]

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """[R, V]. The whole module runs, with `hidden` as its backbone's result, so it scales or caps as it likes."""
        token_ids = torch.zeros((1, len(hidden)), dtype=torch.long, device=hidden.device)
        self._backbone.forward = lambda *_, **__: self._output_class(last_hidden_state=hidden[None])
        try:
            logits: Tensor = self._module(input_ids=token_ids, use_cache=False, return_dict=True).logits
        finally:
            del self._backbone.forward
        return logits[0]
