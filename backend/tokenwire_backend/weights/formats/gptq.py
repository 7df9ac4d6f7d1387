"""GPTQ, as AutoGPTQ, GPTQModel and AutoRound write it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenwire_backend.weights.formats.base import Layout, QuantizationConfig, TensorType
from tokenwire_backend.weights.formats.layouts import SCALES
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


@dataclass(frozen=True)
class GptqLayout(Layout):
    """Everything is stored [in, out]. Codes are packed along the inputs, and zero points along the outputs."""

    bits: int = 4
    group_size: int = 128
    symmetric: bool = False
    reordered: bool = False  # activation order: the inputs of a group are not neighbours
    zero_offset: int = 1  # the first version of the format stores each zero point minus 1

    def tensors(self, height: int, width: int) -> dict[str, TensorType]:
        groups = num_groups(width, self.group_size)
        return {
            "qweight": TensorType((num_words(width, self.bits), height), (torch.int32,)),
            "scales": TensorType((groups, height), SCALES),
            "qzeros": TensorType((groups, num_words(height, self.bits)), (torch.int32,), optional=self.symmetric),
            "g_idx": TensorType((width,), (torch.int32, torch.int64), optional=not self.reordered),
        }

    def read(self, tensors: Mapping[str, Tensor], width: int, rows: slice) -> Weight:
        codes, scales = unpack_stream(tensors["qweight"].T[rows], self.bits, width), tensors["scales"].T
        zero_points = None
        if "qzeros" in tensors:
            stored = unpack_stream(tensors["qzeros"], self.bits, len(scales)).T[rows]
            zero_points = (stored + self.zero_offset) & ((1 << self.bits) - 1)
            if self.symmetric and (zero_points == 1 << (self.bits - 1)).all():
                zero_points = None
        return integer_weight(codes, self.bits, scales[rows], zero_points, self.group_size, tensors.get("g_idx"))

    @property
    def note(self) -> str | None:
        return widening_note(self.bits)

    def with_settings(self, config: JsonConfig) -> "GptqLayout":
        bits = config.count("bits", self.bits)
        if bits not in (2, 3, 4, 8):
            config.refuse("bits", "GPTQ weights must have 2, 3, 4 or 8 bits")
        return replace(
            self,
            bits=bits,
            group_size=max(config.count("group_size", self.group_size, low=-1), 0),
            symmetric=config.flag("sym", self.symmetric),
            reordered=config.flag("desc_act", self.reordered),
        )


class GptqConfig(QuantizationConfig):
    method = "gptq"
    aliases = ("gptq_marlin", "auto_gptq", "moe_wna16")

    def __init__(self, config: JsonConfig) -> None:
        version = "checkpoint_format" if "checkpoint_format" in config else "format"
        zero_offset = config.choice(version, {"gptq": 1, "gptq_v2": 0}, "gptq")
        self._default = GptqLayout(zero_offset=zero_offset).with_settings(config)
        # GPTQModel's `dynamic` maps "-:REGEX" to nothing, and "+:REGEX" to the settings that differ.
        dynamic, overrides = config.section("dynamic"), dict[str, Layout | None]()
        for key in dynamic.values:
            layout = None if key.startswith("-:") else self._default.with_settings(dynamic.section(key))
            overrides["re:" + key.removeprefix("-:").removeprefix("+:")] = layout
        self._overrides = ModuleTable(overrides.items())
        self.layouts = [self._default, *filter(None, overrides.values())]
        self._kinds = ("linear", "head") if config.flag("lm_head") else ("linear",)
        listed = config.items("modules_in_block_to_quantize")
        names = [name for step in listed for name in (step if isinstance(step, list) else [step])]
        self._targets = ModuleSet([*names, "lm_head"] if names else ["*"])

    def layout(self, module: str, kind: MatrixKind) -> Layout | None:
        return self._overrides.get(module, self._default) if kind in self._kinds and module in self._targets else None
