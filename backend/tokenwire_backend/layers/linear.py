"""Linear layers, split between ranks as in Megatron-LM.

A column-parallel layer gives each rank some of the output features. The row-parallel layer after it takes those
as its input features, and an all-reduce adds up the ranks' results.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from tokenwire_backend.layers.base import Layer, Scope
from tokenwire_backend.layers.context import StepContext
from tokenwire_backend.weights.loader import WeightLoader
from tokenwire_backend.weights.specs import MatrixSpec, WeightSlice
from tokenwire_kernels.ops import Activation, PackedWeight


class Sharded(NamedTuple):
    """A dimension of a weight, and this rank's part of it."""

    size: int
    own: range

    @classmethod
    def whole(cls, size: int) -> "Sharded":
        return cls(size, range(size))


class Linear(Layer):
    weight: PackedWeight

    def __init__(self, spec: MatrixSpec) -> None:
        self.spec = spec

    def weights(self) -> Sequence[MatrixSpec]:
        return [self.spec]

    def load(self, loader: WeightLoader) -> None:
        self.weight = loader.matrix(self.spec)
        self._adapter_weights = loader.store.adapter_matrices[self.spec]
        self.is_adapted = bool(self.weight.lora or any(each.lora for each in self.weight.parts))

    def project(self, step: StepContext, out: Tensor, x: Tensor, activation: Activation | None = None) -> Tensor:
        step.kernels.linear(out, x, self.weight, activation=activation, adapters=step.adapters)
        for weight, adapted in step.under_each_adapter(self._adapter_weights, out):
            step.kernels.linear(adapted, x, weight, activation=activation, adapters=step.adapters)
        return out


class ColumnParallelLinear(Linear):
    def __init__(self, spec: MatrixSpec, activation: Activation | None = None, output: str = "projection") -> None:
        """`output` names the scratch for the result. Results that are needed at the same time need different names."""
        super().__init__(spec)
        self._output = output
        self._activation = activation
        self._out_features = spec.shape[-2] // 2 if spec.gated else spec.shape[-2]

    def forward(self, step: StepContext, x: Tensor) -> Tensor:
        return self.project(step, step.scratch(self._output, self._out_features), x, self._activation)


class RowParallelLinear(Linear):
    def forward(self, step: StepContext, x: Tensor) -> Tensor:
        return step.all_reduce(self.partial_sum(step, x))

    def partial_sum(self, step: StepContext, x: Tensor) -> Tensor:
        """This rank's term of the result."""
        return self.project(step, step.scratch("update", self.weight.out_features), x)


class PerHeadLinear(Linear):
    """A matrix for each head: from [T, heads, in] to [T, heads, out]."""

    def __init__(self, spec: MatrixSpec, output: str) -> None:
        super().__init__(spec)
        self._output = output

    def forward(self, step: StepContext, x: Tensor) -> Tensor:
        heads, size, _ = self.spec.shape
        out = step.scratch(self._output, heads * size).view(-1, heads, size)
        step.kernels.linear_by_head(out, x, self.weight, step.adapters)
        return out


def column_parallel(
    scope: Scope,
    names: Sequence[str],
    in_features: int,
    parts: Sequence[Sharded],
    *,
    bias: bool = False,
    transposed: bool = False,
) -> MatrixSpec:
    """One matrix that computes several parts at once, such as queries, keys and values.

    `names` has a module for each part, or one module that stores the parts one after another.
    """
    columns = range(in_features)
    if len(names) == len(parts):
        slices = [
            WeightSlice((scope / name).name, (part.size, in_features), part.own, columns)
            for name, part in zip(names, parts, strict=True)
        ]
    else:
        [name] = names
        whole = WeightSlice((scope / name).name, (sum(part.size for part in parts), in_features), range(0), columns)
        slices, offset = [], 0
        for part in parts:
            slices.append(replace(whole, rows=range(offset + part.own.start, offset + part.own.stop)))
            offset += part.size
    return MatrixSpec(tuple(slices), transposed, bias)


def row_parallel(
    scope: Scope, in_features: Sharded, out_features: int, *, bias: bool = False, transposed: bool = False
) -> MatrixSpec:
    own = WeightSlice(scope.name, (out_features, in_features.size), range(out_features), in_features.own)
    return MatrixSpec((own,), transposed, bias, adds_bias=scope.rank == 0)


def stored_rows(scope: Scope, shape: tuple[int, int], start: int, count: int) -> WeightSlice:
    """Some rows of a module, for a matrix whose rows come in another order than the checkpoint's."""
    return WeightSlice(scope.name, shape, range(start, start + count), range(shape[1]))


def replicated(scope: Scope, rows: int, columns: int) -> MatrixSpec:
    """A small matrix that is whole on every rank, and never quantized."""
    return MatrixSpec((WeightSlice(scope.name, (rows, columns), range(rows), range(columns)),), kind="replicated")
