"""A small parameter that is neither a matrix nor a norm, such as a router's bias or a convolution's taps."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from tokenwire_backend.layers.base import Layer
from tokenwire_backend.weights.loader import WeightLoader
from tokenwire_backend.weights.specs import VectorSpec


class Vector(Layer):
    values: Tensor

    def __init__(self, spec: VectorSpec) -> None:
        self.spec = replace(spec, adaptable=False)

    def weights(self) -> Sequence[VectorSpec]:
        return [self.spec]

    def load(self, loader: WeightLoader) -> None:
        self.values = loader.vector(self.spec)
