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

from tokenwire_backend.weights.adapters import LoraAdapter, stack_updates
from tokenwire_backend.weights.specs import MatrixSpec, VectorSpec
from tokenwire_kernels.ops import Kernels, PackedWeight
from tokenwire_kernels.weight import Quantization, Weight

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5


class WeightSource(Protocol):
    """A reader of one checkpoint format."""

    def matrix(self, spec: MatrixSpec) -> Weight:
        """The weight on the host, in the format that it is stored in. It is valid until the next call."""

    def bias(self, spec: MatrixSpec) -> Tensor:
        """The matrix's bias, in fp32."""

    def vector(self, spec: VectorSpec) -> Tensor:
        """In fp32."""


@dataclass(frozen=True)
class WeightLoader:
    source: WeightSource
    kernels: Kernels
    dtype: torch.dtype
    quantization: Quantization | None
    adapters: Sequence[LoraAdapter]  # by slot
    max_model_len: int  # the length of tables that are indexed by position
    on_progress: Callable[[int], None]  # gets the bytes of each matrix

    def matrix(self, spec: MatrixSpec) -> PackedWeight:
        packed = self.kernels.pack(
            self.source.matrix(spec),
            bias=self.source.bias(spec) if spec.bias and spec.adds_bias else None,
            gated=spec.gated,
            lora=stack_updates(self.adapters, spec),
            quantize=self.quantization if spec.quantizable else None,
        )
        self.on_progress(spec.packed_bytes(self.dtype, self.quantization))
        return packed

    def vector(self, spec: VectorSpec) -> Tensor:
        return self.source.vector(spec).to(self.kernels.device)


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
