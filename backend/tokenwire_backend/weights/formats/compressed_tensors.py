"""compressed-tensors, which llm-compressor writes: groups of modules, each with a scheme of its own."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenwire_backend.weights.formats.base import Layout, QuantizationConfig, TensorType
from tokenwire_backend.weights.formats.fp8 import read_block
from tokenwire_backend.weights.formats.layouts import (
    EXPONENTS,
    PER_CHANNEL,
    PER_TENSOR,
    SCALES,
    ByteLayout,
    Mxfp4Layout,
    Nvfp4Layout,
)
from tokenwire_backend.weights.formats.module_names import ModuleSet, ModuleTable
from tokenwire_backend.weights.formats.packing import (
    integer_weight,
    num_groups,
    num_words,
    unpack_stream,
    widening_note,
)
from tokenwire_backend.weights.json_config import JsonConfig
from tokenwire_backend.weights.specs import MatrixKind
from tokenwire_kernels.weight import Weight

_STORAGES = (
    *("dense", "naive-quantized", "int-quantized", "float-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
)
_CLASS_OF_KIND = {"linear": "Linear", "head": "Linear", "embedding": "Embedding"}


@dataclass(frozen=True)
class PackedIntLayout(Layout):
    """Integer codes in int32 words along each row. Zero points are packed down the columns."""

    bits: int
    block: tuple[int, int]
    symmetric: bool
    reordered: bool  # activation order: the inputs of a group are not neighbours

    def tensors(self, height: int, width: int) -> dict[str, TensorType]:
        blocks = (num_groups(height, self.block[0]), num_groups(width, self.block[1]))
        tensors = {
            "weight_packed": TensorType((height, num_words(width, self.bits)), (torch.int32,)),
            "weight_scale": TensorType(blocks, SCALES),
            "weight_g_idx": TensorType((width,), (torch.int32, torch.int64), optional=not self.reordered),
        }
        if not self.symmetric:
            packed = TensorType((num_words(height, self.bits), blocks[1]), (torch.int32,))
            tensors["weight_zero_point"] = packed if self.block[0] == 1 else TensorType(blocks, (torch.int8,))
        return tensors

    def read(self, tensors: Mapping[str, Tensor], width: int, rows: slice) -> Weight:
        height = len(tensors["weight_packed"])
        block_of_row = torch.arange(height)[rows] // (self.block[0] or height)
        zero_points = None
        if not self.symmetric:
            stored = tensors["weight_zero_point"]
            if stored.dtype == torch.int32:
                zero_points = unpack_stream(stored.T, self.bits, height).T[block_of_row]
            else:
                zero_points = stored.view(torch.uint8)[block_of_row] + (1 << (self.bits - 1))
        codes, scales = unpack_stream(tensors["weight_packed"][rows], self.bits, width), tensors["weight_scale"]
        groups = tensors.get("weight_g_idx")
        return integer_weight(codes, self.bits, scales[block_of_row], zero_points, self.block[1], groups)

    @property
    def note(self) -> str | None:
        return widening_note(self.bits)


class CompressedTensorsConfig(QuantizationConfig):
    method = "compressed-tensors"
    # A module that was saved before it was compressed holds true float weights, and its scales beside them.
    unused = r"\.(input|output|weight|[qkv])_(scale|zero_point|global_scale|shape|g_idx)$"

    def __init__(self, config: JsonConfig) -> None:
        _refuse_other_compression(config)
        groups, targets, self.layouts = config.section("config_groups"), [], list[Layout]()
        for name in groups.values:
            group = groups.section(name)
            storage = (group if "format" in group else config).choice("format", {s: s for s in _STORAGES}, "dense")
            layouts = _read_layouts(group.section("weights"), storage) if "weights" in group else []
            self.layouts += layouts
            expected = layouts[0] if layouts and storage != "dense" else None
            targets += [(target, expected) for target in group.items("targets")]
        self._targets = ModuleTable(targets)
        self._floats = ModuleSet(config.items("ignore"))

    def layout(self, module: str, kind: MatrixKind) -> Layout | None:
        by_class = self._targets.get(_CLASS_OF_KIND[kind], None) if kind in _CLASS_OF_KIND else None
        return None if module in self._floats else self._targets.get(module, by_class)


def _read_layouts(weights: JsonConfig, storage: str) -> list[Layout]:
    """The layouts that a scheme may be stored in, the likeliest first."""
    bits, symmetric, block = weights.count("num_bits", 8), weights.flag("symmetric", True), _read_block(weights)
    if weights.choice("type", {"int": True, "float": False}, "int"):
        if not 2 <= bits <= 8:
            weights.refuse("num_bits", "integer weights must have 2 to 8 bits")
        packed = PackedIntLayout(bits, block, symmetric, weights.get("actorder") in (True, "group", "dynamic"))
        in_bytes = ByteLayout("int8", block, scale_dtypes=SCALES, symmetric=symmetric)
        return [in_bytes, packed] if storage in ("int-quantized", "naive-quantized") else [packed, in_bytes]
    if not symmetric:
        weights.refuse("symmetric", "float weights must be symmetric")
    if bits == 8:
        scales = EXPONENTS if storage == "mxfp8-quantized" else (*SCALES, *EXPONENTS)
        return [ByteLayout("fp8", block, scale_dtypes=scales)]
    if bits != 4:
        weights.refuse("num_bits", "float weights must have 4 or 8 bits")
    if block == (1, 16):
        return [Nvfp4Layout("weight_packed", "weight_global_scale", global_divides=True)]
    if block != (1, 32):
        weights.refuse("group_size", "FP4 weights must have groups of 16 (NVFP4) or 32 (MXFP4)")
    return [Mxfp4Layout("weight_packed")]


def _read_block(weights: JsonConfig) -> tuple[int, int]:
    """The outputs and inputs that share a scale."""
    size = weights.count("group_size", 0, low=-1)
    grouped = (1, max(size, 0))
    blocks = {"tensor": PER_TENSOR, "channel": PER_CHANNEL, "group": grouped, "tensor_group": grouped, "block": None}
    return weights.choice("strategy", blocks, "group" if size else "tensor") or read_block(weights, "block_structure")


def _refuse_other_compression(config: JsonConfig) -> None:
    sparsity = config.section("sparsity_config")
    if sparsity.get("format", "dense") != "dense":
        sparsity.refuse("format", "sparse storage is not supported")
    transforms = config.section("transform_config").section("config_groups")
    for name in transforms.values:
        for step in transforms.section(name).items("apply"):
            if not isinstance(step, dict) or step.get("location") not in ("weight_input", "weight_output"):
                config.refuse("transform_config", "only transforms that are folded into the weights are supported")
