"""The configs of Llama and of the families that differ from it in a part or two."""

import math

from tokenwire._common.gguf.settings import (
    Config,
    Settings,
    decoder_config,
    experts_config,
    in_bfloat16,
    require_gating,
    sliding_layers,
)
from tokenwire.errors import SetupError

_LLAMA4_CHUNK = 8192  # also the context that its RoPE scaling and its queries' temperature start from
_MAVERICK_EXPERTS = 128

YES_NO_LABELS = ["yes", "no"]
"""Those of Qwen3's rerankers. The head has a row for each, and the score's logit is their difference."""


def llama(settings: Settings, config: Config) -> Config:
    """Mistral and Mixtral are stored as Llama."""
    decoder, window = decoder_config(settings, config), settings.get("attention.sliding_window", int)
    if (experts := experts_config(settings)) or window:
        return decoder | experts | {"model_type": "mixtral" if experts else "mistral", "sliding_window": window}
    return decoder | {
        "model_type": "llama",
        "attention_bias": settings.has_tensor("blk.0.attn_output.bias"),
        "mlp_bias": settings.has_tensor("blk.0.ffn_down.bias"),
    }


def qwen2(settings: Settings, config: Config) -> Config:
    return decoder_config(settings, config) | {"model_type": "qwen2"}


def qwen3(settings: Settings, config: Config) -> Config:
    own: Config = {"model_type": "qwen3", "attention_bias": settings.has_tensor("blk.0.attn_output.bias")}
    if settings.get("classifier.output_labels", list) == YES_NO_LABELS:
        own |= {"architectures": ["Qwen3ForSequenceClassification"], "id2label": {"0": "yes"}}
    return decoder_config(settings, config) | own


def qwen3_moe(settings: Settings, config: Config) -> Config:
    own = {
        "model_type": "qwen3_moe",
        "moe_intermediate_size": settings.count("expert_feed_forward_length"),
        "norm_topk_prob": settings.get("expert_weights_norm", bool, True),
    }
    return qwen3(settings, config) | experts_config(settings) | own


def phi3(settings: Settings, config: Config) -> Config:
    original = settings.count("rope.scaling.original_context_length", config["max_position_embeddings"])
    return decoder_config(settings, config, partial_rope=True) | {
        "model_type": "phi3",
        "sliding_window": settings.get("attention.sliding_window", int),
        "original_max_position_embeddings": original,
    }


def gpt2(settings: Settings, config: Config) -> Config:
    return {
        "model_type": "gpt2",
        "n_inner": settings.count("feed_forward_length"),
        "layer_norm_epsilon": settings.get("attention.layer_norm_epsilon", float),
    }


def mistral3(settings: Settings, config: Config) -> Config:
    if not (temperature := settings.get("attention.temperature_scale", float)):
        return llama(settings, config)
    decoder = decoder_config(settings, config)
    strength = settings.get("rope.scaling.yarn_log_multiplier", float)
    decoder["rope_parameters"] |= {"llama_4_scaling_beta": temperature, "mscale": 1.0, "mscale_all_dim": strength}
    window = settings.get("attention.sliding_window", int)
    return decoder | in_bfloat16(config) | {"model_type": "ministral3", "sliding_window": window}


def llama4(settings: Settings, config: Config) -> Config:
    decoder, num_layers = decoder_config(settings, config, theta=500_000.0), config["num_hidden_layers"]
    if settings.has_tensor("rope_freqs.weight"):
        decoder["rope_parameters"] = _llama3_scaling(settings, decoder["rope_parameters"]["rope_theta"])
    chunk = settings.get("attention.sliding_window", int, _LLAMA4_CHUNK)
    has_rope = settings.get("attention.rope_pattern", list, [not chunk or (i + 1) % 4 for i in range(num_layers)])
    return (
        decoder
        | in_bfloat16(config)
        | {
            "model_type": "llama4_text",
            "num_local_experts": settings.count("expert_count"),
            "num_experts_per_tok": settings.count("expert_used_count"),
            "intermediate_size": settings.count("expert_feed_forward_length"),
            "intermediate_size_mlp": decoder["intermediate_size"],
            "interleave_moe_layer_step": settings.count("interleave_moe_layer_step"),
            "no_rope_layers": [int(bool(each)) for each in has_rope],
            "attention_chunk_size": chunk,
            "use_qk_norm": settings.count("expert_count") != _MAVERICK_EXPERTS,  # the file does not say
            "attn_temperature_tuning": True,
            "attn_scale": 0.1,
            "floor_scale": _LLAMA4_CHUNK,
        }
    )


def _llama3_scaling(settings: Settings, theta: float) -> Config:
    """The published settings that give the file's divisor for each frequency."""
    divisors = settings.vector("rope_freqs.weight")
    factor = max(divisors)
    turns = [_LLAMA4_CHUNK / math.tau * max(theta, 1.0) ** (-i / len(divisors)) for i in range(len(divisors))]
    for high in (4.0, 1.0):
        kept = [1.0 if each >= high else 0.0 if each <= 1 else (each - 1) / (high - 1) for each in turns]
        pairs = zip(divisors, kept, strict=True)
        if all(math.isclose(divisor * (1 - own + own * factor), factor, rel_tol=1e-4) for divisor, own in pairs):
            return {
                "rope_type": "llama3",
                "rope_theta": theta,
                "factor": factor,
                "low_freq_factor": 1.0,
                "high_freq_factor": high,
                "original_max_position_embeddings": _LLAMA4_CHUNK,
            }
    raise SetupError(f"rope_freqs.weight in {settings.header.path} is not the RoPE scaling of a published Llama 4")


def gpt_oss(settings: Settings, config: Config) -> Config:
    decoder = decoder_config(settings, config, theta=150_000.0)
    rope = decoder["rope_parameters"]
    if rope["rope_type"] == "yarn" and rope["truncate"] is None:  # the first files do not say
        rope["truncate"] = False
    return (
        decoder
        | experts_config(settings)
        | in_bfloat16(config)
        | {
            "model_type": "gpt_oss",
            "intermediate_size": settings.count("expert_feed_forward_length"),
            "sliding_window": settings.count("attention.sliding_window"),
            "layer_types": sliding_layers(settings, config["num_hidden_layers"], period=2),
        }
    )


def minimax_m2(settings: Settings, config: Config) -> Config:
    require_gating(settings, "sigmoid")
    settings.skip("expert_feed_forward_length")  # it repeats feed_forward_length
    decoder = decoder_config(settings, config, partial_rope=True)
    return decoder | experts_config(settings) | in_bfloat16(config) | {"model_type": "minimax_m2"}
