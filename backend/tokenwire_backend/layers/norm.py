"""RMSNorm and LayerNorm, fused with the addition to the residual stream that comes before them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tokenwire_backend.layers.base import Layer, Scope
from tokenwire_backend.layers.context import StepContext
from tokenwire_backend.weights.loader import WeightLoader
from tokenwire_backend.weights.specs import VectorSpec
from tokenwire_kernels.ops import NormParams


class Norm(Layer):
    params: NormParams

    def forward(self, step: StepContext, update: Tensor | None, residual: Tensor) -> Tensor:
        """Adds `update` to `residual` in place, and returns the norm of the sum. The first layer has no update."""
        residual = step.live_rows("residual", residual)
        out = step.scratch("normed", residual.shape[1])
        if update is None:
            step.kernels.norm(out, residual, self.params)
        else:
            step.kernels.norm(out, update, self.params, residual)
        return out

    def of_sum(self, step: StepContext, update: Tensor, residual: Tensor, output: str) -> Tensor:
        """For a model whose residual stream is the norm's result. `output` names the scratch for it."""
        out = step.scratch(output, residual.shape[1])
        step.kernels.norm(out, update, self.params, residual)
        return out

    def in_place(self, step: StepContext, x: Tensor) -> Tensor:
        """Normalizes `x` alone, with no residual."""
        step.kernels.norm(x, x, self.params)
        return x


class WeightlessRMSNorm(Norm):
    def __init__(self, size: int, eps: float) -> None:
        self._size = size
        self._eps = eps

    def load(self, loader: WeightLoader) -> None:
        self.params = NormParams(torch.ones(self._size, device=loader.store.kernels.device), self._eps)


class RMSNorm(Norm):
    def __init__(
        self, scope: Scope, size: int, eps: float, *, offset: float = 0.0, factor: float = 1.0, name: str = "weight"
    ) -> None:
        """`offset` is added to the stored weight, which is then multiplied by `factor`."""
        self._weight = VectorSpec((scope / name).name, size, identity=1 - offset, offset=offset, factor=factor)
        self._eps = eps

    def weights(self) -> Sequence[VectorSpec]:
        return [self._weight]

    def load(self, loader: WeightLoader) -> None:
        self.params = NormParams(loader.vector(self._weight), self._eps)

    def by_group(self, step: StepContext, out: Tensor, x: Tensor) -> None:
        """Normalizes each group of the view `x` [T, G, size]."""
        step.kernels.norm_groups(out, x, self.params.weight, self._eps)


class LayerNorm(Norm):
    def __init__(self, scope: Scope, size: int, eps: float, *, bias: bool = True, adaptable: bool = True) -> None:
        """An adapter's own bias is applied only by `forward`, so a norm that works in place is not `adaptable`."""
        self._weight = VectorSpec(f"{scope.name}.weight", size, identity=1.0)
        self._bias = VectorSpec(f"{scope.name}.bias", size, identity=0.0, adaptable=adaptable) if bias else None
        self._eps = eps

    def weights(self) -> Sequence[VectorSpec]:
        return [self._weight, self._bias] if self._bias else [self._weight]

    def load(self, loader: WeightLoader) -> None:
        weight, bias = loader.vector(self._weight), loader.vector(self._bias) if self._bias else None
        self.params = NormParams(weight, self._eps, bias, center=True)
        self._adapter_biases = loader.store.adapter_vectors[self._bias] if self._bias else {}

    def forward(self, step: StepContext, update: Tensor | None, residual: Tensor) -> Tensor:
        out = super().forward(step, update, residual)
        for bias, adapted in step.under_each_adapter(self._adapter_biases, out):
            step.kernels.norm(adapted, residual, replace(self.params, bias=bias))
        return out
