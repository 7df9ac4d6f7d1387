"""What a layer asks of a checkpoint: which slices of which tensors make up its weights on this rank."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from tokenwire_kernels.weight import Quantization

MatrixKind = Literal["linear", "embedding", "head", "replicated"]
"""A router and a table of learned positions are replicated."""

# torch.compile, DDP, FSDP and activation checkpointing each add a level to the names of the modules that they wrap.
_TRAINING_WRAPPER = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|module)\.")
_WRAPPER_PREFIX = re.compile(r"^((base_model|model|transformer|language_model|text_model|backbone)\.)+")


@dataclass(frozen=True)
class WeightSlice:
    """Some rows and columns of one module's [out, in] weight."""

    module: str  # in a stack of experts, `{}` stands for the expert's index
    shape: tuple[int, int]  # of the whole weight
    rows: range
    columns: range


@dataclass(frozen=True)
class MatrixSpec:
    """A matrix made of its slices, one below the other, and then `padding` rows of zeros."""

    slices: tuple[WeightSlice, ...]
    transposed: bool = False  # the checkpoint stores [in, out]; of experts, only where one tensor holds a whole stack
    bias: bool = False  # the checkpoint has one
    adds_bias: bool = True  # where ranks' results are summed, only one of them may add it
    gated: bool = False  # the first half of the rows is the gate, and the second the up projection
    kind: MatrixKind = "linear"
    adaptable: bool = True  # a LoRA adapter may update it
    padding: int = 0
    experts: int = 0  # above 0 for a stack of this many matrices
    own_experts: range | None = None  # those of them that this rank holds; by default all
    interleaved: bool = False  # where one tensor holds a whole stack, its gate and up rows alternate, as in gpt-oss
    head_stride: int = 0  # above 0 for a stack of one module's heads: each has the slice this many rows further on
    flipped: bool = False  # the layer multiplies by each slice's transpose, which is held in floats

    @property
    def shape(self) -> tuple[int, ...]:
        rows, columns = sum(len(each.rows) for each in self.slices) + self.padding, len(self.slices[0].columns)
        shape = (columns, rows) if self.flipped else (rows, columns)
        return (len(self.held), *shape) if self.experts else shape

    @property
    def held(self) -> range:
        """The indices of this rank's matrices. One that is no stack has the index 0."""
        return self.own_experts or range(self.experts or 1)

    @property
    def stack_parameter(self) -> str:
        """The name of the tensor that holds a whole stack of experts, where a checkpoint has one."""
        return "gate_up_proj" if self.gated else "up_proj" if self.slices[0].module.endswith("up_proj") else "down_proj"

    def slices_of(self, index: int) -> list[WeightSlice]:
        """The slices of one matrix of a stack."""
        shift = index * self.head_stride
        return [
            replace(each, module=each.module.format(index), rows=range(each.rows.start + shift, each.rows.stop + shift))
            for each in self.slices
        ]

    def quantized_at_load(self, quantization: Quantization | None) -> Quantization | None:
        """fp8 has only three bits of precision, so it leaves the vocabulary's tables alone, as in vLLM."""
        return quantization if self.kind == "linear" or (quantization == "int8" and self.kind != "replicated") else None


@dataclass(frozen=True)
class VectorSpec:
    """A small parameter, such as a norm's weight. It is kept in fp32."""

    name: str
    size: int
    identity: float  # the stored value with which it changes nothing
    offset: float = 0.0  # is added to the stored values
    factor: float = 1.0  # and they are then multiplied by this
    parts: tuple[range, ...] = ()  # the entries that this rank keeps, in order; by default all
    taps: int = 0  # above 0 for a convolution's [size, 1, taps], which is kept as [taps, entries]
    columns: int = 0  # above 0 for a table of [size, columns]
    integers: bool = False  # it is stored as indices
    adaptable: bool = True  # if it is a bias, an adapter may bring its own

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (self.size, 1, self.taps) if self.taps else (self.size, self.columns) if self.columns else (self.size,)

    @property
    def num_values(self) -> int:
        return (sum(map(len, self.parts)) or self.size) * (self.taps or self.columns or 1)

    def prepare(self, stored: Tensor) -> Tensor:
        """What a layer keeps of the checkpoint's tensor."""
        own = torch.cat([stored[part.start : part.stop] for part in self.parts]) if self.parts else stored
        return ((own[:, 0].T if self.taps else own) + self.offset) * self.factor


WeightSpec = MatrixSpec | VectorSpec


@dataclass(frozen=True)
class WeightMap:
    """All the weights of a model, and how a checkpoint's tensor names relate to them."""

    specs: tuple[WeightSpec, ...]
    renames: Mapping[str, str]  # from a regular expression in a checkpoint's name to what the model calls that part
    unused: str  # a regular expression for tensors that a checkpoint may hold, though the model does not use them
    tables: tuple[MatrixSpec, MatrixSpec]  # the embedding, and the head even where it is tied and so not in `specs`

    def matrices(self) -> Iterator[MatrixSpec]:
        return (spec for spec in self.specs if isinstance(spec, MatrixSpec))

    def model_name(self, stored_name: str) -> str:
        """What the model calls a checkpoint's tensor: its name without a prefix such as `model.`, and renamed."""
        name = without_prefix(stored_name)
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name


def unwrapped_name(stored_name: str) -> str:
    return _TRAINING_WRAPPER.sub("", stored_name)


def without_prefix(stored_name: str) -> str:
    return _WRAPPER_PREFIX.sub("", unwrapped_name(stored_name))


def shard(size: int, rank: int, num_ranks: int) -> range:
    """One rank's part of `range(size)`."""
    return range(size * rank // num_ranks, size * (rank + 1) // num_ranks)
