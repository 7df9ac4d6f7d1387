"""Our weights, in the forms that transformers' module can compute with."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tokenwire_backend.layers import MLP, Layer
from tokenwire_backend.layers.vector import Vector
from tokenwire_backend.models.fallback.experts import ExpertStack
from tokenwire_backend.weights.loader import WeightLoader
from tokenwire_backend.weights.specs import MatrixKind, MatrixSpec, VectorSpec, WeightSlice, without_prefix


class PackedMatrix(Layer):
    """Takes the place of a weight. torch hands it the calls of `linear` and `embedding`, and our kernels run them.

    That covers subclasses of `nn.Linear` and `nn.Embedding` too, and modules that call those functions themselves.
    """

    def __init__(
        self, modules: Sequence[str], shape: tuple[int, int], kind: MatrixKind = "linear", *, transposed: bool = False
    ) -> None:
        """Each of `modules` has this [out, in] shape, and the matrix has their rows one below the other."""
        slices = (WeightSlice(without_prefix(name), shape, range(shape[0]), range(shape[1])) for name in modules)
        self.spec = MatrixSpec(tuple(slices), transposed=transposed, kind=kind)
        self.shape = torch.Size(self.spec.shape)

    def weights(self) -> Sequence[MatrixSpec]:
        return [self.spec]

    def load(self, loader: WeightLoader) -> None:
        self.weight = loader.matrix(self.spec)
        self._kernels = loader.store.kernels
        self.dtype, self.device = self._kernels.activation_dtype(loader.store.dtype), self._kernels.device

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """The result has the type of `x`, which a router may have widened to fp32."""
        rows = x.reshape(-1, x.shape[-1]).to(self.dtype).contiguous()
        out = x.new_empty(len(rows), self.shape[0])
        self._kernels.linear(out, rows, self.weight)
        return (out if bias is None else out.add_(bias)).view(*x.shape[:-1], self.shape[0])

    def embedding(self, ids: Tensor) -> Tensor:
        out = torch.empty(ids.numel(), self.shape[1], dtype=self.dtype, device=self.device)
        self._kernels.embed(out, self.weight, ids.flatten().int().contiguous())
        return out.view(*ids.shape, self.shape[1])

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *_: object, **__: object) -> "PackedMatrix":
        return self

    float = type = type_as = contiguous = to

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.linear:
            return args[1].linear(args[0], *args[2:], **kwargs or {})
        if func is functional.embedding:
            return args[1].embedding(args[0])
        if func is torch.addmm:  # GPT-2's Conv1D
            return args[2].linear(args[1], args[0])
        return NotImplemented


class PlainTensor(Vector):
    """A weight that torch computes with, such as a norm's or a bias. It loads as a vector of fp32."""

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        super().__init__(VectorSpec(without_prefix(name), math.prod(shape), identity=0.0 if "bias" in name else 1.0))
        self._shape = shape

    def load(self, loader: WeightLoader) -> None:
        self.values = loader.vector(self.spec).view(self._shape)


class WidestProjection(MLP):
    """Has no weights and never runs. A GPU's self-check tries the linear kernel at the width of a model's MLP."""

    def __init__(self, width: int) -> None:
        self.intermediate_size = width


class PackedExperts(Layer):
    def __init__(self, name: str, stack: ExpertStack) -> None:
        up_parts, _ = stack.parameters.values()
        shape = stack.intermediate_size, stack.hidden_size
        experts = [f"{name}.{index}" for index in range(stack.count)]
        self.up = [PackedMatrix([f"{expert}.{part}" for part in up_parts], shape) for expert in experts]
        self.down = [PackedMatrix([f"{expert}.down_proj"], shape[::-1]) for expert in experts]
