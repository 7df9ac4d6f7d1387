"""What a quantized format supplies: the layouts that a module's weight may be stored in, and which to expect."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from tokenwire.errors import SetupError
from tokenwire_backend.weights.specs import MatrixKind, MatrixSpec, WeightSlice
from tokenwire_kernels.weight import Quantization, Weight

APPLIED_AT_LOAD: dict[str | None, Quantization] = {"int8": "int8", "fp8": "fp8"}
"""The values of --quantization that quantize float weights."""

_MAX_WIDTH = 1 << 20  # of a quantized matrix, so that sizing a wrong config takes little memory
_SAMPLE_ROWS = 32  # every packing of rows into words divides this


@dataclass(frozen=True)
class TensorType:
    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]  # the usual one first
    optional: bool = False

    def has_shape(self, shape: tuple[int, ...]) -> bool:
        """Writers disagree on dimensions of size 1: a scale for each row is [out] or [out, 1]."""
        return shape == self.shape or [size for size in shape if size != 1] == [n for n in self.shape if n != 1]


class Layout(ABC):
    """One way to store a module's [out, in] weight in tensors. Subclasses are frozen dataclasses."""

    @abstractmethod
    def tensors(self, height: int, width: int) -> dict[str, TensorType]:
        """By what follows the module's name, such as `weight_scale`. The codes come first."""

    @abstractmethod
    def read(self, tensors: Mapping[str, Tensor], width: int, rows: slice) -> Weight:
        """Some rows of the weight. `tensors` are mapped files, so slice them before computing with them."""

    @property
    def note(self) -> str | None:
        """What to tell a user whose checkpoint has this layout."""
        return None

    def sample_row(self, part: WeightSlice) -> Weight:
        """One row with the types and sizes that the slice would have once it is read. Its values mean nothing."""
        if part.shape[1] > _MAX_WIDTH:
            raise SetupError(f"{part.module} would have {part.shape[1]} inputs, and the limit is {_MAX_WIDTH}")
        return _sample_row(self, part.shape[1], part.columns)

    def packed_bytes(self, part: WeightSlice, num_rows: int) -> int:
        row = self.sample_row(part)
        shared = 0 if row.group_index is None else row.group_index.nbytes
        return (row.nbytes - shared) * num_rows + shared


class QuantizationConfig:
    """How a checkpoint says that it is quantized. This base class stands for one that is not.

    A config only predicts each module's layout, which is enough to size memory. At load the module's tensors
    decide, so a module that is stored in floats stays so whatever the config lists.
    """

    method = ""
    """The name in the log and in the model's info."""
    aliases: ClassVar[Sequence[str]] = ()
    """Other values of --quantization that mean this method."""
    layouts: Sequence[Layout] = ()
    """Every layout that a module may have."""
    settings: object = None
    """The config's own JSON, for the model's digest. It is set even where the config turns out to be stale."""
    unused: ClassVar[str] = r"[._](input_scale|activation_scale|output_scale)$"
    """Tensors that are not read. Activations get their scales as they are computed, so stored ones are among them."""

    def layout(self, module: str, kind: MatrixKind) -> Layout | None:
        """The layout to expect. None is floats."""
        return None

    def expected_layouts(self, spec: MatrixSpec) -> list[Layout | None]:
        modules = [each.module.format(0) for each in spec.slices]
        by_module = {name: None if spec.flipped else self.layout(name, spec.kind) for name in set(modules)}
        return [by_module[name] for name in modules]

    def applied_at_load(self, flag: str | None) -> Quantization | None:
        """What --quantization does to the weights. For a quantized checkpoint it only names the method."""
        return None if self.layouts else APPLIED_AT_LOAD.get(flag)


@functools.cache
def _sample_row(layout: Layout, width: int, columns: range) -> Weight:
    types = {name: each for name, each in layout.tensors(_SAMPLE_ROWS, width).items() if not each.optional}
    tensors = {name: torch.zeros(each.shape, dtype=each.dtypes[0]) for name, each in types.items()}
    return layout.read(tensors, width, slice(0, 1)).columns(slice(columns.start, columns.stop))
