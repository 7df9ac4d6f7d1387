"""Lets a module of any size run with no weights, and notes how it uses each of them."""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tokenwire_backend.models.fallback.experts import ExpertStack, implements_experts, mix_experts
from tokenwire_backend.models.fallback.module import Unsupported, replace_tensor, stored_tensors

Use = Literal["linear", "transposed", "embedding", "metadata", "other"]

_MAX_FILLED = 1 << 16  # a larger stand-in is one number, repeated without taking memory
_MAX_UNPACKED = 1 << 27  # numbers in a tensor that torch computes with
_MAX_WIDTH = 1 << 22
_CONVERSIONS = ("to", "float", "type", "type_as", "contiguous")


class StandInWeights(TorchFunctionMode):
    """While it is active, a projection or an embedding is a cheap function of its own row, in place of a product."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.experts: dict[str, ExpertStack] = {}  # those that ran
        self._uses: defaultdict[str, set[Use]] = defaultdict(set)
        self._names: dict[int, str] = {}
        generator = torch.Generator().manual_seed(0)
        for name, tensor in stored_tensors(module).items():
            shape = tensor.shape if tensor.numel() <= _MAX_FILLED else ()
            values = (0.5 + torch.rand(shape, generator=generator) / 2).to(tensor.dtype).expand(tensor.shape)
            replace_tensor(module, name, values)
            self._names[id(module.get_parameter(name))] = name
        for name, each in module.named_modules():
            if implements_experts(each):
                each.forward = partial(self._run_experts, name, each)

    def uses(self, name: str) -> set[Use]:
        """Names that differ only in numbers count as one, since a short run reaches only some of a list of experts."""
        return self._uses[_without_numbers(name)]

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (functional.linear, functional.embedding) and len(args) > 1 and id(args[1]) in self._names:
            return self._apply(func, *args, **kwargs)
        if func is torch.addmm and not kwargs and id(args[2]) in self._names:
            return self._apply(func, args[1], args[2], args[0])
        if func.__name__ == "conv1d":
            raise Unsupported("it has convolutions, whose state the fallback does not keep")
        weights = [each for each in _tensors([*args, *kwargs.values()]) if id(each) in self._names]
        reads_values = func.__name__ not in ("__get__", "size", "dim", "is_floating_point", *_CONVERSIONS)
        for weight in weights if reads_values else ():
            self._note(weight, "other")
        result = func(*args, **kwargs)
        for weight in () if reads_values else weights:
            is_derived = isinstance(result, Tensor) and result is not weight and weight is args[0]
            self._note(weight, "other" if is_derived else "metadata")
        return result

    def _apply(self, func: Any, x: Tensor, weight: Tensor, bias: Any = None, *_: object, **__: object) -> Tensor:
        if func is functional.embedding:
            self._note(weight, "embedding")
            return torch.sin((x[..., None] + 1) * _indices(weight.shape[1]).float())
        transposed = func is torch.addmm
        self._note(weight, "transposed" if transposed else "linear")
        if isinstance(bias, Tensor) and id(bias) in self._names:
            self._note(bias, "other")
        return _project(weight.shape[transposed], zlib.crc32(self._names[id(weight)].encode()), x)

    def _note(self, weight: Tensor, use: Use) -> None:
        name = self._names[id(weight)]
        if use == "other" and weight.numel() > _MAX_UNPACKED:
            raise Unsupported(
                f"it uses {name} other than as a linear layer's weight, and such a tensor may have at most "
                f"{_MAX_UNPACKED} numbers"
            )
        self.uses(name).add(use)

    def _run_experts(
        self, name: str, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        self.experts[name] = stack = ExpertStack.of(module, top_k_index.shape[-1])
        up = partial(_project, stack.intermediate_size * (1 + stack.gated), 1)
        down = partial(_project, stack.hidden_size, 2)
        return mix_experts(module, [up], [down], hidden_states, torch.zeros_like(top_k_index), top_k_weights)


def _project(width: int, offset: int, x: Tensor) -> Tensor:
    """Bounded and smooth, so that a deep model neither overflows nor amplifies rounding."""
    return torch.tanh(x[..., (_indices(width) * 7919 + offset) % x.shape[-1]])


def _indices(width: int) -> Tensor:
    if width > _MAX_WIDTH:
        raise Unsupported(f"it has a layer with {width} outputs, and the limit is {_MAX_WIDTH}")
    return torch.arange(width)


def _tensors(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _without_numbers(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
