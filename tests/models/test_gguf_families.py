"""The families whose GGUF files are more than Llama's tensors under other names.

gguf_metadata.json has the settings that llama.cpp's converter writes for each of these checkpoints.
"""

import functools
import json
import re
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.support.gguf_files import fuse, gguf_checkpoint
from tests.support.quantized import oracle_folder
from tests.support.stepping import Stepper, oracle_logits, oracle_model, some_tokens
from tests.support.tiny import FAMILIES, tiny_adapter, tiny_checkpoint
from tokenwire._common.checkpoint import read_config_json
from tokenwire.errors import SetupError
from tokenwire_backend.models import read_config
from tokenwire_backend.models.loader import open_checkpoint
from tokenwire_backend.models.registry import build_model

TOKENS = some_tokens(40)
METADATA = json.loads((Path(__file__).parent / "gguf_metadata.json").read_text())
MIXED = {
    r"attn_(k|gate)\.|ssm_alpha": "Q5_1",
    r"attn_v\.": "BF16",
    "ffn_up|ssm_out": "Q4_0",
    "down_exps": "MXFP4",
    "": "Q8_0",
}

_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 16}
_LATENT = {"qk_nope_head_dim": 32, "q_lora_rank": 64}
_MSCALE = {"rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}
_DELTA = {"num_hidden_layers": 4, "layer_types": None}
_SCOUT = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_LLAMA4 = {
    "num_hidden_layers": 4,
    "no_rope_layer_interval": 4,
    "attention_chunk_size": 8192,
    "floor_scale": 8192,
    "attn_scale": 0.1,
    "intermediate_size": 32,
    "intermediate_size_mlp": 96,
    "max_position_embeddings": 16384,
}
MODELS = {
    "gpt_oss": ("gpt_oss", {}),
    "qwen3_5": ("qwen3_5", _DELTA),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _DELTA
        | {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 64,
        },
    ),
    "qwen3_next": ("qwen3_next", _DELTA | {"shared_expert_intermediate_size": 64}),
    "deepseek_v2": ("deepseek_v2", {"qk_nope_head_dim": 32} | _MSCALE),
    "deepseek_v3": ("deepseek_v3", _LATENT | _MSCALE),
    "deepseek_v32": ("deepseek_v32", _LATENT),
    "deepseek_v4": (
        "deepseek_v4",
        {"q_lora_rank": 64, "o_lora_rank": 32, "compress_rate_hca": 128, "intermediate_size": 32}
        | {"rope_parameters": {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}},
    ),
    "glm_moe_dsa": ("glm_moe_dsa", _LATENT),
    "glm4_moe": ("glm4_moe", {}),
    "minimax_m2": ("minimax_m2", {}),
    "nemotron_h": ("nemotron_h", {"hybrid_override_pattern": "M*-M"}),
    "nemotron_h_moe": (
        "nemotron_h",
        {"hybrid_override_pattern": "M*EM", "moe_latent_size": 32, "moe_shared_expert_intermediate_size": 64},
    ),
    "llama4": ("llama4", _LLAMA4 | {"rope_parameters": _SCOUT}),
    "gemma4": ("gemma4", {"moe_intermediate_size": 32}),
    "gemma4_small": ("gemma4_small", {"hidden_size_per_layer_input": 32}),
    "ministral3": (
        "ministral3",
        {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}},
    ),
}
MODELS["wide"] = ("qwen3_5", _DELTA | {"linear_value_head_dim": 128})


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @functools.cache
    def make(name):
        family, settings = MODELS[name]
        with mock.patch.dict(FAMILIES, qwen3_5_moe_text=FAMILIES["qwen3_5"]):
            return tiny_checkpoint(tmp_path_factory.mktemp(name), family, **{"intermediate_size": 96} | settings)

    return make


@pytest.fixture
def write(base, tmp_path):
    def write(name, types=MIXED, settings=None, *, like=None, **more):
        own = METADATA[like or name] | (settings or {})
        architecture = own.pop("architecture")
        metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": own[key] for key in own}
        return gguf_checkpoint(tmp_path / "model.gguf", base(name), types, metadata, **more)

    return write


def assert_agrees(path, kernels=None):
    expected = oracle_logits(oracle_model(oracle_folder(path)), TOKENS)
    assert_close(Stepper(path, kernels).logits([TOKENS])[0], expected, atol=2e-4, rtol=0)


def assert_a_rank_reads_the_checkpoints_matrices(path, **layout):
    models = {each: build_model(read_config(each), 1, 2, **layout) for each in (path, oracle_folder(path))}
    ours, theirs = (open_checkpoint(model, each, torch.float32) for each, model in models.items())
    for spec in models[path].weight_map.matrices():
        assert torch.equal(ours.matrix(spec).dequantize(), theirs.matrix(spec).dequantize()), spec.slices[0].module
        assert not spec.bias or torch.equal(ours.bias(spec), theirs.bias(spec))


@pytest.mark.parametrize("name", METADATA)
def test_a_family_gives_the_logits_of_its_dequantized_weights(write, name, cpu_kernels, caplog):
    path = write(name)
    assert_agrees(path, cpu_kernels)
    assert_a_rank_reads_the_checkpoints_matrices(path)
    assert "not applied" not in caplog.text and read_config(path).dtype == torch.bfloat16


def test_a_rank_reads_its_own_whole_experts(write):
    assert_a_rank_reads_the_checkpoints_matrices(write("gpt_oss"), whole_experts=True)


