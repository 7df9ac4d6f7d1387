"""NVIDIA ModelOpt's checkpoints: one algorithm for the model, or one for each layer."""

from dataclasses import replace

from tokenwire_backend.weights.formats.base import Layout, QuantizationConfig
from tokenwire_backend.weights.formats.layouts import (
    EXPONENTS,
    PER_CHANNEL,
    PER_TENSOR,
    ByteLayout,
    Mxfp4Layout,
    Nvfp4Layout,
)
from tokenwire_backend.weights.formats.module_names import ModuleSet, ModuleTable
from tokenwire_backend.weights.json_config import JsonConfig
from tokenwire_backend.weights.specs import MatrixKind

_NVFP4 = Nvfp4Layout("weight", "weight_scale_2", global_divides=False)
_ALGORITHMS: dict[str, Layout] = {
    "FP8": ByteLayout("fp8", PER_TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": ByteLayout("fp8", PER_CHANNEL),
    "FP8_PB_WO": ByteLayout("fp8", (128, 128)),
    "fp8_pb_wo": ByteLayout("fp8", (128, 128)),
    "MXFP8": ByteLayout("fp8", (1, 32), scale_dtypes=EXPONENTS),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "MXFP4": Mxfp4Layout("weight"),
    "W4A16_MXFP4": Mxfp4Layout("weight"),
}


class ModelOptConfig(QuantizationConfig):
    method = "modelopt"
    aliases = ("modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed")
    unused = rf"{QuantizationConfig.unused}|\.([kv]_bias|q_scale|prob_scale)$"

    def __init__(self, config: JsonConfig) -> None:
        mixed = config.get("quant_algo") == "MIXED_PRECISION"
        # With no algorithm, only the cache is quantized.
        self._default = _read_layout(config) if "quant_algo" in config and not mixed else None
        layers = config.section("quantized_layers")
        by_module = {name: _read_layout(layers.section(name)) for name in layers.values}
        if mixed and not by_module:
            config.refuse("quantized_layers", "MIXED_PRECISION must list each layer's algorithm")
        self._by_module = ModuleTable[Layout | None](by_module.items())
        self.layouts = list(dict.fromkeys(filter(None, [self._default, *by_module.values()])))
        self._floats = ModuleSet(config.items("exclude_modules") + config.items("ignore"))

    def layout(self, module: str, kind: MatrixKind) -> Layout | None:
        if module in self._floats:
            return None
        return self._by_module.get(module, self._default if kind == "linear" else None)


def _read_layout(config: JsonConfig) -> Layout:
    layout = config.choice("quant_algo", _ALGORITHMS)
    return replace(_NVFP4, group_size=config.count("group_size", 16)) if layout is _NVFP4 else layout
