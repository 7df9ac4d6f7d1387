"""FP8 as DeepSeek, Qwen, Mistral and transformers write it: a scale for each tensor, channel or block."""

from collections.abc import Sequence

from tokenwire_backend.weights.formats.base import Layout, QuantizationConfig
from tokenwire_backend.weights.formats.layouts import PER_CHANNEL, PER_TENSOR, ByteLayout, Mxfp4Layout, Nvfp4Layout
from tokenwire_backend.weights.formats.module_names import ModuleSet
from tokenwire_backend.weights.json_config import JsonConfig
from tokenwire_backend.weights.specs import MatrixKind


class Fp8Config(QuantizationConfig):
    method = "fp8"
    aliases = ("fbgemm_fp8",)

    def __init__(self, config: JsonConfig) -> None:
        config.choice("fmt", {"e4m3": None, "float8_e4m3fn": None}, "e4m3")
        # A config does not tell a scale for each tensor from one for each channel, nor what the scale is called.
        # Despite its name, `weight_scale_inv` multiplies the codes too.
        blocks = [read_block(config, "weight_block_size")] if "weight_block_size" in config else []
        self.layouts: Sequence[Layout] = [
            ByteLayout("fp8", block, name)
            for block in (*blocks, PER_TENSOR, PER_CHANNEL)
            for name in ("weight_scale_inv", "weight_scale")
        ]
        self._floats = ModuleSet(config.items("modules_to_not_convert") + config.items("ignored_layers"))
        self._experts: Layout | None = None
        if "moe_quant_algo" in config:
            config.choice("moe_quant_algo", {"NVFP4": None})
            self._store_experts_as(Nvfp4Layout("weight", "weight_scale_2", False, config.count("group_size", 16)))

    def expect_fp4_experts(self) -> None:
        """DeepSeek V4 keeps its routed experts in MXFP4, and says so outside its quantization_config."""
        if self._experts is None:
            self._store_experts_as(Mxfp4Layout("weight", "weight_scale_inv"))

    def _store_experts_as(self, layout: Layout) -> None:
        self._experts, self.layouts = layout, [*self.layouts, layout]

    def layout(self, module: str, kind: MatrixKind) -> Layout | None:
        if self._experts and ".experts." in module:
            return self._experts
        return self.layouts[0] if kind == "linear" and module not in self._floats else None


def read_block(config: JsonConfig, key: str) -> tuple[int, int]:
    rows, columns = config.numbers(key, 2)
    if rows % 1 or columns % 1:
        config.refuse(key, "it must be a list of 2 whole numbers")
    return int(rows), int(columns)
