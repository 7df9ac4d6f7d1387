"""AWQ, in the GEMM layout that AutoAWQ and AutoRound write."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenwire_backend.weights.formats.base import Layout, QuantizationConfig, TensorType
from tokenwire_backend.weights.formats.layouts import SCALES
from tokenwire_backend.weights.formats.module_names import ModuleSet
from tokenwire_backend.weights.formats.packing import integer_weight, num_groups, num_words, unpack_stream
from tokenwire_backend.weights.json_config import JsonConfig
from tokenwire_backend.weights.specs import MatrixKind
from tokenwire_kernels.weight import Weight


@dataclass(frozen=True)
class AwqLayout(Layout):
    """Everything is stored [in, out]. Codes and zero points have 4 bits, and are packed along the outputs."""

    group_size: int

    def tensors(self, height: int, width: int) -> dict[str, TensorType]:
        groups, words = num_groups(width, self.group_size), num_words(height, 4)
        return {
            "qweight": TensorType((width, words), (torch.int32,)),
            "scales": TensorType((groups, height), SCALES),
            "qzeros": TensorType((groups, words), (torch.int32,)),
        }

    def read(self, tensors: Mapping[str, Tensor], width: int, rows: slice) -> Weight:
        codes, zero_points = _unpack_rows(tensors["qweight"], rows), _unpack_rows(tensors["qzeros"], rows)
        return integer_weight(codes, 4, tensors["scales"].T[rows], zero_points, self.group_size)


class AwqConfig(QuantizationConfig):
    method = "awq"
    aliases = ("awq_marlin", "auto_awq", "moe_wna16")

    def __init__(self, config: JsonConfig) -> None:
        config.choice("version", {"gemm": None, "GEMM": None}, "gemm")
        if config.get("backend") == "llm-awq":
            config.refuse("backend", "only AutoAWQ's GEMM layout is supported")
        self.layouts = [read_awq_layout(config)]
        self._floats = ModuleSet(config.items("modules_to_not_convert"))

    def layout(self, module: str, kind: MatrixKind) -> Layout | None:
        return self.layouts[0] if kind == "linear" and module not in self._floats else None


def read_awq_layout(config: JsonConfig) -> AwqLayout:
    # AutoAWQ's own quant_config.json has the second name of each.
    bits, size = ("w_bit", "q_group_size") if "w_bit" in config else ("bits", "group_size")
    if config.count(bits, 4) != 4:
        config.refuse(bits, "AWQ weights must have 4 bits")
    return AwqLayout(max(config.count(size, 128, low=-1), 0))


def _unpack_rows(packed: Tensor, rows: slice) -> Tensor:
    """[in, words] to [rows, in]. A word holds eight outputs in the order 0, 2, 4, 6, 1, 3, 5, 7."""
    first = rows.start // 8
    words = packed[:, first : -(-rows.stop // 8)].T
    nibbles = unpack_stream(words, 4, 8 * len(packed)).view(len(words), len(packed), 2, 4)
    codes = nibbles.permute(0, 3, 2, 1).reshape(-1, len(packed))
    return codes[rows.start - 8 * first : rows.stop - 8 * first : rows.step]
