"""Random weights of a realistic scale, for measuring speed without a checkpoint."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tokenwire_backend.weights.assembly import assemble_quantized
from tokenwire_backend.weights.formats.base import Layout, QuantizationConfig
from tokenwire_backend.weights.specs import MatrixSpec, VectorSpec, WeightMap, WeightSlice
from tokenwire_backend.weights.staging import StagingBuffer
from tokenwire_kernels.codes import CODE_TYPES, decode
from tokenwire_kernels.weight import FusedWeight, Weight

# Drawing billions of random numbers takes minutes, so they repeat. A prime period keeps rows different.
_PERIOD = 1_000_003
_STRIDE = 7919  # between the starts of two matrices


class DummyWeights:
    def __init__(self, weights: WeightMap, dtype: torch.dtype, quantization: QuantizationConfig) -> None:
        self._quantization = quantization
        self._dtype = dtype
        self._staging = StagingBuffer(weights, dtype)
        generator = torch.Generator().manual_seed(0)
        self._numbers = torch.randn(2 * _PERIOD, generator=generator).to(dtype)
        self._random_bytes = torch.randint(256, (2 * _PERIOD,), generator=generator, dtype=torch.uint8)
        # A matrix's numbers depend on its place in the whole model, and not on which others this rank loads.
        self._start, self._starts, fills = 0, dict[MatrixSpec, int](), 0
        for spec in weights.matrices():
            self._starts[spec] = fills * _STRIDE % _PERIOD
            fills += len(spec.slices) * len(spec.held) if any(self.layouts(spec)) else 1

    def layouts(self, spec: MatrixSpec) -> list[Layout | None]:
        return self._quantization.expected_layouts(spec)

    def matrix(self, spec: MatrixSpec) -> Weight | FusedWeight:
        self._start = self._starts.get(spec, self._start)
        if any(layouts := self.layouts(spec)):
            return assemble_quantized(spec, lambda part, _: self._slice(spec.slices[part], layouts[part]), self._dtype)
        matrix = self._fill(self._staging.empty(spec.shape, self._dtype), self._numbers)
        matrix *= spec.slices[0].shape[1] ** -0.5
        matrix[len(matrix) - spec.padding :] = 0
        return Weight(matrix)

    def bias(self, spec: MatrixSpec) -> Tensor:
        return torch.zeros(spec.shape[:-1])

    def vector(self, spec: VectorSpec) -> Tensor:
        return torch.full(spec.stored_shape, spec.identity)

    def cache_scales(self, attention: str) -> tuple[float, float]:
        return 1.0, 1.0

    def _slice(self, part: WeightSlice, layout: Layout | None) -> Weight:
        shape, gain = (len(part.rows), len(part.columns)), part.shape[1] ** -0.5
        if layout is None:
            return Weight(self._fill(torch.empty(shape, dtype=self._dtype), self._numbers) * gain)
        row = layout.sample_row(part)
        bits, dtype = CODE_TYPES[row.format]
        mask = 0xF7 if row.format == "fp8" else (1 << bits) - 1  # an fp8 code without bit 3 is never NaN
        codes = self._fill(torch.empty(shape, dtype=torch.uint8), self._random_bytes).bitwise_and_(mask).view(dtype)
        spread = float(decode(codes.view(-1)[:4096], row.format).std())
        outer = "super_scales" if row.super_scales is not None else "scales"
        values = {"scales": 1.0, "zero_points": 2 ** (bits - 1) % 128, outer: gain / spread}
        tables: dict[str, Any] = {
            name: torch.full(table.shape, values.get(name, 0.0)).to(table.dtype).expand(shape[0], -1)
            for name, table in row.tables.items()
        }
        order = None if row.group_index is None else torch.arange(shape[1]).int() % tables["scales"].shape[1]
        return replace(row, codes=codes, group_index=order, **tables)

    def _fill(self, tensor: Tensor, numbers: Tensor) -> Tensor:
        self._start = (self._start + _STRIDE) % _PERIOD
        for part in torch.split(tensor.view(-1), _PERIOD):
            part.copy_(numbers[self._start : self._start + len(part)])
        return tensor
