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
from tokenwire_backend.models.bert import Bert, DistilBert, MPNet, Roberta
from tokenwire_backend.models.classifier import decoder_classifier, is_classifier
from tokenwire_backend.models.config import ModelConfig
from tokenwire_backend.models.deepseek import DeepseekV2, DeepseekV3, DeepseekV32
from tokenwire_backend.models.deepseek_v4 import DeepseekV4
from tokenwire_backend.models.gemma import Gemma2, Gemma3
from tokenwire_backend.models.gemma4 import Gemma4
from tokenwire_backend.models.glm import Glm4Moe, GlmMoeDsa
from tokenwire_backend.models.gpt2 import GPT2
from tokenwire_backend.models.gpt_oss import GptOss
from tokenwire_backend.models.llama import Llama
from tokenwire_backend.models.llama4 import Llama4
from tokenwire_backend.models.minimax import MiniMaxM2
from tokenwire_backend.models.mistral import Ministral3, Mistral, Mixtral
from tokenwire_backend.models.modernbert import ModernBert
from tokenwire_backend.models.nemotron_h import NemotronH
from tokenwire_backend.models.overrides import override_config
from tokenwire_backend.models.phi3 import Phi3
from tokenwire_backend.models.qwen import MiMo, Qwen2, Qwen2VL, Qwen3, Qwen3Moe, Qwen3VL, Qwen3VLMoe
from tokenwire_backend.models.qwen_next import Qwen3_5, Qwen3_5Moe, Qwen3Next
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
    "idefics3": Llama,
    "mistral3": Ministral3,
    "ministral3": Ministral3,
    "mimo": MiMo,
    "qwen2_vl": Qwen2VL,
    "qwen2_5_vl": Qwen2VL,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VLMoe,
    "qwen3_next": Qwen3Next,
    "qwen3_5": Qwen3_5,
    "qwen3_5_text": Qwen3_5,
    "qwen3_5_moe": Qwen3_5Moe,
    "qwen3_5_moe_text": Qwen3_5Moe,
    "deepseek_v2": DeepseekV2,
    "deepseek_v3": DeepseekV3,
    "deepseek_v32": DeepseekV32,
    "deepseek_v4": DeepseekV4,
    "kimi_k2": DeepseekV3,
    "kimi_k25": DeepseekV3,
    "glm4_moe": Glm4Moe,
    "glm4_moe_lite": DeepseekV3,
    "glm_moe_dsa": GlmMoeDsa,
    "minimax_m2": MiniMaxM2,
    "nemotron_h": NemotronH,
    "gpt_oss": GptOss,
    "gemma4": Gemma4,
    "gemma4_text": Gemma4,
    "llama4": Llama4,
    "llama4_text": Llama4,
    "bert": Bert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
    "mpnet": MPNet,
    "distilbert": DistilBert,
    "modernbert": ModernBert,
}
_DECODER_CLASSES = "ForCausalLM|LMHeadModel|(Text)?Model|ForConditionalGeneration|(Text)?ForSequenceClassification"
_ENCODER_CLASSES = "Model|ForMaskedLM|ForPreTraining|ForSequenceClassification"
_CLASS_STEMS = {"kimi_k2": "deepseekv3", "xlm-roberta": "xlmroberta"}  # where a model's class is not named for its type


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


def build_model(config: ModelConfig, rank: int = 0, num_ranks: int = 1, *, whole_experts: bool = False) -> CausalLM:
    """One rank's layers, with no weights yet."""
    scope = Scope("", rank, num_ranks, whole_experts)
    model = ARCHITECTURES[config.model_type](config, scope)
    if is_classifier(config) and not model.is_encoder:
        model.add_classifier(decoder_classifier(config, scope))
    return model


def _check_architecture(config: JsonConfig) -> None:
    model_type, class_names = str(config.get("model_type", "")), [str(name) for name in config.items("architectures")]
    stem = _CLASS_STEMS.get(model_type, model_type.removesuffix("_text").replace("_", ""))
    kinds = _ENCODER_CLASSES if ARCHITECTURES.get(model_type, CausalLM).is_encoder else _DECODER_CLASSES
    is_served = any(re.fullmatch(f"{re.escape(stem)}({kinds})", name.replace("_", ""), re.I) for name in class_names)
    if model_type not in ARCHITECTURES or (class_names and not is_served):
        raise SetupError(
            f"{config.source} describes {', '.join(class_names) or 'a model'} (model_type {model_type!r}), which is "
            f"not supported. The supported model types are {', '.join(ARCHITECTURES)}"
        )
