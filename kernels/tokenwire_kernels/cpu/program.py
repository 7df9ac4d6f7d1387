"""Writes ops as the structs of csrc/program.h, field for field.

The C side trusts addresses and sizes, so every address comes from a `Program`, which checks the
tensor and keeps it alive.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, partial

import torch
from torch import Tensor

from tokenwire_kernels.codes import CODE_TYPES, Format
from tokenwire_kernels.cpu._native import GROUP, PANEL, STRIP, run
from tokenwire_kernels.cpu.arithmetic import UNIT_NUMBERS
from tokenwire_kernels.ops import AttentionParams, KVCache, NormParams, PackedWeight
from tokenwire_kernels.weight import TABLES

TYPES = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.int8: 3,
    torch.float8_e4m3fn: 4,
    torch.uint8: 9,
    torch.float8_e8m0fnu: 10,
}
CODES = {"int8": 3, "fp8": 4, "fp4": 5, "uint4": 6, "uint5": 7, "uint6": 8}  # in the same enum
ACTIVATIONS = {
    None: 0,
    "silu": 1,
    "gelu_tanh": 2,
    "relu2": 3,
    "sigmoid": 4,
    "clamped_swiglu": 5,
    "clamped_up": 6,
    "gelu": 7,
    "clamped_silu": 8,
    "limited_up": 9,
}
UP_ACTIVATIONS: dict[str | None, str] = {"clamped_swiglu": "clamped_up", "clamped_silu": "limited_up"}
NO_ROWS = bytes(32)
_NO_SCALING = bytes(128)
_NO_MATRIX = bytes(80) + _NO_SCALING
NO_MATRIX_WITH_LORA = 3 * _NO_MATRIX
_NO_NORM = bytes(32)
_NO_VIEW = bytes(56)


class OpKind(IntEnum):
    PACK = 0
    EMBED = 1
    GATHER = 2
    NORM = 3
    LINEAR = 4
    EXPERTS = 5
    ROPE = 6
    ATTENTION = 7
    ADJUST = 8
    MASK = 9
    LOG_SOFTMAX = 10
    SAMPLE = 11
    NORM_GROUPS = 12
    MULTIPLY_ADD = 13
    ROTATE = 14
    LINEAR_BY_HEAD = 15
    ROUTE = 16
    CACHE_LATENTS = 17
    SELECT_TOKENS = 18
    LATENT_ATTENTION = 19
    CAUSAL_CONV = 20
    RECURRENCE = 21
    COMPRESS = 22
    STREAM_WEIGHTS = 23


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _checked(name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
    if tensor.dtype is not dtype or tensor.shape != shape or not tensor.is_cpu:
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        raise ValueError(f"{name} must be {dtype} {list(shape)} on the CPU, not {found}")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")
    return tensor.data_ptr()


def packed_shapes(
    count: int, columns: int, depth: int, gated: bool, bits: int = 8
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the weights and the scales of `count` matrices; csrc/panels.h describes the layout.

    `bits` is for codes that take less than an element.
    """
    strips = -(-columns // 2 // PANEL) if gated else -(-columns // STRIP)
    return (count, strips, -(-depth // PANEL), STRIP * PANEL * bits // 8), (count, strips, -(-depth // GROUP), STRIP)


def cache_shape(slots: int, params: AttentionParams) -> tuple[int, ...]:
    """The shape of the keys, and of the values; csrc/cache.h describes the layout."""
    return (-(-slots // PANEL), params.num_kv_heads, PANEL * params.head_dim)


@dataclass(frozen=True)
class PanelScaling:
    """A quantized weight's tables, as csrc/quantized.h reads them."""

    format: Format
    tables: dict[str, Tensor]  # each [matrices, strips, groups or super-groups, STRIP]
    groups: Tensor  # each input's group, padded to whole steps: [inputs], or [matrices, inputs] if not sorted
    groups_per_super: int
    zero_point: int
    permuted: bool = False  # `groups` is sorted, and has a further row for each matrix: the input of each column

    def fields(self, count: int, strips: int, steps: int) -> bytes:
        groups = self.tables["scales"].shape[2]
        supers, order = -(-groups // self.groups_per_super), 2 if self.permuted else self.groups.ndim - 1
        lists = (count + self.permuted,) if order else ()
        index = _checked("groups", self.groups, torch.int32, (*lists, steps * PANEL))
        fields = struct.pack("5qd", index, order, groups, supers, self.groups_per_super, self.zero_point)
        for name in TABLES:
            table, shape = self.tables.get(name), (count, strips, supers if "super" in name else groups, STRIP)
            entry = (0, 0) if table is None else (_checked(name, table, table.dtype, shape), TYPES[table.dtype])
            fields += struct.pack("2q", *entry)
        return fields


@dataclass(frozen=True)
class PanelWeight(PackedWeight):
    """If it has `parts`, each of them has its own rows of the bias and of the LoRA updates."""

    lora_stacks: "tuple[PanelWeight, PanelWeight] | None" = None  # `lora.a` and `lora.b`, with their shapes
    scaling: PanelScaling | None = None
    unit: str | None = None  # of arithmetic.py
    input_group: int = 0  # for an integer unit, the inputs that share a scale

    @cached_property
    def fields(self) -> bytes:
        count, dtype, scaling = max(1, self.experts), self.weight.dtype, self.scaling
        bits = 8 if scaling is None else CODE_TYPES[scaling.format].bits
        weight_shape, scale_shape = packed_shapes(count, self.out_features, self.in_features, self.gated, bits)
        require((self.scale is not None) == (dtype is torch.int8), "int8 weights, and only they, have scales")
        bias_shape = (count, self.out_features) if self.experts else (self.out_features,)
        return struct.pack(
            "10q",
            _checked("a packed weight", self.weight, dtype, weight_shape),
            0 if self.scale is None else _checked("scale", self.scale, torch.float32, scale_shape),
            0 if self.bias is None else _checked("bias", self.bias, torch.float32, bias_shape),
            TYPES[dtype] if scaling is None else CODES[scaling.format],
            self.out_features,
            self.in_features,
            self.gated,
            count,
            UNIT_NUMBERS[self.unit],
            self.input_group,
        ) + (_NO_SCALING if scaling is None else scaling.fields(*weight_shape[:3]))


@dataclass(frozen=True)
class CpuKVCache(KVCache):
    slots: int


class Program:
    """Ops, and any actions between them, to be run in order as often as wanted."""

    def __init__(self, context: object) -> None:
        self._context = context
        self._ops: list[bytes] = []
        self._stages: list[Callable[[], None]] = []
        # Keeps tensors alive. Keyed by address, because every layer makes its own views of the same few buffers.
        self.held: dict[int, Tensor | PanelWeight] = {}

    def __call__(self) -> None:
        for stage in self._stages:
            stage()

    def add(self, kind: OpKind, structs: bytes, layout: str = "", *fields: float) -> None:
        """Appends an op: its nested structs, then its own fields in `struct`'s notation."""
        body = structs + struct.pack(layout, *fields)
        self._ops.append(struct.pack("2q", kind, len(body)) + body)

    def add_action(self, action: Callable[[], None]) -> None:
        self.seal()
        self._stages.append(action)

    def seal(self) -> None:
        """Turns the ops so far into one call."""
        if self._ops:
            self._stages.append(partial(run, self._context, b"".join(self._ops)))
            self._ops.clear()

    def address(self, name: str, tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> int:
        if tensor is None:
            return 0
        _checked(name, tensor, dtype, shape)
        return self.hold(tensor)

    def hold(self, tensor: Tensor) -> int:
        address = tensor.data_ptr()
        self.held[address] = tensor
        return address

    def rows(self, name: str, tensor: Tensor, size: int | None = None, *, sliced: bool = False) -> bytes:
        """A matrix of fp32. With `sliced`, it may be some of the columns of a wider one."""
        shape = tensor.shape
        if len(shape) != 2 or shape[1] == 0:
            raise ValueError(f"{name} must have rows and at least one column, not the shape {list(shape)}")
        count, size = shape[0], size or shape[1]
        if sliced and count > 1 and tensor.stride(0) > size:
            address, stride = self.address(name, tensor[0], torch.float32, size), tensor.stride(0)
        else:
            address, stride = self.address(name, tensor, torch.float32, count, size), size
        return struct.pack("4q", address, count, size, stride)

    def view(self, name: str, tensor: Tensor | None, shape: Sequence[int], *, broadcast: bool = False) -> bytes:
        """[count, groups, size] of fp32 with any strides. With `broadcast`, a group may be one number."""
        if tensor is None:
            return _NO_VIEW
        tensor = tensor.expand(shape) if broadcast else tensor
        if tensor.dtype is not torch.float32 or tensor.shape != tuple(shape) or not tensor.is_cpu or 0 in shape[1:]:
            found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            raise ValueError(f"{name} must be torch.float32 {list(shape)} on the CPU, not {found}")
        row_stride, group_stride, step = tensor.stride()
        require(step == 1 or shape[2] == 1 or (broadcast and step == 0), f"{name} must have contiguous groups")
        return struct.pack("7q", self.hold(tensor), *shape, row_stride, group_stride, min(step, 1))

    def matrix(self, matrix: PackedWeight) -> bytes:
        if not isinstance(matrix, PanelWeight):
            raise ValueError("this matrix was not packed by the CPU kernels")
        self.held[id(matrix)] = matrix
        return matrix.fields

    def matrix_with_lora(self, matrix: PackedWeight) -> bytes:
        """A matrix and its LoRA stacks, if any."""
        base = self.matrix(matrix)
        assert isinstance(matrix, PanelWeight)
        return base + (b"".join(map(self.matrix, matrix.lora_stacks)) if matrix.lora_stacks else 2 * _NO_MATRIX)

    def rope_table(self, table: Tensor | None, head_dim: int) -> bytes:
        if table is None:
            return NO_ROWS
        rows, rotary = self.rows("the RoPE table", table), table.shape[1]
        require(rotary <= head_dim and rotary % 2 == 0, "RoPE must rotate an even number of a head's dimensions")
        return rows

    def norm(self, norm: NormParams | None, size: int) -> bytes:
        if norm is None:
            return _NO_NORM
        weight = self.address("a norm's weight", norm.weight, torch.float32, size)
        bias = self.address("a norm's bias", norm.bias, torch.float32, size)
        return struct.pack("3qd", weight, bias, norm.center, norm.eps)

    def attention_layer(self, qkv: Tensor, cache: KVCache, params: AttentionParams) -> bytes:
        if not isinstance(cache, CpuKVCache):
            raise ValueError("this cache was not made by the CPU kernels")
        check_attention_params(params)
        dtype, shape = cache.keys.dtype, cache_shape(cache.slots, params)
        return self.rows("qkv", qkv, (params.num_heads + 2 * params.num_kv_heads) * params.head_dim) + struct.pack(
            "8q2d",
            self.address("the cache's keys", cache.keys, dtype, *shape),
            self.address("the cache's values", cache.values, dtype, *shape),
            TYPES[dtype],
            cache.slots,
            cache.block_size,
            params.num_heads,
            params.num_kv_heads,
            params.head_dim,
            params.k_scale,
            params.v_scale,
        )


def check_attention_params(params: AttentionParams) -> None:
    if params.head_dim <= 0 or params.head_dim % PANEL:
        raise ValueError(f"the CPU kernels need a head size that is a multiple of {PANEL}, not {params.head_dim}")
    if not 0 < params.num_kv_heads <= params.num_heads or params.num_heads % params.num_kv_heads:
        raise ValueError(f"{params.num_heads} query params cannot share {params.num_kv_heads} KV params evenly")
    require(params.window >= 0, "a window cannot be negative")
    require(params.window or not params.chunked, "chunked attention needs a window")
    require(params.position_bias is None or not params.soft_cap, "a position bias does not go with a soft cap")
