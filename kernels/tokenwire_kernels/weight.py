"""A weight on the host, float or quantized. Checkpoint readers make one, and `Kernels.pack` takes it.

Every quantized format is one formula. Each row's inputs fall into groups, and groups into super-groups:

    weight = (code - zero_point) * (scale * super_scale) + minimum * super_minimum

| Checkpoint        | format   | group_size | scales      | The rest                                                  |
|-------------------|----------|------------|-------------|-----------------------------------------------------------|
| FP8               | fp8      | 0 or 128   | float       | A tensor's or a block's scale is repeated for each row    |
| W8A8, W8A16, Q8_0 | int8     | any        | float       | zero_points if asymmetric. Unsigned 8-bit: subtract 128   |
| W4A16, AWQ, GPTQ  | uint4    | any        | float       | zero_points, or 8 if symmetric. g_idx is group_index      |
| NVFP4             | fp4      | 16         | float8_e4m3 | The global scale is super_scales, with super_group_size 0 |
| MXFP4             | fp4      | 32         | float8_e8m0 |                                                           |
| Q4_0, Q5_0        | uint4, 5 | 32         | float16     | zero_points is 8 or 16                                    |
| Q4_1, Q5_1        | uint4, 5 | 32         | float16     | minimums                                                  |
| Q4_K, Q5_K        | uint4, 5 | 32         | uint8       | minimums; super_scales d and super_minimums -dmin, by 256 |
| Q6_K              | uint6    | 16         | int8        | zero_points is 32; super_scales d, by 256                 |

The tables keep their types when packed, so pass them as narrow as the checkpoint has them.

A weight may be made of tensors on the meta device. It can then be cut, joined and stacked as usual, and
`nbytes` gives its packed size with no value read.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from tokenwire_kernels.codes import CODE_TYPES, Format, decode
from tokenwire_kernels.quantize import GROUP

Quantization = Literal["int8", "fp8"]

TABLES = ("scales", "super_scales", "minimums", "super_minimums", "zero_points")
TABLE_DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.uint8),
    *(torch.float8_e4m3fn, torch.float8_e8m0fnu),
)


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix [out, in], or a stack of experts [experts, out, in]. `Weight(tensor)` is a plain float weight.

    Tensors may have any strides. A wrong shape or type raises ValueError.
    """

    codes: Tensor  # one element for each weight, of the type in CODE_TYPES: bits are packed later
    format: Format = "float"
    scales: Tensor | None = None  # [..., out, groups]
    zero_points: Tensor | int | None = None  # [..., out, groups], or one number for all
    group_size: int = 0  # inputs in a group; the last may have fewer. 0 is the whole row
    minimums: Tensor | None = None  # [..., out, groups]
    super_scales: Tensor | None = None  # [..., out, super-groups]
    super_minimums: Tensor | None = None  # [..., out, super-groups]
    super_group_size: int = 0  # inputs in a super-group: a multiple of group_size. 0 is the whole row
    group_index: Tensor | None = None  # [..., in] int32: each input's group. Slower, so omit it if groups are in order
    first_input: int = 0  # set by `columns`: how many inputs were cut from the start of the first groups

    def __post_init__(self) -> None:
        if self.format == "float":
            if self.tables or self.zero_points or self.group_size or self.group_index is not None:
                raise ValueError("a weight of the format 'float' has no scales, zero points or groups")
        else:
            _check_quantized(self)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    @property
    def tables(self) -> dict[str, Tensor]:
        """The tensors, other than the codes, that have a row for each output."""
        return {name: table for name in TABLES if isinstance(table := getattr(self, name), Tensor)}

    @property
    def nbytes(self) -> int:
        """The size after `Kernels.pack`, apart from padding to whole tiles."""
        if self.format == "float":
            return self.codes.nbytes
        index = 0 if self.group_index is None else self.group_index.nbytes
        codes = self.codes.numel() * CODE_TYPES[self.format].bits // 8
        return codes + index + sum(table.nbytes for table in self.tables.values())

    @property
    def layout(self) -> Hashable:
        """Equal for weights that are stored alike, whatever their shapes and values."""
        tables = tuple((name, table.dtype) for name, table in self.tables.items())
        zero_point = self.zero_points if isinstance(self.zero_points, int) else 0
        groups = self.group_size, self.super_group_size, self.first_input
        return self.format, self.codes.dtype, tables, zero_point, groups

    def input_groups(self) -> Tensor:
        """[..., in] int32: each input's group."""
        if self.group_index is not None:
            return self.group_index
        inputs = torch.arange(self.shape[-1], dtype=torch.int32, device=self.codes.device)
        groups = (self.first_input + inputs) // self.group_size if self.group_size else torch.zeros_like(inputs)
        return groups.expand(*self.shape[:-2], -1)

    def dequantize(self) -> Tensor:
        """The values in fp32. This is the definition that the kernels follow."""
        values = decode(self.codes, self.format)
        if self.scales is None:
            return values
        groups = self.input_groups().long().unsqueeze(-2).expand(self.shape)

        def per_input(table: Tensor, super_table: Tensor | None = None) -> Tensor:
            table = table.float()
            if super_table is not None:
                span = self.super_group_size // self.group_size if self.super_group_size else table.shape[-1]
                table = table * super_table.float().repeat_interleave(span, -1)[..., : table.shape[-1]]
            return table.gather(-1, groups)

        if self.zero_points is not None:
            values -= per_input(self.zero_points) if isinstance(self.zero_points, Tensor) else self.zero_points
        values *= per_input(self.scales, self.super_scales)
        if self.minimums is not None:
            values += per_input(self.minimums, self.super_minimums)
        return values

    def rows(self, index: slice | Tensor) -> "Weight":
        """Some outputs: a range, or any of them in any order."""
        return self._map(lambda tensor: tensor[..., index, :])

    def columns(self, inputs: slice) -> "Weight":
        """A range of inputs. It may start and end inside a group, whose scales both sides then keep."""
        start, stop, step = inputs.indices(self.shape[-1])
        if step != 1:
            raise ValueError("a weight's columns must be cut as one range")
        changes: dict[str, Any] = {"codes": self.codes[..., start:stop]}
        if self.group_index is not None:
            changes["group_index"] = self.group_index[..., start:stop]
        elif self.group_size:
            start, stop = start + self.first_input, stop + self.first_input
            changes["first_input"] = start % (self.super_group_size or self.group_size)
            for name, table in self.tables.items():
                if size := self.table_span(name):
                    changes[name] = table[..., (start - changes["first_input"]) // size : -(-stop // size)]
        return replace(self, **changes)

    def expert(self, index: int) -> "Weight":
        """One matrix of a stack."""
        group_index = None if self.group_index is None else self.group_index[index]
        return self._map(lambda tensor: tensor[index], group_index=group_index)

    def _map(self, change: Callable[[Tensor], Tensor], **others: Any) -> "Weight":
        tensors: dict[str, Any] = {name: change(getattr(self, name)) for name in ("codes", *self.tables)}
        return replace(self, **tensors, **others)

    def table_span(self, table: str) -> int:
        """How many inputs share an entry of a table. 0 is all."""
        return self.super_group_size if table.startswith("super_") else self.group_size


@dataclass(frozen=True, eq=False)
class FusedWeight:
    """Weights whose rows form one matrix, but whose layouts differ: a Q4_K query with a Q6_K value, say.

    `concat_rows` makes it. `Kernels.pack` takes it like a `Weight`, but the result is no embedding table.
    """

    parts: tuple[Weight, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        *experts, _, inputs = self.parts[0].shape
        return (*experts, sum(part.shape[-2] for part in self.parts), inputs)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def dequantize(self) -> Tensor:
        return torch.cat([part.dequantize() for part in self.parts], -2)


def concat_rows(parts: Sequence[Weight]) -> Weight | FusedWeight:
    """Joins q, k and v, or gate and up, without loss. Cut each part, and stack its experts, before this."""
    if len({(*part.shape[:-2], part.shape[-1]) for part in parts}) != 1:
        raise ValueError(f"cannot join the rows of weights of the shapes {[list(part.shape) for part in parts]}")
    runs = [[parts[0]]]
    for part in parts[1:]:
        if part.layout == runs[-1][0].layout and _same_groups(part, runs[-1][0]):
            runs[-1].append(part)
        else:
            runs.append([part])
    joined = [run[0] if len(run) == 1 else _join(run, lambda tensors: torch.cat(tensors, -2)) for run in runs]
    return joined[0] if len(joined) == 1 else FusedWeight(tuple(joined))


def stack_experts(experts: Sequence[Weight]) -> Weight:
    """Stacks matrices of one shape and layout. Each may have its own `group_index`."""
    for index, expert in enumerate(experts):
        if len({(each.shape, each.layout, _group_count(each)) for each in (expert, experts[0])}) > 1:
            raise ValueError(f"expert {index} differs from expert 0 in its shape or in how it is quantized")
    if all(expert.group_index is None for expert in experts):
        return _join(experts, torch.stack)
    return _join(experts, torch.stack, group_index=torch.stack([expert.input_groups() for expert in experts]))


def packed_bytes(shape: tuple[int, ...], dtype: torch.dtype, quantize: Quantization | None = None) -> int:
    """The size of a float weight after `Kernels.pack(weight, quantize=quantize)`."""
    columns = shape[-1]
    row = {None: columns * dtype.itemsize, "int8": columns + 4 * -(-columns // GROUP), "fp8": columns + 4}[quantize]
    return math.prod(shape[:-1]) * row


def _group_count(weight: Weight) -> int:
    return 0 if weight.scales is None else weight.scales.shape[-1]


def _same_groups(a: Weight, b: Weight) -> bool:
    if a.group_index is None or b.group_index is None:
        return a.group_index is b.group_index
    return _group_count(a) == _group_count(b) and (a.group_index.is_meta or torch.equal(a.group_index, b.group_index))


def _join(weights: Sequence[Weight], join: Callable[[list[Tensor]], Tensor], **others: Any) -> Weight:
    names = ("codes", *weights[0].tables)
    tensors: dict[str, Any] = {name: join([getattr(weight, name) for weight in weights]) for name in names}
    return replace(weights[0], **tensors, **others)


def _check_quantized(weight: Weight) -> None:
    if weight.format not in CODE_TYPES:
        raise ValueError(f"{weight.format!r} is no weight format: they are 'float' and {list(CODE_TYPES)}")
    dtype, size, index = CODE_TYPES[weight.format].dtype, weight.group_size, weight.group_index
    if weight.codes.dtype != dtype or weight.codes.ndim not in (2, 3):
        found = f"{weight.codes.dtype} {list(weight.shape)}"
        raise ValueError(f"{weight.format} codes must be a matrix or a stack of {dtype}, not {found}")
    if weight.scales is None or (weight.super_minimums is not None and weight.minimums is None):
        raise ValueError("a quantized weight needs scales, and super_minimums need minimums")
    if min(size, weight.super_group_size, weight.first_input) < 0:
        raise ValueError("group_size, super_group_size and first_input cannot be negative")
    if weight.super_group_size and (not size or weight.super_group_size % size):
        raise ValueError(f"super_group_size {weight.super_group_size} is no multiple of group_size {size}")

    # A weight with a group_index keeps all of its groups when its columns are cut.
    inputs = weight.first_input + weight.shape[-1] if index is None else weight.scales.shape[-1] * size
    for name, table in weight.tables.items():
        shape = (*weight.shape[:-1], -(-inputs // span) if (span := weight.table_span(name)) else 1)
        if table.shape != shape:
            raise ValueError(f"{name} must have the shape {list(shape)}, not {list(table.shape)}")
        if table.dtype not in TABLE_DTYPES:
            raise ValueError(f"{name} cannot have the type {table.dtype}")
    if index is not None:
        shape, groups = (*weight.shape[:-2], weight.shape[-1]), weight.scales.shape[-1]
        if index.dtype != torch.int32 or index.shape != shape:
            raise ValueError(f"group_index must be torch.int32 {list(shape)}, not {index.dtype} {list(index.shape)}")
        if not index.is_meta and ((index < 0) | (index >= groups)).any():
            raise ValueError(f"group_index names a group outside the {groups} that have scales")
