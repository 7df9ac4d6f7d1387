"""Reads a model's weights from safetensors files. Every name and shape is checked before the first read."""

from typing import NamedTuple

import torch
from torch import Tensor

from tokenwire_backend.weights.safetensors_files import SafetensorsFiles, TensorIndex
from tokenwire_backend.weights.specs import MatrixSpec, VectorSpec, WeightMap
from tokenwire_backend.weights.staging import StagingBuffer
from tokenwire_kernels.weight import Weight


class _Location(NamedTuple):
    """Where a slice lies in the checkpoint."""

    name: str
    shape: tuple[int, ...]  # of the stored tensor
    within: TensorIndex


class CheckpointWeights:
    def __init__(self, files: SafetensorsFiles, weights: WeightMap, dtype: torch.dtype) -> None:
        self._files = files
        self._dtype = dtype
        self._staging = StagingBuffer(weights, dtype)
        # transformers 5 stores all of a layer's experts in two tensors. Earlier versions store each expert apart.
        self._stacked_experts = any(name.endswith(".experts.gate_up_proj") for name in files.tensors)
        files.check(self._stored_shapes(weights), weights.unused)

    def matrix(self, spec: MatrixSpec) -> Weight:
        with self._files.reading() as read:

            def view(part: int, expert: int) -> Tensor:
                name, _, within = self._locate(spec, part, expert)
                return read(name, within).T if spec.transposed else read(name, within)

            first = view(0, 0)
            if first.shape == spec.shape and first.dtype == self._dtype and first.is_contiguous():
                return Weight(first)
            matrix = self._staging.empty(spec.shape, self._dtype)
            for expert, rows in enumerate(matrix if spec.experts else [matrix]):
                *targets, padding = torch.split(rows, [*(len(each.rows) for each in spec.slices), spec.padding])
                for part, target in enumerate(targets):
                    target.copy_(view(part, expert))
                padding.zero_()
            return Weight(matrix)

    def bias(self, spec: MatrixSpec) -> Tensor:
        with self._files.reading() as read:
            return torch.cat([read(f"{each.module}.bias", (_as_slice(each.rows),)).float() for each in spec.slices])

    def vector(self, spec: VectorSpec) -> Tensor:
        with self._files.reading() as read:
            return read(spec.name, ()).to(torch.float32, copy=True)

    def _stored_shapes(self, weights: WeightMap) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for spec in weights.specs:
            if isinstance(spec, VectorSpec):
                shapes[spec.name] = (spec.size,)
                continue
            for part, each in enumerate(spec.slices):
                for expert in range(spec.experts or 1):
                    location = self._locate(spec, part, expert)
                    shapes[location.name] = location.shape
                if spec.bias:
                    shapes[f"{each.module}.bias"] = each.shape[:1]
        return shapes

    def _locate(self, spec: MatrixSpec, part: int, expert: int) -> _Location:
        wanted = spec.slices[part]
        rows, columns, (height, width) = _as_slice(wanted.rows), _as_slice(wanted.columns), wanted.shape
        if spec.experts and self._stacked_experts:
            prefix = wanted.module.partition(".{}.")[0]
            name = f"{prefix}.gate_up_proj" if spec.gated else f"{prefix}.down_proj"
            within = (expert, _as_slice(wanted.rows, offset=part * height), columns)
            return _Location(name, (spec.experts, len(spec.slices) * height, width), within)
        name = f"{wanted.module.format(expert)}.weight"
        if spec.transposed:
            return _Location(name, (width, height), (columns, rows))
        return _Location(name, (height, width), (rows, columns))


def _as_slice(span: range, offset: int = 0) -> slice:
    return slice(offset + span.start, offset + span.stop)
