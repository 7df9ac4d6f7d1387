"""Published configs: which are served, and that each kind agrees with transformers when it is shrunk.

Shrinking changes sizes alone. The layer pattern, the options, the config's spelling and any vision tower stay.
"""

import json

import pytest
import torch
from torch.testing import assert_close

from tests.support import shared_data
from tests.support.stepping import Stepper, some_tokens
from tests.support.tiny import WINDOW, randomize
from tokenwire.errors import SetupError
from tokenwire_backend.models.registry import read_config

SIZES = {
    "vocab_size": 300,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp"), 48),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "moe_latent_size"), 24),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 32),
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "index_topk", "chunk_size"), WINDOW),
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "qk_head_dim": 32,
    "v_head_dim": 16,
    "index_head_dim": 32,
    "rotary_dim": 16,
    "global_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "mamba_num_heads": 16,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "moe_shared_expert_intermediate_size": 40,
}
VISION = {
    **dict.fromkeys(("depth", "num_hidden_layers", "vt_num_hidden_layers"), 1),
    **dict.fromkeys(
        ("hidden_size", "intermediate_size", "vt_hidden_size", "vt_intermediate_size", "mm_hidden_size"), 64
    ),
    **dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim", "text_hidden_size"), 64),
    **dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads", "vt_num_attention_heads"), 2),
    "out_hidden_size": 64,
    "deepstack_visual_indexes": [0],
    "position_embedding_size": 16,
}
NUM_LAYERS = 8
BY_LAYER = ("layer_types", "mlp_layer_types", "indexer_types", "attn_type_list", "layers_block_type")
KINDS = [
    *("HuggingFaceTB--SmolVLM-256M-Instruct", "mistralai--Devstral-Small-2-24B-Instruct", "google--gemma-3-27b-it"),
    *("Qwen--Qwen2.5-VL-7B-Instruct", "Qwen--Qwen3-VL-2B-Instruct", "Qwen--Qwen3-VL-30B-A3B-Instruct"),
    *("Qwen--Qwen3-Next-80B-A3B", "Qwen--Qwen3.5-35B-A3B", "nvidia--Qwen3.6-27B-NVFP4", "MiniMaxAI--MiniMax-M2.7"),
    *("deepseek-ai--DeepSeek-V2-Lite", "deepseek-ai--DeepSeek-V3", "deepseek-ai--DeepSeek-V3.2", "zai-org--GLM-5.2"),
    *("moonshotai--Kimi-K2-Instruct", "moonshotai--Kimi-K2.5", "openai--gpt-oss-20b", "google--gemma-4-26B-A4B"),
    *("nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "nvidia--NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16"),
    *("meta-llama--Llama-4-Maverick-17B-128E-Instruct", "RedHatAI--Llama-4-Scout-17B-16E-Instruct-FP8-dynamic"),
    *("XiaomiMiMo--MiMo-7B-Base", "deepseek-ai--DeepSeek-V4-Flash"),
]
KNOWN_AS = {"kimi_k2": "deepseek_v3", "mimo": "qwen2"}  # their own classes are code in the checkpoint


def shrunk(config):
    dropped = ("quantization_config", "auto_map", "dtype", "torch_dtype", "pad_token_id")
    config = {key: value for key, value in config.items() if key not in dropped}
    config |= {key: size for key, size in SIZES.items() if config.get(key)}
    config |= {key: config[key][:NUM_LAYERS] for key in (*BY_LAYER, "hybrid_override_pattern") if config.get(key)}
    if "num_hidden_layers" in config:
        config["num_hidden_layers"] = NUM_LAYERS
    if "kv_lora_rank" in config:
        config["num_key_value_heads"] = config["num_attention_heads"]
    if "o_groups" in config:
        config |= {"num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 16}
    if "text_config" in config:
        config["text_config"] = shrunk(config["text_config"]) | {"pad_token_id": 0}
    if vision := config.get("vision_config"):
        config["vision_config"] = vision | {key: size for key, size in VISION.items() if key in vision}
    for rope in (config.get("rope_scaling") or {}, config.get("rope_parameters") or {}):
        if "mrope_section" in rope:
            pairs = int(rope.get("partial_rotary_factor", 1) * config.get("head_dim", 16)) // 2
            rope["mrope_section"] = [pairs - 2, 1, 1]
    return config


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_a_shrunk_config_agrees_with_transformers(tmp_path, name, cpu_kernels):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    values = shrunk(json.loads(shared_data(f"configs/{name}/config.json").read_text()))
    path = tmp_path / "config.json"
    for_oracle = values | {"model_type": KNOWN_AS.get(values["model_type"], values["model_type"])}
    path.write_text(json.dumps(for_oracle).replace("1e+308", "1e+38"))  # torch cannot clamp fp32 to that
    loader = AutoModelForImageTextToText if "vision_config" in values else AutoModelForCausalLM
    model = randomize(loader.from_config(AutoConfig.from_pretrained(tmp_path), attn_implementation="eager"))
    model.save_pretrained(tmp_path)
    path.write_text(json.dumps(values))

    tokens = [
        token + 20 for token in some_tokens(270 if "compress_ratios" in values else 3 * WINDOW)
    ]  # above the ids that stand for images
    [ours] = Stepper(tmp_path, cpu_kernels, length=272).logits([tokens], recorded=True)
    with torch.no_grad():
        assert_close(ours, model(input_ids=torch.tensor([tokens])).logits[0], atol=1e-3, rtol=0)


def test_most_published_configs_are_served_natively():
    refused = set()
    for path in shared_data("configs").glob("*/config.json"):
        try:
            read_config(path.parent)
        except SetupError as error:
            assert "which is not supported" in str(error)
            refused.add(json.loads(path.read_text())["model_type"])
    assert refused <= {
        *("olmo3", "mimo_v2_flash", "minimax_m3", "kimi_k3", "nemotron-nas", "step3p7"),
        "deepseek_ref",
    }
