"""Quantized checkpoints: one file for each family of formats, and the table that finds a checkpoint's."""

import re
from collections.abc import Callable
from pathlib import Path

from tokenwire._common.checkpoint import read_json
from tokenwire._common.gguf.finding import is_gguf
from tokenwire._common.gguf.header import read_header
from tokenwire.errors import SetupError
from tokenwire_backend.weights.formats.auto_round import AutoRoundConfig
from tokenwire_backend.weights.formats.awq import AwqConfig
from tokenwire_backend.weights.formats.base import APPLIED_AT_LOAD, QuantizationConfig
from tokenwire_backend.weights.formats.compressed_tensors import CompressedTensorsConfig
from tokenwire_backend.weights.formats.fp8 import Fp8Config
from tokenwire_backend.weights.formats.gguf import GgufConfig
from tokenwire_backend.weights.formats.gptq import GptqConfig
from tokenwire_backend.weights.formats.modelopt import ModelOptConfig
from tokenwire_backend.weights.formats.mxfp4 import Mxfp4Config
from tokenwire_backend.weights.json_config import JsonConfig
from tokenwire_backend.weights.safetensors_files import tensor_names

FORMATS: dict[str, Callable[[JsonConfig], QuantizationConfig]] = {
    "fp8": Fp8Config,
    "fbgemm_fp8": Fp8Config,
    "compressed-tensors": CompressedTensorsConfig,
    "awq": AwqConfig,
    "gptq": GptqConfig,
    "auto-round": AutoRoundConfig,
    "modelopt": ModelOptConfig,
    "modelopt_fp4": ModelOptConfig,
    "modelopt_mixed": ModelOptConfig,
    "mxfp4": Mxfp4Config,
}
"""By the `quant_method` of a `quantization_config`."""

STALE_NOTE = "The config says that the model is quantized, but its weights are floats, so they load as they are"

# Older tools leave config.json alone, and write one of these.
_OWN_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_FLOAT_TENSOR = re.compile(r"(\.weight|bias|_proj|\.[kv]_scale|\.inv_freq)$")


def read_quantization(folder: Path | None, *sections: JsonConfig) -> QuantizationConfig:
    """`sections` are the parts of config.json that may hold a `quantization_config`."""
    if folder and is_gguf(folder):
        return GgufConfig(read_header(folder))
    found = _find_settings(folder, sections)
    if found is None:
        return QuantizationConfig()
    settings, method = found
    # Merging an adapter into a quantized model saves floats, and often leaves the old config beside them.
    if folder and (names := tensor_names(folder)) and all(map(_FLOAT_TENSOR.search, names)):
        quantization = QuantizationConfig()
    else:
        quantization = settings.choice("quant_method", FORMATS, method)(settings)
    if isinstance(quantization, Fp8Config) and any(each.get("expert_dtype") == "fp4" for each in (*sections, settings)):
        quantization.expect_fp4_experts()
    quantization.settings = settings.values
    return quantization


def check_quantization_flag(flag: str | None, stored: QuantizationConfig) -> None:
    """--quantization names the checkpoint's own method, or one to apply to float weights as they load."""
    if flag is None or flag in (stored.method, *stored.aliases):
        return
    if stored.layouts:
        raise SetupError(
            f"--quantization {flag} does not match this checkpoint, which is already quantized with {stored.method}: "
            "leave the flag out"
        )
    if flag not in APPLIED_AT_LOAD and not stored.settings:
        raise SetupError(
            f"--quantization {flag} is for a checkpoint that is stored so, and this one is not quantized. "
            "Float weights can be quantized as they load with --quantization int8 or fp8"
        )


def _find_settings(folder: Path | None, sections: tuple[JsonConfig, ...]) -> tuple[JsonConfig, str] | None:
    """The settings, and their method in case they name none."""
    for section in sections:
        for key in ("quantization_config", "compression_config"):
            if section.get(key):
                settings = section.section(key)
                return settings, "modelopt" if "quant_algo" in settings else ""
    for name, method in _OWN_FILES.items():
        if folder and (values := read_json(folder / name)):
            settings = JsonConfig(values, str(folder / name))
            return settings.section("quantization") if "quantization" in settings else settings, method
    return None
