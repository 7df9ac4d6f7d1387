"""A GGUF file's metadata as the config.json of the checkpoint that it was converted from.

Where llama.cpp's converter leaves a setting out, this takes the value that llama.cpp runs the file with.
"""

import functools
import logging
from collections.abc import Callable

from tokenwire._common.gguf import decoders, deepseek, encoders, gemma, recurrent
from tokenwire._common.gguf.header import GgufHeader
from tokenwire._common.gguf.settings import Config, Settings
from tokenwire._common.gguf.tokenizer import eos_token_ids
from tokenwire.errors import SetupError

log = logging.getLogger(__name__)

# Tensors that hold settings. They are read into the config, and are no layer's weights.
SETTING_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}

ARCHITECTURES: dict[str, Callable[[Settings, Config], Config]] = {
    "llama": decoders.llama,
    "llama4": decoders.llama4,
    "mistral3": decoders.mistral3,
    "qwen2": decoders.qwen2,
    "qwen2vl": decoders.qwen2,
    "qwen3": decoders.qwen3,
    "qwen3vl": decoders.qwen3,
    "qwen3moe": decoders.qwen3_moe,
    "qwen3vlmoe": decoders.qwen3_moe,
    "qwen3next": recurrent.qwen3_next,
    "qwen35": recurrent.qwen35,
    "qwen35moe": recurrent.qwen35_moe,
    "nemotron_h": recurrent.nemotron_h,
    "nemotron_h_moe": recurrent.nemotron_h,
    "deepseek2": deepseek.deepseek2,
    "deepseek32": deepseek.deepseek32,
    "deepseek4": deepseek.deepseek4,
    "glm4moe": deepseek.glm4_moe,
    "glm-dsa": deepseek.glm_dsa,
    "minimax-m2": decoders.minimax_m2,
    "gpt-oss": decoders.gpt_oss,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "phi3": decoders.phi3,
    "gpt2": decoders.gpt2,
    "bert": encoders.bert,
    "modern-bert": encoders.modern_bert,
}
"""By `general.architecture`. Each adds its own settings to the common ones."""


def model_config(header: GgufHeader) -> Config:
    architecture = header.require("general.architecture", str)
    if header.get("general.type", str, "model") != "model":
        header.refuse("general.type", "name the language model's own file")
    if architecture not in ARCHITECTURES:
        header.refuse("general.architecture", f"the GGUF architectures that are served are {', '.join(ARCHITECTURES)}")
    settings = Settings(header, architecture)
    config = _common(settings)
    config |= ARCHITECTURES[architecture](settings, config)
    for key in sorted(settings.unread):
        _warn_once(f"{header.path} sets {key!a}, which is not applied")
    return config


def generation_config(header: GgufHeader) -> Config:
    values = {name: header.get(f"general.sampling.{key}", float) for key, name in _SAMPLING_KEYS.items()}
    return {name: value for name, value in values.items() if value is not None}


def num_own_layers(header: GgufHeader) -> int:
    """Layers that draft further tokens may follow these."""
    architecture = header.require("general.architecture", str)
    num_blocks: int = header.require(f"{architecture}.block_count", int)
    key = f"{architecture}.nextn_predict_layers"
    num_drafting: int = header.get(key, int, 0)
    if not 0 <= num_drafting < num_blocks:
        header.refuse(key, f"the file has only {num_blocks} layers")
    if architecture == "deepseek4" and f"blk.{num_blocks - num_drafting}.nextn.eh_proj.weight" not in header.tensors:
        return num_blocks  # its first files set the key, and neither hold nor count such a layer
    return num_blocks - num_drafting


def _common(settings: Settings) -> Config:
    header, num_layers = settings.header, settings.count("block_count")
    if not settings.has_tensor("token_embd.weight"):
        raise SetupError(f"{header.path} lacks token_embd.weight: the file is incomplete")
    if num_layers > len(header.tensors):
        header.refuse(settings.key("block_count"), f"the file has only {len(header.tensors)} tensors")
    settings.skip("vocab_size", "pooling_type", "nextn_predict_layers")  # read elsewhere
    settings.skip("rope.scaling.finetuned")  # without effect
    settings.skip("rope.dimension_sections", "n_deepstack_layers")  # only for images
    types = {tensor.type for tensor in header.tensors.values()}
    return {
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": settings.count("embedding_length"),
        "num_hidden_layers": num_own_layers(header),
        "num_attention_heads": settings.count("attention.head_count"),
        "max_position_embeddings": settings.count("context_length"),
        "tie_word_embeddings": not settings.has_tensor("output.weight"),
        "is_causal": settings.get("attention.causal", bool, True),
        "eos_token_id": eos_token_ids(header),
        "dtype": "bfloat16" if "BF16" in types else "float32" if types == {"F32"} else "float16",
    }


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
