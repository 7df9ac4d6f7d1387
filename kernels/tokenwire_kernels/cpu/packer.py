"""Lays weights out in the panels of csrc/panels.h. The C side moves the codes, and torch the small scale tables."""

from collections.abc import Callable
from dataclasses import replace
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import functional

from tokenwire_kernels.codes import CODE_TYPES
from tokenwire_kernels.cpu._native import GROUP, PANEL, STRIP
from tokenwire_kernels.cpu.arithmetic import FLOAT32, Arithmetic, input_group_size
from tokenwire_kernels.cpu.memory import Arena
from tokenwire_kernels.cpu.program import TYPES, OpKind, PanelScaling, PanelWeight, Program, packed_shapes, require
from tokenwire_kernels.ops import LoraStack, PackedWeight
from tokenwire_kernels.weight import Weight

FLOATS = (torch.float32, torch.bfloat16, torch.float16)

# Most of a model's matrices have the same groups, and share one list of them.
_sorted_groups: WeakValueDictionary[bytes, Tensor] = WeakValueDictionary()


class PanelPacker:
    """Packs one matrix, with `run` to run each program that it writes for `context`."""

    def __init__(self, arena: Arena, context: object, run: Callable[[Program], None]) -> None:
        self._arena, self._context, self._run = arena, context, run

    def pack(
        self,
        parts: list[Weight],
        bias: Tensor | None,
        gated: bool,
        lora: LoraStack | None,
        int8: bool,
        arithmetic: Arithmetic,
    ) -> PanelWeight:
        """`lora` already has the type to store it in, and is always multiplied in fp32."""
        shape, sizes = parts[0].shape, [part.shape[-2] for part in parts]
        require(
            bias is None or bias.shape == (*shape[:-2], sum(sizes)), f"the bias must be {[*shape[:-2], sum(sizes)]}"
        )
        if lora is not None:
            require(len(shape) == 2 or len(lora.a) % shape[0] == 0, "each adapter needs LoRA weights for every expert")
            found, whole = f"{list(lora.a.shape)} and {list(lora.b.shape)}", [sum(sizes), shape[-1]]
            fits = lora.a.shape[2:] == shape[-1:] and lora.b.shape == (len(lora.a), sum(sizes), lora.a.shape[1])
            require(fits, f"LoRA weights {found} do not fit a matrix {whole}")

        interleaved = gated and len(parts) == 1
        a = None if lora is None else self._matrix(Weight(lora.a))
        packed = []
        for index, part in enumerate(parts):
            rows = slice(sum(sizes[:index]), sum(sizes[: index + 1]))
            own_bias = None if bias is None else bias[..., rows].detach().to(torch.float32, copy=True).contiguous()
            matrix = replace(self._matrix(part, interleaved, int8, arithmetic), bias=own_bias)
            if a is not None and lora is not None:
                b = self._matrix(Weight(lora.b[:, rows]), interleaved)
                matrix = replace(matrix, lora=LoraStack(a.weight, b.weight), lora_stacks=(a, b))
            packed.append(matrix)
        if len(packed) == 1:
            return packed[0]
        return PanelWeight(sum(sizes), shape[-1], gated, torch.empty(0), experts=packed[0].experts, parts=tuple(packed))

    def write_lora(self, matrix: PackedWeight, first: int, updates: LoraStack) -> None:
        parts = matrix.parts or (matrix,)
        for part, b in zip(parts, updates.b.split_with_sizes([each.out_features for each in parts], 1), strict=True):
            assert isinstance(part, PanelWeight) and part.lora_stacks
            for stack, values in zip(part.lora_stacks, (updates.a, b), strict=True):
                panels = self._matrix(Weight(values.to(stack.weight.dtype)), stack.gated).weight
                stack.weight[first : first + len(values)].copy_(panels)

    def _matrix(
        self, weight: Weight, gated: bool = False, int8: bool = False, arithmetic: Arithmetic = FLOAT32
    ) -> PanelWeight:
        inputs = None
        if arithmetic.integer and weight.format != "fp8" and weight.group_index is not None:
            weight, inputs = _with_sorted_columns(weight)
        codes, quantized = weight.codes, weight.format != "float"
        on_cpu = all(tensor.is_cpu for tensor in (codes, *weight.tables.values()))
        require(on_cpu and (quantized or codes.dtype in FLOATS), f"cannot pack {codes.dtype} weights on {codes.device}")
        require(codes.numel(), f"cannot pack weights of shape {list(codes.shape)}")
        stack = codes if codes.ndim == 3 else codes[None]
        count, columns, depth = stack.shape
        require(not (gated and columns % 2), "a gated matrix needs an even number of rows")
        bits = CODE_TYPES[weight.format].bits if quantized else 8
        weight_shape, scale_shape = packed_shapes(count, columns, depth, gated, bits)
        scaling, input_group = self._scaling(weight, gated) if quantized else None, 0
        if arithmetic.integer and weight.format != "fp8":
            input_group = input_group_size(scaling.groups) if scaling else GROUP * int8
        if scaling and inputs is not None:
            lists = torch.cat([scaling.groups[None], functional.pad(inputs, (0, -depth % PANEL))])
            scaling = replace(scaling, groups=lists, permuted=True)
        is_bfloat16 = codes.dtype is torch.bfloat16 and not int8
        matrix = PanelWeight(
            out_features=columns,
            in_features=depth,
            gated=gated,
            weight=self._arena.empty(weight_shape, torch.uint8 if quantized else torch.int8 if int8 else codes.dtype),
            scale=self._arena.empty(scale_shape, torch.float32) if int8 else None,
            experts=count if codes.ndim == 3 else 0,
            scaling=scaling,
            unit=arithmetic.integer if input_group else arithmetic.bfloat16 if is_bfloat16 else None,
            input_group=input_group,
        )
        p = Program(self._context)  # runs at once, even while recording
        p.add(OpKind.PACK, p.matrix(matrix), "5q", p.hold(stack), TYPES[stack.dtype], *stack.stride())
        self._run(p)
        return matrix

    def _scaling(self, weight: Weight, gated: bool) -> PanelScaling:
        tables = {name: self._table(table, gated) for name, table in weight.tables.items()}
        inputs = weight.input_groups().reshape(-1, weight.shape[-1])
        groups = torch.cat([inputs, inputs[:, -1:].expand(-1, -inputs.shape[1] % PANEL)], 1)
        if (groups == groups[0]).all() and (groups[0].diff() >= 0).all():
            groups = _sorted_groups.setdefault(groups[0].numpy().tobytes(), groups[0].clone())
        span = weight.super_group_size // weight.group_size if weight.super_group_size else tables["scales"].shape[2]
        zero_point = weight.zero_points if isinstance(weight.zero_points, int) else 0
        return PanelScaling(weight.format, tables, groups, span, zero_point)

    def _table(self, table: Tensor, gated: bool) -> Tensor:
        """[..., out, groups] to [matrices, strips, groups, STRIP], with the outputs in the order of the codes'."""
        halves, (rows, groups) = 1 + gated, table.shape[-2:]
        width, raw = STRIP // halves, table.view(torch.uint8) if table.itemsize == 1 else table  # fp8 cannot be padded
        padded = functional.pad(raw.reshape(-1, halves, rows // halves, groups), (0, 0, 0, -(rows // halves) % width))
        strips = torch.unflatten(padded, 2, (-1, width)).permute(0, 2, 4, 1, 3)
        return self._arena.empty(strips.shape, raw.dtype).copy_(strips).flatten(-2).view(table.dtype)


def _with_sorted_columns(weight: Weight) -> tuple[Weight, Tensor | None]:
    """Makes each group's inputs neighbours, if that allows integer arithmetic. Also gives each column's input."""
    groups, inputs = weight.input_groups().sort(stable=True)
    first = groups.reshape(-1, weight.shape[-1])[0]
    if torch.equal(groups, weight.input_groups()) or (groups != first).any() or not input_group_size(first):
        return weight, None
    codes = weight.codes.gather(-1, inputs[..., None, :].expand(weight.shape))
    return replace(weight, codes=codes, group_index=groups), inputs.reshape(-1, weight.shape[-1]).int()
