"""The configs of the families with recurrent layers: Qwen3-Next, Qwen3.5 and Nemotron-H."""

from tokenwire._common.gguf.settings import (
    Config,
    Settings,
    decoder_config,
    grouped_routing,
    in_bfloat16,
    require_gating,
)

# A tensor that shows a Nemotron layer's kind, and that kind's letter. Any other layer is an MLP.
_NEMOTRON_LAYERS = {"ssm_in.weight": "M", "attn_output.weight": "*", "ffn_gate_inp.weight": "E"}


def qwen35(settings: Settings, config: Config) -> Config:
    num_layers, every = config["num_hidden_layers"], settings.count("full_attention_interval", 4)
    recurrent = settings.get("attention.recurrent_layers", list, [(i + 1) % every for i in range(num_layers)])
    decoder = {"partial_rotary_factor": 1.0} | decoder_config(settings, config, partial_rope=True)
    num_heads = settings.count("ssm.time_step_rank")
    return (
        decoder
        | in_bfloat16(config)
        | {
            "model_type": "qwen3_5_text",
            "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent[:num_layers]],
            "linear_conv_kernel_dim": settings.count("ssm.conv_kernel"),
            "linear_num_key_heads": settings.count("ssm.group_count"),
            "linear_num_value_heads": num_heads,
            "linear_key_head_dim": settings.count("ssm.state_size"),
            "linear_value_head_dim": settings.count("ssm.inner_size") // num_heads,
        }
    )


def qwen35_moe(settings: Settings, config: Config) -> Config:
    return qwen35(settings, config) | {
        "model_type": "qwen3_5_moe_text",
        "num_experts": settings.count("expert_count"),
        "num_experts_per_tok": settings.count("expert_used_count"),
        "moe_intermediate_size": settings.count("expert_feed_forward_length"),
        "shared_expert_intermediate_size": settings.count("expert_shared_feed_forward_length"),
    }


def qwen3_next(settings: Settings, config: Config) -> Config:
    return qwen35_moe(settings, config) | {"model_type": "qwen3_next", "norm_topk_prob": True}


def nemotron_h(settings: Settings, config: Config) -> Config:
    """The lists of sizes by layer cannot tell an MLP from experts, so the tensors do."""
    num_layers, tensors = config["num_hidden_layers"], settings.header.tensors
    letters = {i: letter for name, letter in _NEMOTRON_LAYERS.items() for i in settings.layers_with(name, num_layers)}
    widths = [
        tensors[f"blk.{index}.ffn_up.weight"].shape[0] for index in settings.layers_with("ffn_up.weight", num_layers)
    ]
    kv_heads = [count for count in settings.by_layer("attention.head_count_kv", num_layers) if count]
    settings.skip("feed_forward_length", "attention.value_length", "rope.dimension_count", "rope.freq_base")
    num_heads, eps = settings.count("ssm.time_step_rank"), settings.get("attention.layer_norm_epsilon", float)
    rms_eps = settings.get("attention.layer_norm_rms_epsilon", float)
    own = in_bfloat16(config) | {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "".join(letters.get(index, "-") for index in range(num_layers)),
        "head_dim": settings.count("attention.key_length"),
        "num_key_value_heads": settings.one_count("attention.head_count_kv", kv_heads),
        "layer_norm_epsilon": eps or rms_eps,
        "conv_kernel": settings.count("ssm.conv_kernel"),
        "mamba_num_heads": num_heads,
        "mamba_head_dim": settings.count("ssm.inner_size") // num_heads,
        "n_groups": settings.count("ssm.group_count"),
        "ssm_state_size": settings.count("ssm.state_size"),
        "use_conv_bias": bool(settings.layers_with("ssm_conv1d.bias", num_layers)),
    }
    if widths:
        own["intermediate_size"] = settings.one_count("feed_forward_length", widths)
    if not settings.get("expert_count", int):
        return own
    require_gating(settings, "sigmoid")
    return (
        own
        | grouped_routing(settings)
        | {
            "moe_shared_expert_intermediate_size": settings.count("expert_shared_feed_forward_length"),
            "moe_latent_size": settings.get("moe_latent_size", int) or None,
        }
    )
