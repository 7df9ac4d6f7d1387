"""A GGUF file's metadata as the config.json of the checkpoint that it was converted from.

Where llama.cpp's converter leaves a setting out, this takes the value that llama.cpp runs the file with.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

from tokenwire._common.gguf.header import GgufHeader
from tokenwire._common.gguf.tokenizer import eos_token_ids
from tokenwire.errors import SetupError

log = logging.getLogger(__name__)

# Tensors that hold settings. They are read into the config, and are no layer's weights.
SETTING_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

_YARN_KEYS = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}

Config = dict[str, Any]


class _Settings:
    """The metadata under the architecture's name. It remembers which keys were read, so the rest can be reported."""

    def __init__(self, header: GgufHeader, architecture: str) -> None:
        self.header = header
        self._prefix = f"{architecture}."
        self.unread = {key for key in header.metadata if key.startswith(self._prefix)}

    def key(self, name: str) -> str:
        self.unread.discard(self._prefix + name)
        return self._prefix + name

    def get(self, name: str, kind: type, default: Any = None) -> Any:
        return self.header.get(self.key(name), kind, default)

    def count(self, name: str, default: int | None = None) -> int:
        value: int = self.header.require(self.key(name), int) if default is None else self.get(name, int, default)
        if value < 1:
            self.header.refuse(self.key(name), "it must be at least 1")
        return value

    def has_tensor(self, name: str) -> bool:
        return name in self.header.tensors

    def vector(self, name: str) -> list[float]:
        if not self.has_tensor(name) or self.header.tensors[name].row_bytes > 1 << 16:
            raise SetupError(f"{self.header.path} needs {name}, with a factor for each RoPE frequency")
        return [float(value) for value in self.header.tensors[name].read_vector()]


def model_config(header: GgufHeader) -> Config:
    architecture = header.require("general.architecture", str)
    if header.get("general.type", str, "model") != "model":
        header.refuse("general.type", "name the language model's own file")
    if architecture not in ARCHITECTURES:
        header.refuse("general.architecture", f"the GGUF architectures that are served are {', '.join(ARCHITECTURES)}")
    settings = _Settings(header, architecture)
    config = _common(settings)
    config |= ARCHITECTURES[architecture](settings, config)
    for key in sorted(settings.unread):
        _warn_once(f"{header.path} sets {key!a}, which is not applied")
    return config


def generation_config(header: GgufHeader) -> Config:
    values = {name: header.get(f"general.sampling.{key}", float) for key, name in _SAMPLING_KEYS.items()}
    return {name: value for name, value in values.items() if value is not None}


def _common(settings: _Settings) -> Config:
    header, num_layers = settings.header, settings.count("block_count")
    if not settings.has_tensor("token_embd.weight"):
        raise SetupError(f"{header.path} lacks token_embd.weight: the file is incomplete")
    if num_layers > len(header.tensors):
        header.refuse(settings.key("block_count"), f"the file has only {len(header.tensors)} tensors")
    for name in ("vocab_size", "pooling_type", "rope.scaling.finetuned"):  # read elsewhere, or without effect
        settings.key(name)
    types = {tensor.type for tensor in header.tensors.values()}
    return {
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": settings.count("embedding_length"),
        "num_hidden_layers": num_layers,
        "num_attention_heads": settings.count("attention.head_count"),
        "max_position_embeddings": settings.count("context_length"),
        "tie_word_embeddings": not settings.has_tensor("output.weight"),
        "is_causal": settings.get("attention.causal", bool, True),
        "eos_token_id": eos_token_ids(header),
        "dtype": "bfloat16" if "BF16" in types else "float32" if types == {"F32"} else "float16",
    }


