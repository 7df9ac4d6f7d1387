"""Random weights of a realistic scale, for measuring speed without a checkpoint."""

import torch
from torch import Tensor

from tokenwire_backend.weights.specs import MatrixSpec, VectorSpec, WeightMap
from tokenwire_backend.weights.staging import StagingBuffer
from tokenwire_kernels.weight import Weight

# Drawing billions of random numbers takes minutes, so they repeat. A prime period keeps rows different.
_PERIOD = 1_000_003


class DummyWeights:
    def __init__(self, weights: WeightMap, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._staging = StagingBuffer(weights, dtype)
        self._numbers = torch.randn(2 * _PERIOD, generator=torch.Generator().manual_seed(0)).to(dtype)
        self._start = 0

    def matrix(self, spec: MatrixSpec) -> Weight:
        matrix = self._staging.empty(spec.shape, self._dtype)
        self._start = (self._start + 7919) % _PERIOD
        for part in torch.split(matrix.view(-1), _PERIOD):
            part.copy_(self._numbers[self._start : self._start + len(part)]).mul_(spec.slices[0].shape[1] ** -0.5)
        matrix[len(matrix) - spec.padding :] = 0
        return Weight(matrix)

    def bias(self, spec: MatrixSpec) -> Tensor:
        return torch.zeros(spec.shape[-2])

    def vector(self, spec: VectorSpec) -> Tensor:
        return torch.full((spec.size,), spec.identity)
