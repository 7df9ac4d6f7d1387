"""Small layers that run on the host, on one pooled vector at a time: a classifier's head, or an embedding's projection.

They compute in float64 and without BLAS, so a result is the same whatever the device and the threads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenwire_backend.layers.base import Layer, Scope
from tokenwire_backend.layers.linear import replicated
from tokenwire_backend.weights.loader import WeightLoader
from tokenwire_backend.weights.specs import MatrixSpec, VectorSpec

HostVector = NDArray[np.float64]

HOST_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": torch.clone,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "gelu": torch.nn.functional.gelu,
    "silu": torch.nn.functional.silu,
}


@dataclass(frozen=True, eq=False)
class Dense:
    weight: HostVector  # [out, in]
    bias: HostVector | None
    activation: str

    def apply(self, x: HostVector) -> HostVector:
        y = np.einsum("oi,i->o", self.weight, x) + (0 if self.bias is None else self.bias)
        return HOST_ACTIVATIONS[self.activation](torch.from_numpy(y)).numpy()


class HostLinear(Layer):
    def __init__(
        self, scope: Scope, in_features: int, out_features: int, activation: str = "identity", *, bias: bool = True
    ) -> None:
        self._spec = replace(replicated(scope, out_features, in_features), bias=bias, adaptable=False)
        self._activation = activation

    def weights(self) -> Sequence[MatrixSpec]:
        return [self._spec]

    def load(self, loader: WeightLoader) -> None:
        bias = on_host(loader.source.bias(self._spec)) if self._spec.bias else None
        self._dense = Dense(on_host(loader.source.matrix(self._spec).dequantize()), bias, self._activation)

    def apply(self, x: HostVector) -> HostVector:
        return self._dense.apply(x)


class HostLayerNorm(Layer):
    def __init__(self, scope: Scope, size: int, eps: float, *, bias: bool) -> None:
        self._specs = [VectorSpec(f"{scope.name}.weight", size, 1.0), VectorSpec(f"{scope.name}.bias", size, 0.0)][
            : 1 + bias
        ]
        self._eps = eps

    def weights(self) -> Sequence[VectorSpec]:
        return self._specs

    def load(self, loader: WeightLoader) -> None:
        self._weight, *self._bias = (on_host(loader.source.vector(spec)) for spec in self._specs)

    def apply(self, x: HostVector) -> HostVector:
        normed: HostVector = (x - x.mean()) / np.sqrt(x.var() + self._eps)
        return normed * self._weight + sum(self._bias)


def on_host(tensor: Tensor) -> HostVector:
    return tensor.to(torch.float64, copy=True).numpy()
