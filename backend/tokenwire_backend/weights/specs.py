"""What a layer asks of a checkpoint: which slices of which tensors make up its weights on this rank."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from tokenwire_kernels.weight import Quantization

MatrixKind = Literal["linear", "embedding", "head", "replicated"]
"""A router and a table of learned positions are replicated."""

# torch.compile, DDP, FSDP and activation checkpointing each add a level to the names of the modules that they wrap.
_TRAINING_WRAPPER = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|module)\.")
_WRAPPER_PREFIX = re.compile(r"^((base_model|model|transformer|language_model)\.)+")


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
    transposed: bool = False  # the checkpoint stores [in, out]
    bias: bool = False  # the checkpoint has one
    adds_bias: bool = True  # where ranks' results are summed, only one of them may add it
    gated: bool = False  # the first half of the rows is the gate, and the second the up projection
    kind: MatrixKind = "linear"
    adaptable: bool = True  # a LoRA adapter may update it
    padding: int = 0
    experts: int = 0  # above 0 for a stack of this many matrices
    interleaved: bool = False  # where one tensor holds a whole stack, its gate and up rows alternate, as in gpt-oss

    @property
    def shape(self) -> tuple[int, ...]:
        rows, columns = sum(len(each.rows) for each in self.slices) + self.padding, len(self.slices[0].columns)
        return (self.experts, rows, columns) if self.experts else (rows, columns)

    def quantized_at_load(self, quantization: Quantization | None) -> Quantization | None:
        """fp8 has only three bits of precision, so it leaves the vocabulary's tables alone, as in vLLM."""
        return quantization if self.kind == "linear" or (quantization == "int8" and self.kind != "replicated") else None


@dataclass(frozen=True)
class VectorSpec:
    """A norm's weight or bias. It is whole on every rank, and is kept in fp32."""

    name: str
    size: int
    identity: float  # the stored value with which it changes nothing
    offset: float = 0.0  # is added to the stored values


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
