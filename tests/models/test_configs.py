"""config.json, in the spellings that the hub has. What would be ignored is refused by name, with no weights at hand."""

import json
import re

import pytest
import torch
from torch.testing import assert_close

from tests.support.stepping import Stepper, oracle_logits, oracle_model, some_tokens
from tests.support.tiny import FAMILIES, tiny_checkpoint
from tokenwire.errors import SetupError
from tokenwire_backend.layers import RotaryEmbedding
from tokenwire_backend.models import build_model, read_config

FACTORS = {"short_factor": [1.5] * 8, "long_factor": [1 + pair for pair in range(8)]}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
NO_USABLE_DEFAULTS = (
    "ministral3",
    "gpt_oss",
    "gemma4",
    "gemma4_small",
    "nemotron_h",
    "deepseek_v2",
)  # some key must be given
LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": LLAMA3 | {"rope_type": "llama3", "original_max_position_embeddings": 8192},
    "torch_dtype": "bfloat16",
}


def model_of(folder, config, ranks=1):
    (folder / "config.json").write_text(json.dumps(config))
    return build_model(read_config(folder), num_ranks=ranks)


def declared(model):
    """Every setting of every layer, as plain data."""
    plain = (bool, int, float, str, tuple)
    settings = [{name: each for name, each in vars(layer).items() if isinstance(each, plain)} for layer in model.walk()]
    frequencies = [rope._frequencies(8)[0].tolist() for rope in model.find(RotaryEmbedding)]
    return model.weight_map, settings, frequencies


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_theta": 500.0, "rope_scaling": None, "pretraining_tp": 1, "head_dim": ...}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
        ("llama", {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3"} | LLAMA3}),
        ("llama", {"unsloth_fixed": True, "rope_interleaved": False, "transformers.js_config": {"dtype": "q4"}}),
        ("qwen2", {"layer_types": ..., "use_mrope": False}),
        ("qwen2", {"layer_types": ..., "use_sliding_window": False, "rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("qwen3_moe", {"num_local_experts": ..., "num_experts": 6, "max_window_layers": 1}),
        ("mixtral", {}),
        ("gemma2", {"layer_types": ..., "hidden_act": "gelu", "cache_implementation": "hybrid"}),
        (
            "gemma3",
            {
                "layer_types": ...,
                "sliding_window_pattern": 2,
                "rope_theta": 900.0,
                "rope_local_base_freq": 50.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
        ),
        ("phi3", {"original_max_position_embeddings": 16, "rope_scaling": {"type": "su"} | FACTORS}),
        ("phi3", {"partial_rotary_factor": 0.5, "full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False}),
    ],
)
def test_older_spellings_mean_what_they_mean_to_transformers(copy, family, changes):
    folder, tokens = copy(family, rope_parameters=..., dtype=..., torch_dtype="float32", **changes), some_tokens(30)
    assert_close(Stepper(folder).step([(0, tokens)]), oracle_logits(oracle_model(folder), tokens), atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", [each for each in FAMILIES if each not in NO_USABLE_DEFAULTS])
def test_defaults_are_those_of_transformers(tmp_path, family):
    from transformers import AutoConfig

    bare = model_of(tmp_path, {"model_type": family})
    AutoConfig.for_model(family).to_json_file(tmp_path / "config.json", use_diff=False)
    assert declared(build_model(read_config(tmp_path))) == declared(bare)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"model_type": "falcon", "architectures": ["FalconForCausalLM"]}, "FalconForCausalLM"),
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ("llama", {"model_type": ...}, "model_type"),
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("llama", {"hidden_act": "mish"}, "hidden_act"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"clip_qkv": 8.0}, "clip_qkv"),
        ("llama", {"embedding_multiplier": 12}, "embedding_multiplier"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"type": "proportional", "factor": 2.0}}, "rope_scaling.type"),
        ("llama", {"rope_scaling": {"factor": 2.0}}, "rope_scaling.factor"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "rope_scaling.factor"),
        ("llama", {"rope_scaling": "linear"}, "rope_scaling"),
        ("llama", {"rope_parameters": ..., "rope_theta": 1}, "rope_theta"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads"),
        ("llama", {"hidden_size": "64"}, "hidden_size"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ("llama", {"head_dim": 25}, "head size of 25"),
        ("llama", {"dtype": "float8_e4m3fn"}, "dtype"),
        ("mistral", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"rope_parameters": {"mrope_section": [2, 3, 3]}}, "mrope_section"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("qwen3", {"layer_types": ["linear_attention", "full_attention"]}, "layer_types"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 16}, "shared_expert_intermediate_size"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("phi3", {"rope_scaling": {"type": "longrope"} | FACTORS | {"long_factor": [1]}}, "long_factor"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"n_group": 5}, "n_group"),
        ("deepseek_v3", {"topk_group": 4}, "topk_group"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full"]}, "indexer_types"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("minimax_m2", {"attn_type_list": [0, 1]}, "attn_type_list"),
        ("qwen3_5", {"linear_conv_kernel_dim": 3}, "linear_conv_kernel_dim"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("nemotron_h", {"layers_block_type": ["mamba", "retention"]}, "layers_block_type"),
        ("nemotron_h", {"time_step_limit": [2, 1]}, "time_step_limit"),
        ("gpt_oss", {"swiglu_limit": 9.0}, "swiglu_limit"),
        ("gpt_oss", {"rope_parameters": ...}, "rope_parameters"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("llama4", {"num_experts_per_tok": 2}, "num_experts_per_tok"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(copy, family, changes, named):
    folder = copy(family, **changes)
    (folder / "model.safetensors").unlink()
    with pytest.raises(SetupError) as raised:
        read_config(folder)
    assert named in str(raised.value).replace(str(folder), "")


def test_a_folder_without_a_config_says_what_it_is(tmp_path):
    with pytest.raises(SetupError, match=re.escape("no config.json")):
        read_config(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(SetupError, match="--lora-modules"):
        read_config(tmp_path)


def test_scaling_lengthens_the_context(tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert model_of(tmp_path, {"model_type": "qwen2", "rope_scaling": yarn}).max_positions == 131072
    linear = {"rope_scaling": {"type": "linear", "factor": 8.0}}
    assert model_of(tmp_path, {"model_type": "llama"} | linear).max_positions == 8 * 2048
    assert model_of(tmp_path, {"model_type": "gemma3_text"} | linear).max_positions == 131072
    assert model_of(tmp_path, LLAMA_70B).max_positions == 131072


def test_a_70b_model_takes_a_quarter_on_each_of_four_ranks(tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    whole, quarter = model_of(tmp_path, LLAMA_70B), model_of(tmp_path, LLAMA_70B, ranks=4)
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path)).num_parameters()
    assert quarter.weight_bytes(torch.bfloat16) == pytest.approx(2 * parameters / 4, rel=1e-3)
    assert whole.weight_bytes(torch.bfloat16, "int8") == pytest.approx(parameters * (1 + 4 / 64), rel=1e-3)


@pytest.mark.parametrize(
    ("ranks", "heads", "kv_heads", "choices"), [(2, 9, 3, "1, 3, 9"), (4, 12, 6, "1, 2, 3, 6, 12")]
)
def test_a_split_that_does_not_divide_lists_those_that_do(tmp_path, ranks, heads, kv_heads, choices):
    config = {"model_type": "llama", "head_dim": 16, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    with pytest.raises(SetupError, match=f"--tensor-parallel-size {ranks} .* one of {choices}$"):
        model_of(tmp_path, config, ranks)


def test_scaling_added_by_hand_keeps_the_theta_in_rope_parameters(copy, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    edited = copy("qwen3", rope_parameters={"rope_type": "default", "rope_theta": 1e6}, rope_scaling=yarn)
    meant = tiny_checkpoint(tmp_path / "meant", "qwen3", rope_parameters=yarn | {"rope_theta": 1e6})
    tokens = some_tokens(30)
    assert_close(Stepper(edited).step([(0, tokens)]), oracle_logits(oracle_model(meant), tokens), atol=2e-4, rtol=0)