def _decoder(settings: _Settings, config: Config, theta: float = 10_000.0, *, partial_rope: bool = False) -> Config:
    """What every family but GPT-2 has."""
    num_heads = config["num_attention_heads"]
    head_dim = settings.count("attention.key_length", config["hidden_size"] // num_heads)
    rotated = settings.count("rope.dimension_count", head_dim)
    if settings.count("attention.value_length", head_dim) != head_dim:
        settings.header.refuse(settings.key("attention.value_length"), f"it must equal the keys' {head_dim}")
    if rotated != head_dim and not partial_rope:
        settings.header.refuse(settings.key("rope.dimension_count"), f"it must equal the head size of {head_dim}")
    return {
        "head_dim": head_dim,
        "num_key_value_heads": settings.count("attention.head_count_kv", num_heads),
        "intermediate_size": settings.count("feed_forward_length"),
        "rms_norm_eps": settings.header.require(settings.key("attention.layer_norm_rms_epsilon"), float),
        "rope_parameters": {"rope_theta": settings.get("rope.freq_base", float, theta), **_rope_scaling(settings)},
    } | ({"partial_rotary_factor": rotated / head_dim} if rotated != head_dim else {})


def _rope_scaling(settings: _Settings) -> Config:
    kind = settings.get("rope.scaling.type", str, "linear")
    factor = settings.get("rope.scaling.factor", float, settings.get("rope.scale_linear", float))
    original = settings.get("rope.scaling.original_context_length", int)
    if settings.has_tensor("rope_freqs.weight"):
        # Llama 3's scaling is stored as a divisor for each frequency, which is LongRoPE with one set of factors.
        factors = settings.vector("rope_freqs.weight")
        return {"rope_type": "longrope", "short_factor": factors, "long_factor": factors, "attention_factor": 1.0}
    if kind == "longrope" or settings.has_tensor("rope_factors_long.weight"):
        return {
            "rope_type": "longrope",
            "short_factor": settings.vector("rope_factors_short.weight"),
            "long_factor": settings.vector("rope_factors_long.weight"),
            "attention_factor": settings.get("rope.scaling.attn_factor", float),
            "original_max_position_embeddings": original,
        }
    if kind == "none" or not factor:
        return {"rope_type": "default"}
    if kind == "yarn":
        tuned = {name: settings.get(f"rope.scaling.{key}", float) for key, name in _YARN_KEYS.items()}
        return {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original, **tuned}
    return {"rope_type": kind, "factor": factor}


def _experts(settings: _Settings) -> Config:
    if not settings.get("expert_count", int):
        settings.key("expert_used_count")
        return {}
    return {
        "num_local_experts": settings.count("expert_count"),
        "num_experts_per_tok": settings.count("expert_used_count"),
    }


def _llama(settings: _Settings, config: Config) -> Config:
    """Mistral and Mixtral are stored as Llama."""
    decoder, window = _decoder(settings, config), settings.get("attention.sliding_window", int)
    if (experts := _experts(settings)) or window:
        return decoder | experts | {"model_type": "mixtral" if experts else "mistral", "sliding_window": window}
    return decoder | {
        "model_type": "llama",
        "attention_bias": settings.has_tensor("blk.0.attn_output.bias"),
        "mlp_bias": settings.has_tensor("blk.0.ffn_down.bias"),
    }


def _qwen2(settings: _Settings, config: Config) -> Config:
    return _decoder(settings, config) | {"model_type": "qwen2"}


def _qwen3(settings: _Settings, config: Config) -> Config:
    bias = settings.has_tensor("blk.0.attn_output.bias")
    return _decoder(settings, config) | {"model_type": "qwen3", "attention_bias": bias}


def _qwen3_moe(settings: _Settings, config: Config) -> Config:
    own = {
        "model_type": "qwen3_moe",
        "moe_intermediate_size": settings.count("expert_feed_forward_length"),
        "norm_topk_prob": settings.get("expert_weights_norm", bool, True),
    }
    return _qwen3(settings, config) | _experts(settings) | own


def _gemma(settings: _Settings, config: Config, theta: float, period: int, layers_of_27b: int) -> Config:
    """Every `period`th layer sees the whole context."""
    decoder, num_layers = _decoder(settings, config, theta), config["num_hidden_layers"]
    pattern = settings.get("attention.sliding_window_pattern", object, period)
    if not isinstance(pattern, list):
        period = settings.count("attention.sliding_window_pattern", period)
        pattern = [(index + 1) % period for index in range(num_layers)]
    # The file does not hold the attention scale. Only the 27B models take it from the width.
    by_width = config["hidden_size"] // config["num_attention_heads"]
    return decoder | {
        "query_pre_attn_scalar": by_width if num_layers == layers_of_27b else decoder["head_dim"],
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in pattern],
        "dtype": "float32" if config["dtype"] == "float32" else "bfloat16",  # its activations overflow float16
    }


def _gemma2(settings: _Settings, config: Config) -> Config:
    return _gemma(settings, config, theta=10_000.0, period=2, layers_of_27b=46) | {
        "model_type": "gemma2",
        "sliding_window": settings.get("attention.sliding_window", int, 4096),
        "attn_logit_softcapping": settings.get("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": settings.get("final_logit_softcapping", float, 30.0),
    }


def _gemma3(settings: _Settings, config: Config) -> Config:
    gemma = _gemma(settings, config, theta=1_000_000.0, period=6, layers_of_27b=62)
    if not (window := settings.get("attention.sliding_window", int)):
        gemma["layer_types"] = ["full_attention"] * config["num_hidden_layers"]
    local = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", float, 10_000.0)}
    return gemma | {
        "model_type": "gemma3_text",
        "sliding_window": window,
        "final_logit_softcapping": settings.get("final_logit_softcapping", float),
        "rope_parameters": {"full_attention": gemma["rope_parameters"], "sliding_attention": local},
    }


def _phi3(settings: _Settings, config: Config) -> Config:
    original = settings.count("rope.scaling.original_context_length", config["max_position_embeddings"])
    return _decoder(settings, config, partial_rope=True) | {
        "model_type": "phi3",
        "sliding_window": settings.get("attention.sliding_window", int),
        "original_max_position_embeddings": original,
    }


def _gpt2(settings: _Settings, config: Config) -> Config:
    return {
        "model_type": "gpt2",
        "n_inner": settings.count("feed_forward_length"),
        "layer_norm_epsilon": settings.get("attention.layer_norm_epsilon", float),
    }


ARCHITECTURES: dict[str, Callable[[_Settings, Config], Config]] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "gpt2": _gpt2,
}
"""By `general.architecture`. Each adds its own settings to the common ones."""


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
