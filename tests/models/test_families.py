"""Every family and every RoPE scaling gives transformers' logits, on every kernel set."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from tests.support import SMOL
from tests.support.stepping import Stepper, oracle_logits, oracle_model, some_tokens
from tests.support.tiny import FAMILIES, WINDOW, randomize, tiny_checkpoint
from tokenwire._common.checkpoint import locate
from tokenwire_backend.models import read_config

SEQUENCES = [some_tokens(3 * WINDOW, seed=1), some_tokens(5, seed=2)]
SHORT, LONG = [1 + pair / 10 for pair in range(8)], [1 + pair for pair in range(8)]
STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 64}
LONGROPE = {"rope_type": "longrope", "short_factor": SHORT, "long_factor": LONG}


def assert_agrees(folder, kernels=None, sequences=SEQUENCES, tolerance=2e-4, **options):
    model = oracle_model(folder)
    ours = Stepper(folder, kernels, **options).logits(sequences, decoded=1, recorded=True)
    for tokens, logits in zip(sequences, ours, strict=True):
        assert_close(logits, oracle_logits(model, tokens), atol=tolerance, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_agrees_with_transformers(checkpoint, family, kernels):
    assert_agrees(checkpoint(family), kernels)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
        (
            "llama",
            {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4} | STRETCHED},
        ),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn"} | STRETCHED}),
        (
            "phi3",
            {
                "original_max_position_embeddings": 4,
                "rope_parameters": {
                    "rope_type": "longrope",
                    "partial_rotary_factor": 0.75,
                    "short_factor": SHORT[:6],
                    "long_factor": LONG[:6],
                },
            },
        ),
    ],
    ids=["linear", "llama3", "yarn", "longrope"],
)
def test_a_rope_scaling_agrees_with_transformers(tmp_path, family, settings, kernels):
    assert_agrees(tiny_checkpoint(tmp_path, family, **settings), kernels, SEQUENCES[:1])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 48}),
        ("llama", {"num_hidden_layers": 1, "num_key_value_heads": 1, "hidden_act": "gelu_pytorch_tanh"}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "beta_fast": 4, "truncate": False} | STRETCHED}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "mscale": 2.0, "mscale_all_dim": 1.0} | STRETCHED}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "attention_factor": 0.7, "beta_slow": 2} | STRETCHED}),
        ("mistral", {"sliding_window": None, "head_dim": 32}),
        ("mixtral", {"sliding_window": WINDOW}),
        ("qwen2", {"use_sliding_window": False}),
        ("qwen3", {"attention_bias": True, "rms_norm_eps": 0.1}),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": WINDOW, "mlp_only_layers": [1]}),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None, "attention_bias": True}),
        ("gemma3", {"final_logit_softcapping": 5.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 80, "tie_word_embeddings": False}),
        ("gpt2", {"scale_attn_weights": False, "reorder_and_upcast_attn": True}),
        ("deepseek_v3", {"rope_interleave": False, "attention_bias": True, "norm_topk_prob": False}),
        ("nemotron_h", {"use_bias": True, "mlp_bias": True, "use_conv_bias": False, "time_step_limit": (0.4, 0.9)}),
        ("nemotron_h", {"hybrid_override_pattern": "M-*-", "moe_latent_size": None}),
        ("qwen3_next", {"mlp_only_layers": [0], "norm_topk_prob": False, "attention_bias": True}),
        ("gemma4", {"enable_moe_block": False, "attention_k_eq_v": False}),
    ],
)
def test_a_setting_takes_effect(tmp_path, family, settings, cpu_kernels):
    assert_agrees(tiny_checkpoint(tmp_path, family, **settings), cpu_kernels)


def test_glm_with_latent_attention_agrees_with_transformers(tmp_path, cpu_kernels):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model("glm4_moe_lite", **FAMILIES["deepseek_v2"] | {"vocab_size": 256, "topk_method": None})
    randomize(AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    assert_agrees(tmp_path, cpu_kernels)


def test_a_drafting_head_is_skipped_however_it_stores_its_experts(copy, cpu_kernels):
    for family, name in (("qwen3_next", "mtp.layers.0"), ("deepseek_v3", "model.layers.2")):
        path = copy(family) / "model.safetensors"
        expected = Stepper(path.parent, cpu_kernels).logits(SEQUENCES)[0]
        save_file(load_file(path) | {f"{name}.mlp.experts.gate_up_proj": torch.ones(2, 2, 2)}, path)
        assert torch.equal(Stepper(path.parent, cpu_kernels).logits(SEQUENCES)[0], expected)


def test_the_reference_takes_a_head_size_that_is_no_multiple_of_16(tmp_path):
    assert_agrees(tiny_checkpoint(tmp_path, head_dim=10))


def test_longrope_is_fixed_by_the_context_length(tmp_path):
    """transformers switches tables in mid-sequence, which would spoil the cached keys."""
    folder = tiny_checkpoint(tmp_path, "phi3", original_max_position_embeddings=32, rope_parameters=dict(LONGROPE))
    tokens = some_tokens(40)
    assert_agrees(folder, sequences=[tokens[:32]], length=32)
    long = oracle_logits(oracle_model(folder), tokens)
    assert_close(Stepper(folder, length=33).step([(0, tokens[:20])]), long[:20], atol=2e-4, rtol=0)


def test_dynamic_rope_stretches_to_a_longer_context_only_when_asked(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0}
    folder = tiny_checkpoint(tmp_path, max_position_embeddings=16, rope_parameters=rope)
    tokens, stepper = some_tokens(40), Stepper(folder, length=40)
    assert (stepper.model.default_positions, stepper.model.max_positions) == (16, 64)
    assert_close(stepper.step([(0, tokens)]), oracle_logits(oracle_model(folder), tokens), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "gemma2",
        "gpt2",
        "mixtral",
        "glm_moe_dsa",
        "qwen3_5",
        "qwen3_next",
        "nemotron_h",
        "gemma4",
        "gemma4_small",
        "deepseek_v4",
    ],
)
def test_only_the_wanted_rows_come_out_and_every_token_is_cached(checkpoint, family, cpu_kernels):
    tokens = SEQUENCES[0]
    whole = Stepper(checkpoint(family), cpu_kernels).step([(0, tokens)])
    stepper = Stepper(checkpoint(family), cpu_kernels)
    assert len(stepper.step([(0, tokens[:10])], rows=[], recorded=True)) == 0
    assert torch.equal(stepper.step([(10, tokens[10:30])], rows=[19, 0, 7], recorded=True), whole[[29, 10, 17]])
    assert torch.equal(stepper.step([(30, tokens[30:32])], rows=[1, 0], recorded=True), whole[[31, 30]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_close(tmp_path, dtype, cpu_kernels):
    folder = tiny_checkpoint(tmp_path, dtype=dtype)
    assert read_config(folder).dtype == dtype
    assert_agrees(folder, cpu_kernels, dtype=dtype, tolerance=20 * torch.finfo(dtype).eps)


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMOL, "openai-community/gpt2"])
def test_real_weights_agree_with_transformers(model, cpu_kernels):
    from transformers import AutoTokenizer

    folder = locate(model, weights=True)
    tokens = AutoTokenizer.from_pretrained(folder).encode("The tide came in, and the boats that lay on the sand rose.")
    assert_agrees(folder, cpu_kernels, [tokens], tolerance=2e-3)


@pytest.mark.slow
def test_the_text_model_of_a_real_multimodal_checkpoint_agrees_with_transformers(cpu_kernels):
    from transformers import AutoModelForImageTextToText, AutoTokenizer

    folder = locate("HuggingFaceTB/SmolVLM-256M-Instruct", weights=True)
    tokens = AutoTokenizer.from_pretrained(folder).encode("The tide came in, and the boats that lay on the sand rose.")
    expected = oracle_logits(AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32), tokens)
    assert_close(Stepper(folder, cpu_kernels).logits([tokens])[0], expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", ["gemma3", "gpt2", "qwen3_moe", "deepseek_v32", "nemotron_h", "gpt_oss"])
def test_random_weights_run_without_files(checkpoint, family, cpu_kernels):
    logits = Stepper(checkpoint(family), cpu_kernels, dummy=True).step([(0, SEQUENCES[0])])
    assert logits.isfinite().all()
    assert len(logits.argmax(-1).unique()) > 5
