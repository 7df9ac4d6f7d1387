"""GGUF: which of a file's tensors holds each of the model's weights, and in which type."""

import re

import gguf

from tokenwire._common.gguf.header import GgufHeader, GgufTensor
from tokenwire.errors import SetupError
from tokenwire_backend.weights.formats.base import Layout, QuantizationConfig
from tokenwire_backend.weights.formats.ggml_blocks import GgmlLayout, is_readable
from tokenwire_backend.weights.specs import MatrixKind, MatrixSpec

FLOAT_TYPES = ("F32", "F16", "BF16")

_MIXTRAL_PARTS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
# Converters may store these in one tensor, one below the other.
_FUSED = {r"attn_[qkv]\b": "attn_qkv", r"ffn_(gate|up)_exps": "ffn_gate_up_exps"}


class GgufConfig(QuantizationConfig):
    method = "gguf"

    def __init__(self, header: GgufHeader) -> None:
        self.path = header.path
        self.tensors = header.tensors
        self.architecture: str = header.require("general.architecture", str)
        [known] = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        self._names = gguf.get_tensor_name_map(known, header.require(f"{self.architecture}.block_count", int))
        by_type = {tensor.type: tensor for tensor in self.tensors.values() if tensor.type not in FLOAT_TYPES}
        for type, tensor in by_type.items():
            if not is_readable(type):
                raise SetupError(f"{tensor.name} in {tensor.path} has the type {type}, which cannot be dequantized")
        self.layouts = [GgmlLayout(type) for type in by_type]

    def layout(self, module: str, kind: MatrixKind) -> Layout | None:
        tensor = self.find(f"{module}.weight")
        return None if tensor is None or tensor.type in FLOAT_TYPES else GgmlLayout(tensor.type)

    def expected_layouts(self, spec: MatrixSpec) -> list[Layout | None]:
        for each in spec.slices:  # blocks can be counted only in a row of the stored width
            if (tensor := self.find(f"{each.module.format(0)}.weight")) and tensor.shape[-1] != each.shape[1]:
                raise SetupError(
                    f"{tensor.name} in {tensor.path} has {tensor.shape[-1]} inputs, but the metadata implies "
                    f"{each.shape[1]}"
                )
        return super().expected_layouts(spec)

    def stored_name(self, name: str) -> str:
        """What GGUF calls a weight or a bias. An expert's is its whole stack."""
        module, _, suffix = name.rpartition(".")
        if expert := re.fullmatch(r"(layers\.\d+)\.\w+\.experts\.\d+\.(\w+)", module):
            module = f"{expert[1]}.mlp.experts.{_MIXTRAL_PARTS.get(expert[2], expert[2])}"
        spellings = (self._names.get_name(prefix + module) for prefix in ("model.", "transformer.", ""))
        return f"{next(filter(None, spellings), module)}.{suffix}"

    def find(self, name: str) -> GgufTensor | None:
        """The tensor that holds a weight or a bias, by itself or with others."""
        stored = self.stored_name(name)
        names = [stored, *(re.sub(pattern, fused, stored) for pattern, fused in _FUSED.items())]
        if expert := re.search(r"\.experts\.(\d+)\.", name):  # Mixtral's first files store each expert apart
            names.append(stored.replace("_exps", f".{expert[1]}"))
        return next((self.tensors[each] for each in names if each in self.tensors), None)