@pytest.mark.parametrize("name", ["qwen3_next", "deepseek_v3", "deepseek_v4", "nemotron_h"])
def test_an_adapter_for_the_original_model_fits(write, tmp_path, name):
    path = write(name)
    lora = tiny_adapter(tmp_path / "lora", oracle_folder(path))
    expected = oracle_logits(oracle_model(oracle_folder(path), lora), TOKENS)
    assert_close(Stepper(path, loras=[lora]).step([(0, TOKENS)], adapters=[0]), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K"])
def test_value_heads_are_put_back_in_order_within_a_k_quants_blocks(write, kind, cpu_kernels):
    path = write("wide", {"ssm_out": kind, "": "F32"}, {"ssm.inner_size": 1024}, like="qwen3_5")
    assert_agrees(path, cpu_kernels)
    assert_a_rank_reads_the_checkpoints_matrices(path)


def test_a_delta_nets_inputs_may_be_fused(write):
    def regroup(tensors):
        fuse(tensors, "blk.0.attn_qkv_gate.weight", "blk.0.attn_qkv.weight", "blk.0.attn_gate.weight")
        fuse(tensors, "blk.1.ssm_beta_alpha.weight", "blk.1.ssm_beta.weight", "blk.1.ssm_alpha.weight")
        fuse(tensors, "blk.3.attn_qkv.weight", *(f"blk.3.attn_{x}.weight" for x in "qkv"))
        return tensors

    assert_agrees(write("qwen3_5", "Q8_0", change=regroup))


@pytest.mark.parametrize(
    ("name", "module", "stored", "replaced", "settings"),
    [
        ("qwen3_next", "linear_attn.in_proj_qkvz", "ssm_in", "attn_qkv|attn_gate", {"attention.recurrent_layers": ...}),
        (
            "deepseek_v3",
            "self_attn.kv_b_proj",
            "attn_kv_b",
            "attn_[kv]_b",
            {"attention.key_length_mla": ..., "attention.value_length_mla": ..., "attention.head_count_kv": 4},
        ),
        ("deepseek_v4", "nothing", "", "nothing", {"nextn_predict_layers": 1, "swiglu_clamp_shexp": ...}),
        ("gpt_oss", "nothing", "", "nothing", {f"rope.scaling.yarn_{x}": ... for x in ("truncate", "beta_fast")}),
    ],
)
def test_files_from_earlier_converters(write, base, name, module, stored, replaced, settings):
    whole = {
        f"blk.{key.split('.')[2]}.{stored}.weight": (tensor.numpy(), "F32")
        for key, tensor in load_file(base(name) / "model.safetensors").items()
        if module in key
    }
    assert_agrees(
        write(
            name, "F32", settings, change=lambda t: {k: v for k, v in t.items() if not re.search(replaced, k)} | whole
        )
    )


def test_deepseek_v3s_groups_are_known_where_the_file_lacks_them(write):
    settings = {
        "embedding_length": 7168,
        "expert_count": 256,
        "expert_group_count": ...,
        "expert_group_used_count": ...,
    }
    config = read_config_json(write("deepseek_v3", "F32", settings))
    assert (config["n_group"], config["topk_group"]) == (8, 4)


_ONES = numpy.ones((32, 64), numpy.float32), "F32"


@pytest.mark.parametrize(
    ("name", "spare"), [("glm4_moe", "blk.2.nextn.eh_proj.weight"), ("gemma4_small", "blk.3.attn_k.weight")]
)
def test_drafting_layers_and_the_keys_of_layers_that_share_a_cache_are_skipped(write, name, spare):
    assert_agrees(write(name, change=lambda tensors: tensors | {spare: _ONES}))


def _vector(*values):
    return numpy.array(values, numpy.float32), "F32"


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "message"),
    [
        ("glm4_moe", {"nextn_predict_layers": 3}, {}, "nextn_predict_layers to 3"),
        ("glm4_moe", {}, {"blk.3.attn_k.weight": _ONES}, "includes blk.3.attn_k.weight"),
        ("deepseek_v3", {"expert_gating_func": 1}, {}, "expert_gating_func to 1: this model needs 2, for sigmoid"),
        ("deepseek_v3", {}, {"blk.0.attn_k_b.weight": _ONES}, "attn_k_b.weight in"),
        ("deepseek_v4", {"swiglu_clamp_shexp": [7.0] * 3}, {}, "it must give all experts one limit"),
        ("deepseek_v4", {}, {"blk.0.ffn_gate_tid2eid.weight": (numpy.ones((284, 2), "f4"), "F32")}, "must be I32"),
        ("deepseek_v4", {}, {"blk.0.attn_kv.weight": (numpy.ones((32, 64), "i4"), "I32")}, "only for indices"),
        ("qwen3_5", {}, {"blk.0.ssm_a": _vector(*[1] * 8)}, "a rate of decay that is not negative"),
        ("qwen3_5", {"ssm.group_count": 3}, {}, "it must divide the 8 value heads"),
        ("gemma4", {"attention.head_count_kv": [2]}, {}, "one for each of the 2 layers"),
        ("gemma4_small", {"attention.head_count_kv": [2, 2, 1, 2]}, {}, "layers of one kind must agree"),
        ("nemotron_h", {"attention.head_count_kv": 0}, {}, "head_count_kv to 0"),
    ],
)
def test_a_wrong_tensor_or_setting_is_named(write, name, settings, tensors, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        Stepper(write(name, "F32", settings, change=lambda stored: stored | tensors))
