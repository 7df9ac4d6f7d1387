"""A learned bias on attention scores, by the distance from the query to the key, in T5's buckets."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tokenwire_backend.layers.base import Layer, Scope
from tokenwire_backend.layers.linear import replicated
from tokenwire_backend.weights.loader import WeightLoader
from tokenwire_backend.weights.specs import MatrixSpec
from tokenwire_kernels.ops import BIAS_MARGIN


class RelativePositionBias(Layer):
    table: Tensor  # as `AttentionParams.position_bias`, for this rank's heads

    def __init__(self, scope: Scope, num_heads: int, num_buckets: int, *, max_distance: int) -> None:
        self._spec = replace(replicated(scope, num_buckets, num_heads), adaptable=False)
        self._own_heads = scope.shard(num_heads)
        self._num_buckets = num_buckets
        self._max_distance = max_distance

    def weights(self) -> Sequence[MatrixSpec]:
        return [self._spec]

    def load(self, loader: WeightLoader) -> None:
        reach = loader.max_model_len + BIAS_MARGIN
        by_bucket = loader.source.matrix(self._spec).dequantize()[:, self._own_heads]
        self.table = (
            by_bucket[self._buckets(torch.arange(-reach, reach))].T.contiguous().to(loader.store.kernels.device)
        )

    def _buckets(self, offsets: Tensor) -> Tensor:
        """Each direction has half of the buckets. Near ones hold one distance each, and far ones ever more."""
        each_way, distances = self._num_buckets // 2, offsets.abs()
        exact = each_way // 2
        growth = (distances.clamp(min=exact) / exact).log() / math.log(self._max_distance / exact)
        far = (exact + (growth * (each_way - exact)).long()).clamp(max=each_way - 1)
        return torch.where(distances < exact, distances, far) + each_way * (offsets > 0)
