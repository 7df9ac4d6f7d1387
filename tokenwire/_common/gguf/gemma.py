"""The configs of Gemma 2, 3 and 4."""

from tokenwire._common.gguf.settings import Config, Settings, decoder_config, in_bfloat16, norm_eps, sliding_layers
from tokenwire.errors import SetupError


def _gemma(settings: Settings, config: Config, theta: float, period: int, layers_of_27b: int) -> Config:
    decoder, num_layers = decoder_config(settings, config, theta), config["num_hidden_layers"]
    # The file does not hold the attention scale. Only the 27B models take it from the width.
    by_width = config["hidden_size"] // config["num_attention_heads"]
    return (
        decoder
        | in_bfloat16(config)
        | {
            "query_pre_attn_scalar": by_width if num_layers == layers_of_27b else decoder["head_dim"],
            "layer_types": sliding_layers(settings, num_layers, period),
        }
    )


def gemma2(settings: Settings, config: Config) -> Config:
    return _gemma(settings, config, theta=10_000.0, period=2, layers_of_27b=46) | {
        "model_type": "gemma2",
        "sliding_window": settings.get("attention.sliding_window", int, 4096),
        "attn_logit_softcapping": settings.get("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": settings.get("final_logit_softcapping", float, 30.0),
    }


def gemma3(settings: Settings, config: Config) -> Config:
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


def gemma4(settings: Settings, config: Config) -> Config:
    num_layers = config["num_hidden_layers"]
    kinds = sliding_layers(settings, num_layers, period=6)
    kv_heads = list(zip(settings.by_layer("attention.head_count_kv", num_layers), kinds, strict=False))
    local_heads, global_heads = (
        settings.one_count("attention.head_count_kv", [count for count, kind in kv_heads if kind == wanted])
        for wanted in ("sliding_attention", "full_attention")
    )
    head_dim, global_head_dim = settings.count("attention.key_length_swa"), settings.count("attention.key_length")
    for suffix, size in (("_swa", head_dim), ("", global_head_dim)):
        for name in (f"attention.value_length{suffix}", f"rope.dimension_count{suffix}"):
            if settings.count(name, size) != size:
                settings.header.refuse(settings.key(name), f"it must equal the head size of {size}")
    widths, first_global = settings.by_layer("feed_forward_length", num_layers), kinds.index("full_attention")
    has_values = any(settings.has_tensor(f"blk.{first_global}.attn_{name}.weight") for name in ("v", "qkv"))
    experts = {
        "num_experts": settings.get("expert_count", int),
        "top_k_experts": settings.get("expert_used_count", int),
        "moe_intermediate_size": settings.get("expert_feed_forward_length", int),
    }
    local_rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", float, 10_000.0)}
    return (
        experts
        | in_bfloat16(config)
        | {
            "model_type": "gemma4_text",
            "head_dim": head_dim,
            "global_head_dim": global_head_dim,
            "num_key_value_heads": local_heads,
            "num_global_key_value_heads": global_heads,
            "attention_k_eq_v": not has_values,
            "layer_types": kinds,
            "sliding_window": settings.count("attention.sliding_window"),
            "num_kv_shared_layers": settings.get("attention.shared_kv_layers", int, 0),
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] == 2 * widths[0],
            "enable_moe_block": bool(experts["num_experts"]),
            "hidden_size_per_layer_input": settings.get("embedding_length_per_layer_input", int, 0),
            "vocab_size_per_layer_input": config["vocab_size"],
            "rms_norm_eps": norm_eps(settings),
            "final_logit_softcapping": settings.get("final_logit_softcapping", float),
            "rope_parameters": {"full_attention": _proportional_rope(settings), "sliding_attention": local_rope},
        }
    )


def _proportional_rope(settings: Settings) -> Config:
    """The file stops the frequencies that do not turn with a huge divisor."""
    divisors = settings.vector("rope_freqs.weight")
    turning = divisors.count(1.0)
    if not turning or any(divisor < 1e20 for divisor in divisors[turning:]):
        raise SetupError(f"rope_freqs.weight in {settings.header.path} must keep some frequencies and stop the rest")
    return {
        "rope_type": "proportional",
        "rope_theta": settings.get("rope.freq_base", float, 1_000_000.0),
        "partial_rotary_factor": turning / len(divisors),
    }
