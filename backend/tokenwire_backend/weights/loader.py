"""Hands layers their weights, one matrix at a time: read it, pack it for the kernels, free it.

So the host holds only the weights packed so far and a few copies of one matrix.
"""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from tqdm import tqdm

from tokenwire.errors import SetupError
from tokenwire_backend.weights.adapter_weights import adapted_bias, adapted_table, stack_updates
from tokenwire_backend.weights.adapters import LoraAdapter
from tokenwire_backend.weights.assembly import matrix_bytes
from tokenwire_backend.weights.formats.base import Layout
from tokenwire_backend.weights.specs import MatrixSpec, VectorSpec
from tokenwire_kernels.ops import Kernels, PackedWeight
from tokenwire_kernels.weight import FusedWeight, Quantization, Weight

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5


class WeightSource(Protocol):
    """A reader of one checkpoint format."""

    def layouts(self, spec: MatrixSpec) -> Sequence[Layout | None]:
        """How each of the spec's slices is stored. None is floats."""

    def matrix(self, spec: MatrixSpec) -> Weight | FusedWeight:
        """The weight on the host, in the format that it is stored in. It is valid until the next call."""

    def bias(self, spec: MatrixSpec) -> Tensor:
        """The matrix's bias, in fp32."""

    def vector(self, spec: VectorSpec) -> Tensor:
        """In fp32."""

    def cache_scales(self, attention: str) -> tuple[float, float]:
        """What an fp8 cache divides this module's keys and values by."""


@dataclass(frozen=True)
class WeightLoader:
    source: WeightSource
    kernels: Kernels
    dtype: torch.dtype
    quantization: Quantization | None  # applied to float weights
    adapters: Sequence[LoraAdapter]  # by slot
    max_model_len: int  # the length of tables that are indexed by position
    on_progress: Callable[[int], None]  # gets the bytes of each matrix

    def matrix(self, spec: MatrixSpec) -> PackedWeight:
        try:
            packed = self._pack(spec, self.source.bias(spec) if spec.bias and spec.adds_bias else None)
        except ValueError as error:  # a value that no header shows, such as a NaN among fp8 codes
            modules = ", ".join(dict.fromkeys(each.module.format("*") for each in spec.slices))
            raise SetupError(f"cannot load the weights of {modules}: {error}") from None
        self.on_progress(matrix_bytes(spec, self.source.layouts(spec), self.dtype, self.quantization))
        return packed

    def vector(self, spec: VectorSpec) -> Tensor:
        return self.source.vector(spec).to(self.kernels.device)

    def cache_scales(self, attention: str) -> tuple[float, float]:
        return self.source.cache_scales(attention)

    def adapter_tables(self, spec: MatrixSpec, base: MatrixSpec) -> dict[int, PackedWeight]:
        """By slot, the embedding or head of each adapter that changes it. `base` is where the model's own is stored."""
        tables = (adapted_table(each, spec, lambda: self.source.matrix(base).dequantize()) for each in self.adapters)
        return {
            slot: self.kernels.pack(Weight(table.to(self.dtype)), quantize=spec.quantized_at_load(self.quantization))
            for slot, table in enumerate(tables)
            if table is not None
        }

    def adapter_matrices(self, spec: MatrixSpec) -> dict[int, PackedWeight]:
        """By slot, a copy of the matrix for each adapter that trained its bias."""
        if not (spec.bias and spec.adds_bias):
            return {}
        parts = [(f"{part.module}.bias", part.rows) for part in spec.slices]
        biases = self._adapter_biases(parts, self.source.bias(spec))
        return {slot: self._pack(spec, bias) for slot, bias in biases.items()}

    def adapter_vectors(self, spec: VectorSpec) -> dict[int, Tensor]:
        """By slot, a norm's bias for each adapter that trained it."""
        biases = self._adapter_biases([(spec.name, range(spec.size))], self.source.vector(spec))
        return {slot: bias.to(self.kernels.device) for slot, bias in biases.items()}

    def _adapter_biases(self, parts: Sequence[tuple[str, range]], base: Tensor) -> dict[int, Tensor]:
        biases = (adapted_bias(adapter, parts, base) for adapter in self.adapters)
        return {slot: bias for slot, bias in enumerate(biases) if bias is not None}

    def _pack(self, spec: MatrixSpec, bias: Tensor | None) -> PackedWeight:
        return self.kernels.pack(
            self.source.matrix(spec),
            bias=bias,
            gated=spec.gated,
            lora=stack_updates(self.adapters, spec) if spec.adaptable else None,
            quantize=spec.quantized_at_load(self.quantization),
            dtype=self.dtype,
        )


@contextmanager
def loading_progress(total_bytes: int, *, shown: bool) -> Iterator[Callable[[int], None]]:
    """Shows a bar on a terminal, and elsewhere a log line every few seconds."""
    on_terminal = sys.stderr.isatty()
    done, last_line = 0, time.monotonic()

    def advance(size: int) -> None:
        nonlocal done, last_line
        bar.update(size)
        done += size
        if shown and not on_terminal and time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info("Loading weights: %d%% of %.1f GiB", 100 * done // total_bytes, total_bytes / 2**30)

    hidden = not (shown and on_terminal)
    with tqdm(desc="Loading weights", total=total_bytes, unit="B", unit_scale=True, leave=False, disable=hidden) as bar:
        yield advance
