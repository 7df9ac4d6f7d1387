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

from torch import Tensor
from tqdm import tqdm

from tokenwire.errors import SetupError
from tokenwire_backend.weights.formats.base import Layout
from tokenwire_backend.weights.specs import MatrixSpec, VectorSpec
from tokenwire_backend.weights.store import HostMatrix, WeightStore
from tokenwire_kernels.ops import PackedWeight
from tokenwire_kernels.weight import FusedWeight, Weight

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
    store: WeightStore
    max_model_len: int  # the length of tables that are indexed by position
    on_matrix: Callable[[MatrixSpec], None]  # is called after each

    def matrix(self, spec: MatrixSpec) -> PackedWeight:
        with naming_errors(spec):
            packed = self.store.write_matrix(spec, read_matrix(self.source, spec))
        self.on_matrix(spec)
        return packed

    def vector(self, spec: VectorSpec) -> Tensor:
        return self.store.write_vector(spec, self.source.vector(spec))


def read_matrix(source: WeightSource, spec: MatrixSpec) -> HostMatrix:
    """It is valid until the source's next read."""
    bias = source.bias(spec) if spec.bias and spec.adds_bias else None
    return HostMatrix(source.matrix(spec), bias)


@contextmanager
def naming_errors(spec: MatrixSpec) -> Iterator[None]:
    """For a value that no header shows, such as a NaN among fp8 codes."""
    try:
        yield
    except ValueError as error:
        modules = ", ".join(dict.fromkeys(each.module.format("*") for each in spec.slices))
        raise SetupError(f"cannot load the weights of {modules}: {error}") from None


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
