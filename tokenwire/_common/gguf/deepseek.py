"""The configs of the families with DeepSeek's experts: DeepSeek V2 to V4, Kimi K2 and GLM."""

from tokenwire._common.gguf.settings import (
    Config,
    Settings,
    decoder_config,
    grouped_routing,
    in_bfloat16,
    norm_eps,
    require_gating,
    rope_scaling,
)

_PUBLISHED_GROUPS = {(5120, 160): (8, 3), (7168, 256): (8, 4)}
"""Of V2 and of V3, by their widths and their experts. Most of their files are from before groups were recorded."""


def deepseek2(settings: Settings, config: Config) -> Config:
    """V3's routing, which Kimi K2 and GLM-4.7-Flash have too, shows in the router's bias."""
    shared = _latent_attention(settings, config) | _experts(settings, config)
    if settings.layers_with("exp_probs_b.bias", config["num_hidden_layers"]):
        require_gating(settings, "sigmoid")
        return shared | {"model_type": "deepseek_v3"}
    require_gating(settings, "softmax")
    method = "group_limited_greedy" if shared["n_group"] > 1 else "greedy"
    return shared | {"model_type": "deepseek_v2", "topk_method": method}


def deepseek32(settings: Settings, config: Config) -> Config:
    return deepseek2(settings, config) | _indexer(settings) | {"model_type": "deepseek_v32"}


def deepseek4(settings: Settings, config: Config) -> Config:
    require_gating(settings, "sqrtsoftplus")
    settings.skip("attention.value_length", "embedding_length_out")  # these repeat other keys
    num_layers = config["num_hidden_layers"]
    return in_bfloat16(config) | {
        "model_type": "deepseek_v4",
        "rms_norm_eps": norm_eps(settings),
        "num_key_value_heads": settings.count("attention.head_count_kv", 1),
        "head_dim": settings.count("attention.key_length"),
        "q_lora_rank": settings.count("attention.q_lora_rank"),
        "o_groups": settings.count("attention.output_group_count"),
        "o_lora_rank": settings.count("attention.output_lora_rank"),
        "sliding_window": settings.count("attention.sliding_window"),
        "compress_ratios": settings.by_layer("attention.compress_ratios", num_layers),
        "qk_rope_head_dim": settings.count("rope.dimension_count"),
        "rope_theta": settings.get("rope.freq_base", float),
        "compress_rope_theta": settings.get("attention.compress_rope_freq_base", float),
        "rope_scaling": {key: value for key, value in rope_scaling(settings).items() if value is not None},
        "hc_mult": settings.count("hyper_connection.count"),
        "hc_sinkhorn_iters": settings.count("hyper_connection.sinkhorn_iterations"),
        "hc_eps": settings.get("hyper_connection.epsilon", float),
        "num_hash_layers": settings.get("hash_layer_count", int),
        "swiglu_limit": _swiglu_limit(settings, num_layers),
        **{key: value for key, value in grouped_routing(settings).items() if not key.endswith("_group")},
        **_indexer(settings),
    }


def glm_dsa(settings: Settings, config: Config) -> Config:
    num_layers = config["num_hidden_layers"]
    stored = settings.layers_with("indexer.attn_k.weight", num_layers)
    wanted = settings.by_layer("attention.indexer.types", num_layers, default=True)
    kinds = ["full" if wanted[index] and index in stored else "shared" for index in range(num_layers)]
    return deepseek32(settings, config) | {"model_type": "glm_moe_dsa", "indexer_types": kinds}


def glm4_moe(settings: Settings, config: Config) -> Config:
    require_gating(settings, "sigmoid")
    decoder = {"partial_rotary_factor": 1.0} | decoder_config(settings, config, partial_rope=True)
    return (
        decoder
        | _experts(settings, config)
        | {
            "model_type": "glm4_moe",
            "use_qk_norm": settings.has_tensor("blk.0.attn_q_norm.weight"),
            "attention_bias": any(settings.has_tensor(f"blk.0.attn_{name}.bias") for name in ("q", "qkv")),
        }
    )


def _experts(settings: Settings, config: Config) -> Config:
    groups = _PUBLISHED_GROUPS.get((config["hidden_size"], settings.count("expert_count")), (1, 1))
    dense = {"first_k_dense_replace": settings.get("leading_dense_block_count", int, 0)}
    return grouped_routing(settings, groups) | dense | in_bfloat16(config)


def _indexer(settings: Settings) -> Config:
    return {
        "index_n_heads": settings.count("attention.indexer.head_count"),
        "index_head_dim": settings.count("attention.indexer.key_length"),
        "index_topk": settings.count("attention.indexer.top_k"),
    }


def _swiglu_limit(settings: Settings, num_layers: int) -> object:
    """It is stored for the routed and for the shared experts, each once or for every layer."""
    stored = (settings.get(f"swiglu_clamp_{kind}", object, []) for kind in ("exp", "shexp"))
    limits = {limit for each in stored for limit in (each[:num_layers] if isinstance(each, list) else [each])}
    if len(limits) != 1:
        settings.header.refuse(settings.key("swiglu_clamp_exp"), "it must give all experts one limit")
    return limits.pop()


def _latent_attention(settings: Settings, config: Config) -> Config:
    """Newer files describe the cache as one head, and keep the model's own sizes under other keys."""
    settings.skip("attention.head_count_kv")
    key_dim, value_dim = (
        settings.count(f"attention.{name}_length_mla", settings.count(f"attention.{name}_length"))
        for name in ("key", "value")
    )
    rope_dim = settings.count("rope.dimension_count")
    rope = {"rope_theta": settings.get("rope.freq_base", float, 10_000.0), **rope_scaling(settings)}
    if (tenth := settings.get("rope.scaling.yarn_log_multiplier", float)) and rope["rope_type"] == "yarn":
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * tenth, 6))  # equal in published models
    return {
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": settings.get("attention.q_lora_rank", int, 0),
        "kv_lora_rank": settings.count("attention.kv_lora_rank"),
        "qk_nope_head_dim": key_dim - rope_dim,
        "qk_rope_head_dim": rope_dim,
        "v_head_dim": value_dim,
        "intermediate_size": settings.count("feed_forward_length"),
        "rms_norm_eps": norm_eps(settings),
        "rope_parameters": rope,
    }
