"""Hyper-connections: several residual streams, [T, n, H] in fp32, in place of one.

A block reads a weighted sum of them. Then they are mixed, and its result is added to each. All those weights depend on
the token.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenwire_backend.layers.base import Layer, Scope
from tokenwire_backend.layers.context import StepContext
from tokenwire_backend.layers.linear import Linear, replicated
from tokenwire_backend.layers.norm import RMSNorm
from tokenwire_backend.layers.vector import Vector
from tokenwire_backend.weights.specs import VectorSpec


@dataclass(frozen=True)
class StreamSettings:
    count: int
    hidden_size: int
    rounds: int  # of Sinkhorn's iteration
    eps: float
    norm_eps: float


class HyperConnection(Layer):
    def __init__(self, scope: Scope, settings: StreamSettings, norm: RMSNorm, *, writes: bool = True) -> None:
        self.settings = settings
        n = settings.count
        self._num_weights = n * (2 + n) if writes else n
        self.proj = Linear(replicated(scope, self._num_weights, n * settings.hidden_size))
        self.scales = Vector(VectorSpec((scope / "scales").name, 3 if writes else 1, identity=1.0))
        self.bias = Vector(VectorSpec((scope / "base").name, self._num_weights, identity=0.0))
        self.norm = norm

    def read(self, step: StepContext, streams: Tensor) -> Tensor:
        """The block's input, after its norm. It leaves the weights in scratch memory for `write`."""
        settings, kernels, (tokens, n, size) = self.settings, step.kernels, streams.shape
        normed, weights = step.scratch("normed streams", n * size), self._weights(step)
        kernels.norm_groups(normed[:, None], streams.view(tokens, 1, -1), None, settings.norm_eps)
        self.proj.project(step, weights, normed)
        kernels.stream_weights(weights, n, self.scales.values, self.bias.values, settings.rounds, settings.eps)
        total, out = step.scratch("sum of streams", size, torch.float32), step.scratch("normed", size)
        for index in range(n):
            kernels.multiply_add(total, streams[:, index], weights[:, index, None], addend=total if index else None)
        self.norm.by_group(step, out[:, None], total[:, None])
        return out

    def write(self, step: StepContext, out: Tensor, streams: Tensor, update: Tensor) -> None:
        weights, n = self._weights(step)[..., None], self.settings.count
        step.kernels.multiply_add(out, update[:, None].expand(out.shape), weights[:, n : 2 * n])
        for index in range(n):
            shares = weights[:, (2 + index) * n : (3 + index) * n]
            step.kernels.multiply_add(out, streams[:, index, None].expand(out.shape), shares, addend=out)

    def _weights(self, step: StepContext) -> Tensor:
        return step.scratch("stream weights", self._num_weights, torch.float32)
