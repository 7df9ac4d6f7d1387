"""GGUF: which of a file's tensors holds each of the model's weights, where in it, and in which type."""

import re
from typing import NamedTuple

from tokenwire._common.gguf.config import num_own_layers
from tokenwire._common.gguf.decoders import YES_NO_LABELS
from tokenwire._common.gguf.header import GgufHeader, GgufTensor
from tokenwire.errors import SetupError
from tokenwire_backend.weights.formats.base import Layout, QuantizationConfig
from tokenwire_backend.weights.formats.ggml_blocks import GgmlLayout, is_readable
from tokenwire_backend.weights.formats.gguf_names import GgufNames
from tokenwire_backend.weights.specs import MatrixSpec

FLOAT_TYPES = ("F32", "F16", "BF16")

# Converters may store these in one tensor, one below the other.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_FUSED_IN = {part: fused for fused, parts in _FUSED.items() for part in parts}


class DeltaNetHeads(NamedTuple):
    num_key_heads: int
    group: int  # value heads for each key head
    key_dim: int
    value_dim: int


class StoredSlice(NamedTuple):
    """Where a slice is. `rows` are within the module's matrix, which starts at the tensor's row `start`."""

    name: str
    shape: tuple[int, ...]  # that the tensor must have
    start: int
    rows: range
    transposed: bool = False  # `rows` are the slice's columns


class GgufConfig(QuantizationConfig):
    method = "gguf"

    def __init__(self, header: GgufHeader) -> None:
        self.path = header.path
        self.tensors = header.tensors
        self.architecture: str = header.require("general.architecture", str)
        self._header = header
        self.num_blocks = self._count("block_count")
        self.num_layers = num_own_layers(header)
        self.names = GgufNames(self.architecture, self.num_blocks)
        by_type = {tensor.type: tensor for tensor in self.tensors.values() if tensor.type not in (*FLOAT_TYPES, "I32")}
        for type, tensor in by_type.items():
            if not is_readable(type):
                raise SetupError(f"{tensor.name} in {tensor.path} has the type {type}, which cannot be dequantized")
        self.layouts = [GgmlLayout(type) for type in by_type]

    def expected_layouts(self, spec: MatrixSpec) -> list[Layout | None]:
        layouts: list[Layout | None] = []
        for part in range(len(spec.slices)):
            stored = self.locate(spec, part, 0)
            tensor = self.tensors.get(stored.name)
            if tensor and tensor.shape[-1] != stored.shape[-1]:  # blocks can be counted only in the stored width
                raise SetupError(
                    f"{tensor.name} in {tensor.path} has {tensor.shape[-1]} inputs, but the metadata implies "
                    f"{stored.shape[-1]}"
                )
            if tensor and tensor.type == "I32":
                raise SetupError(f"{tensor.name} in {tensor.path} has the type I32, which is only for indices")
            is_quantized = tensor and tensor.type not in FLOAT_TYPES and not spec.flipped
            layouts.append(GgmlLayout(tensor.type) if tensor and is_quantized else None)
        return layouts

    def delta_net_heads(self) -> DeltaNetHeads:
        num_heads, num_key_heads = self._count("ssm.time_step_rank"), self._count("ssm.group_count")
        value_dim = self._count("ssm.inner_size") // num_heads
        return DeltaNetHeads(num_key_heads, num_heads // num_key_heads, self._count("ssm.state_size"), value_dim)

    def is_yes_no_head(self, spec: MatrixSpec) -> bool:
        labels = self._header.get(f"{self.architecture}.classifier.output_labels", list)
        return spec.slices[0].module == "score" and labels == YES_NO_LABELS

    def locate(self, spec: MatrixSpec, part: int, expert: int, suffix: str = "weight") -> StoredSlice:
        """The file may lack the tensor, or have it in another shape."""
        wanted = spec.slices[part]
        name = self.names.stored_name(f"{wanted.module.format(expert)}.{suffix}")
        (height, width), start, shift = wanted.shape, 0, expert * spec.head_stride
        rows = range(wanted.rows.start + shift, wanted.rows.stop + shift)
        if self.is_yes_no_head(spec):
            return StoredSlice(name, (2, width), 0, range(2))
        if name not in self.tensors and name.count(".") == 3:
            kind = name.split(".")[2]
            if kind == "attn_kv_b":
                return _in_split_latent_matrix(name, spec, rows)
            if kind == "ssm_in" and wanted.module.endswith("qkvz"):
                return _in_split_delta_net_input(name, self.delta_net_heads(), rows, width)
            if (fused := name.replace(kind, _FUSED_IN.get(kind, kind))) in self.tensors:
                name, (start, height) = fused, self._place_in_fused(self.tensors[fused], spec, kind)
            elif (apart := name.replace("_exps", f".{expert}")) in self.tensors:  # as in Mixtral's first files
                name = apart
        shape: tuple[int, ...] = (height,) if suffix == "bias" else (height, width)
        if "_exps." in name:
            shape, start = (spec.experts, *shape), start + expert * height
        return StoredSlice(name, shape, start, rows)

    def _place_in_fused(self, tensor: GgufTensor, spec: MatrixSpec, kind: str) -> tuple[int, int]:
        """The first row of one kind of module, and the height of all together."""
        heights, kinds = {self._kind(each.module): each.shape[0] for each in spec.slices}, _FUSED[_FUSED_IN[kind]]
        if [*heights] == ["attn_q"]:  # an attention gate, or a layer that reads another's keys
            return 0, max(heights[kind], tensor.shape[0])
        sizes = [heights.get(each, 0) for each in kinds]
        return sum(sizes[: kinds.index(kind)]), sum(sizes)

    def _kind(self, module: str) -> str:
        return re.sub(r"^blk\.\d+\.|\.weight$", "", self.names.stored_name(f"{module.format(0)}.weight"))

    def _count(self, name: str) -> int:
        return int(self._header.require(f"{self.architecture}.{name}", int))


def _in_split_latent_matrix(name: str, spec: MatrixSpec, rows: range) -> StoredSlice:
    """Newer files stack each head's key rows, transposed, in one tensor, and its value rows in another."""
    (height, width), head = spec.slices[0].shape, rows.start // spec.head_stride
    num_heads = height // spec.head_stride
    if spec.flipped:
        return StoredSlice(name.replace("kv_b", "k_b"), (num_heads, width, len(rows)), head * width, range(width), True)
    return StoredSlice(name.replace("kv_b", "v_b"), (num_heads, len(rows), width), head * len(rows), range(len(rows)))


def _in_split_delta_net_input(name: str, heads: DeltaNetHeads, rows: range, width: int) -> StoredSlice:
    """Qwen3-Next has each key head's [q, k, v, z] together. Newer files have every head's q, k and v, and z apart."""
    count, key, values = heads.num_key_heads, heads.key_dim, heads.group * heads.value_dim
    head, offset = divmod(rows.start, 2 * (key + values))
    own = range(head * len(rows), (head + 1) * len(rows))
    if offset == 2 * key + values:
        return StoredSlice(name.replace("ssm_in", "attn_gate"), (count * values, width), 0, own)
    return StoredSlice(name.replace("ssm_in", "attn_qkv"), (count * (2 * key + values), width), count * offset, own)
