"""The architectures, by the `model_type` in config.json."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenwire._common.checkpoint import read_config_json
from tokenwire._common.gguf.finding import is_gguf
from tokenwire.errors import SetupError
from tokenwire_backend.layers import Scope
from tokenwire_backend.models.base import CausalLM
from tokenwire_backend.models.config import ModelConfig
from tokenwire_backend.models.gemma import Gemma2, Gemma3
from tokenwire_backend.models.gpt2 import GPT2
from tokenwire_backend.models.llama import Llama
from tokenwire_backend.models.mistral import Mistral, Mixtral
from tokenwire_backend.models.overrides import override_config
from tokenwire_backend.models.phi3 import Phi3
from tokenwire_backend.models.qwen import Qwen2, Qwen3, Qwen3Moe
from tokenwire_backend.weights.json_config import JsonConfig

ARCHITECTURES: dict[str, type[CausalLM]] = {
    "llama": Llama,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "phi3": Phi3,
    "gpt2": GPT2,
}


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelConfig:
    """Reads config.json, and refuses a model or a setting that cannot be served. It needs no weights."""
    path = folder if is_gguf(folder) else folder / "config.json"
    if not path.exists():
        hint = (
            "it is a LoRA adapter, so serve its base model with --lora-modules NAME=PATH"
            if (folder / "adapter_config.json").exists()
            else "name a folder that holds a Hugging Face checkpoint, or a GGUF model as FILE.gguf or REPO:Q4_K_M"
        )
        raise SetupError(f"{folder} has no config.json: {hint}")
    values, source = read_config_json(folder), str(path)
    if overrides:
        values, source = override_config(values, overrides), f"{path} with --hf-overrides"
    _check_architecture(JsonConfig(values, source))
    config = ModelConfig(values, source, folder)
    build_model(config)  # reads every setting that the architecture uses
    config.refuse_unread()
    return config


def build_model(config: ModelConfig, rank: int = 0, num_ranks: int = 1) -> CausalLM:
    """One rank's layers, with no weights yet."""
    return ARCHITECTURES[config.model_type](config, Scope("", rank, num_ranks))


def _check_architecture(config: JsonConfig) -> None:
    model_type, class_names = str(config.get("model_type", "")), [str(name) for name in config.items("architectures")]
    stem = model_type.removesuffix("_text").replace("_", "")
    decoder = re.compile(rf"{re.escape(stem)}(ForCausalLM|LMHeadModel|(Text)?Model|ForConditionalGeneration)", re.I)
    if model_type not in ARCHITECTURES or (class_names and not any(map(decoder.fullmatch, class_names))):
        raise SetupError(
            f"{config.source} describes {', '.join(class_names) or 'a model'} (model_type {model_type!r}), which is "
            f"not supported. The supported decoders have the model types {', '.join(ARCHITECTURES)}"
        )
