"""LoRA adapters against peft."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from tests.support.stepping import Stepper, adapters_for, oracle_logits, oracle_model, some_tokens
from tests.support.tiny import FAMILIES, tiny_adapter, tiny_adapter_by_expert, tiny_checkpoint
from tokenwire.errors import SetupError

TOKENS = some_tokens(14)


@pytest.fixture(scope="module")
def adapter(checkpoint, tmp_path_factory):
    return tiny_adapter(tmp_path_factory.mktemp("adapter"), checkpoint())


def assert_mix_agrees(base, loras, kernels):
    """One batch holds the same tokens under each adapter and under none."""
    chosen = [*range(len(loras)), -1]
    ours = Stepper(base, kernels, loras=loras).logits([TOKENS] * len(chosen), chosen, decoded=1, recorded=True)
    for logits, lora in zip(ours, [*loras, None], strict=True):
        assert_close(logits, oracle_logits(oracle_model(base, lora), TOKENS), atol=2e-4, rtol=0)
        assert lora is None or (logits - ours[-1]).abs().max() > 0.1


def test_adapters_of_mixed_ranks_and_targets_share_a_batch(checkpoint, adapter, tmp_path, kernels):
    base = checkpoint()
    loras = [
        adapter,
        tiny_adapter(tmp_path / "a", base, 1, r=3, target_modules=["v_proj", "up_proj"], use_rslora=True),
        tiny_adapter(tmp_path / "b", base, 2, r=17, target_modules=["q_proj", "down_proj"], layers_to_transform=[1]),
    ]
    assert_mix_agrees(base, loras, kernels)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_an_adapter(checkpoint, tmp_path, family, cpu_kernels):
    assert_mix_agrees(checkpoint(family), [tiny_adapter(tmp_path, checkpoint(family))], cpu_kernels)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_an_adapter_may_update_a_router(checkpoint, tmp_path, family, cpu_kernels):
    settings = {"target_modules": [], "target_parameters": ["mlp.gate.weight"], "alpha_pattern": {"gate.weight": 20}}
    assert_mix_agrees(checkpoint(family), [tiny_adapter(tmp_path, checkpoint(family), **settings)], cpu_kernels)


def stacked(folder, base, seed, *parameters, **settings):
    targets = [f"experts.{parameter}" for parameter in parameters]
    return tiny_adapter(folder, base, seed, target_modules=[], target_parameters=targets, **settings)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4", "nemotron_h"])
def test_updates_to_stacks_that_are_transposed_interleaved_or_ungated(checkpoint, tmp_path, family, cpu_kernels):
    up = "up_proj" if family == "nemotron_h" else "gate_up_proj"
    assert_mix_agrees(checkpoint(family), [stacked(tmp_path, checkpoint(family), 0, up, "down_proj")], cpu_kernels)


@pytest.mark.parametrize(
    ("family", "parts"),
    [("mixtral", ["w1", "w2", "w3", "gate"]), ("qwen3_moe", ["gate_proj", "up_proj", "down_proj", "q_proj"])],
)
def test_adapters_on_experts_in_both_forms_share_a_batch(checkpoint, tmp_path, family, parts, kernels):
    base = checkpoint(family)
    loras = [
        tiny_adapter(tmp_path / "a", base, target_modules=["v_proj"]),
        stacked(tmp_path / "b", base, 1, "gate_up_proj", "down_proj"),
        tiny_adapter_by_expert(tmp_path / "c", base, parts),
    ]
    assert_mix_agrees(base, loras, kernels)


@pytest.mark.parametrize("inner", [32, 64])  # where one stack or the other is square
def test_either_stack_of_experts_may_be_updated_alone_and_by_patterns(tmp_path, inner, cpu_kernels):
    base = tiny_checkpoint(tmp_path / "base", "mixtral", intermediate_size=inner)
    patterns = {"rank_pattern": {r"0\.mlp\.experts\.down_proj": 17}, "alpha_pattern": {"gate_up_proj": 3}}
    loras = [
        stacked(tmp_path / "a", base, 1, "gate_up_proj", use_rslora=True),
        stacked(tmp_path / "b", base, 2, "down_proj", r=1, lora_alpha=2),
        stacked(tmp_path / "c", base, 3, "down_proj", "gate_up_proj", **patterns),
    ]
    assert_mix_agrees(base, loras, cpu_kernels)


def test_some_modules_of_some_experts_are_updated_as_they_were_trained(checkpoint, copy, tmp_path, cpu_kernels):
    """peft cannot load such an adapter on stacked experts, so the oracle has the products added to its weights."""
    base, merged = checkpoint("mixtral"), copy("mixtral")
    lora = tiny_adapter_by_expert(tmp_path / "lora", base, ["w3", "w2"], experts=[1, 2], r=4, use_rslora=True)
    weights, factors = load_file(base / "model.safetensors"), load_file(lora / "adapter_model.safetensors")
    for name, a in factors.items():
        if "lora_A" in name:
            target = name.removeprefix("base_model.model.").replace(".lora_A", "")
            weights[target] = weights[target] + 6 / 4**0.5 * factors[name.replace("lora_A", "lora_B")] @ a
    save_file(weights, merged / "model.safetensors", {"format": "pt"})
    ours = Stepper(base, cpu_kernels, loras=[lora]).step([(0, TOKENS)], adapters=[0])
    assert_close(ours, oracle_logits(oracle_model(merged), TOKENS), atol=2e-4, rtol=0)


def test_an_adapter_on_experts_changes_no_bit_of_other_requests(checkpoint, tmp_path, cpu_kernels):
    base = checkpoint("mixtral")
    loras = [tiny_adapter(tmp_path / "a", base, target_modules=["q_proj"]), tiny_adapter(tmp_path / "b", base)]
    apart = Stepper(base, cpu_kernels, loras=loras[:1]).step([(0, TOKENS)] * 2, None, [-1, 0])
    beside = Stepper(base, cpu_kernels, loras=loras).step([(0, TOKENS)] * 3, None, [-1, 0, 1])
    assert torch.equal(beside[: len(apart)], apart)


@pytest.mark.parametrize("other", [{"num_local_experts": 2}, {"intermediate_size": 32}, {"num_hidden_layers": 1}])
def test_an_adapter_for_other_experts_is_refused(checkpoint, tmp_path, other):
    base, other = checkpoint("mixtral"), tiny_checkpoint(tmp_path / "other", "mixtral", **other)
    for lora in stacked(tmp_path / "a", base, 0, "down_proj"), tiny_adapter_by_expert(tmp_path / "b", base, ["w2"]):
        with pytest.raises(SetupError, match=r"experts\..*trained on this model"):
            adapters_for(other, [f"a={lora}"])


def test_an_expert_updated_in_both_forms_is_refused(checkpoint, tmp_path):
    base, name = checkpoint("mixtral"), "adapter_model.safetensors"
    old, new = tiny_adapter_by_expert(tmp_path / "a", base, ["w2"], r=4), stacked(tmp_path / "b", base, 0, "down_proj")
    save_file(load_file(old / name) | load_file(new / name), tmp_path / name)
    (tmp_path / name).replace(new / name)
    config = new / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"target_modules": ["w2"]}))
    with pytest.raises(SetupError, match="two updates"):
        adapters_for(base, [f"a={new}"])


def test_rank_and_alpha_patterns_apply_to_their_modules(checkpoint, tmp_path, cpu_kernels):
    ranks = {"^model.layers.0.self_attn.q_proj": 2, "q_proj": 7, r"1\.mlp\.(gate|down)_proj": 1}
    lora = tiny_adapter(tmp_path, checkpoint(), rank_pattern=ranks, alpha_pattern={"k_proj": 1, "layers.1.mlp.*": 2.5})
    assert_mix_agrees(checkpoint(), [lora], cpu_kernels)
    assert adapters_for(checkpoint(), [f"a={lora}"])[0].rank == 7


@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "down_proj"]])
def test_a_few_wanted_rows_keep_their_adapters(checkpoint, tmp_path, targets, cpu_kernels):
    stepper = Stepper(checkpoint(), cpu_kernels, loras=[tiny_adapter(tmp_path, checkpoint(), target_modules=targets)])
    chunks, rows = [(0, TOKENS)] * 2, [27, 13]
    assert torch.equal(stepper.step(chunks, rows, [-1, 0]), stepper.step(chunks, None, [-1, 0])[rows])


TRAINED_BESIDE_LORA = {
    "saved head": ("llama", {"modules_to_save": ["lm_head"]}),
    "saved tables of a tied model": ("gemma2", {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "saved embedding of a tied model": ("gemma2", {"modules_to_save": ["embed_tokens"]}),
    "LoRA on both tables": ("llama", {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
    "LoRA on a scaled, tied embedding": ("gemma2", {"target_modules": ["embed_tokens"]}),
    "every bias": ("qwen2", {"bias": "all", "target_modules": ["k_proj"]}),
    "the biases of its targets": ("qwen2", {"bias": "lora_only", "target_modules": ["v_proj"]}),
    "biases of norms and ahead of an activation": ("gpt2", {"bias": "all"}),
    "every bias of a model with none": ("llama", {"bias": "all"}),
    "MiCA": ("llama", {"init_lora_weights": "mica"}),
    "NoRA": ("llama", {"init_lora_weights": "nora"}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", TRAINED_BESIDE_LORA)
def test_what_else_peft_saves_applies_to_its_own_rows(checkpoint, tmp_path, name, cpu_kernels):
    family, settings = TRAINED_BESIDE_LORA[name]
    base = checkpoint(family)
    loras = [tiny_adapter(tmp_path / "a", base, **settings), tiny_adapter(tmp_path / "b", base, 1)]
    assert_mix_agrees(base, loras, cpu_kernels)
    stepper, chunks, rows = Stepper(base, cpu_kernels, loras=loras[:1]), [(0, TOKENS)] * 2, [27, 13]
    assert torch.equal(stepper.step(chunks, rows, [-1, 0]), stepper.step(chunks, None, [-1, 0])[rows])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "narrowed",
    [
        {"target_modules": ["q_proj", "mlp.down_proj"]},
        {"target_modules": r".*\.1\..*_proj"},
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": 0},
        {"exclude_modules": ["o_proj", "gate_proj"]},
    ],
    ids=str,
)
def test_a_config_that_was_narrowed_after_training_applies_only_its_targets(
    checkpoint, adapter, tmp_path, narrowed, cpu_kernels, caplog
):
    path = shutil.copytree(adapter, tmp_path / "copy") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | narrowed))
    assert_mix_agrees(checkpoint(), [path.parent], cpu_kernels)
    assert "that its config does not target" in caplog.text


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_with_added_tokens_is_refused_with_the_reason(checkpoint, tmp_path):
    lora = tiny_adapter(tmp_path / "a", tiny_checkpoint(tmp_path, vocab_size=400), modules_to_save=["lm_head"])
    with pytest.raises(SetupError, match=r"lm_head.*\[400, 64\].*tokens added"):
        adapters_for(checkpoint(), [f"a={lora}"])


def test_loading_an_adapter_leaves_the_base_model_bit_for_bit(checkpoint, adapter, cpu_kernels):
    plain = Stepper(checkpoint(), cpu_kernels).step([(0, TOKENS)])
    assert torch.equal(Stepper(checkpoint(), cpu_kernels, loras=[adapter]).step([(0, TOKENS)]), plain)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("llama", {"use_dora": True}, "use_dora"),
        ("llama", {"modules_to_save": ["input_layernorm"]}, "input_layernorm"),
        ("llama", {"trainable_token_indices": [5]}, "trainable_token_indices"),
        ("llama", {"init_lora_weights": "pissa"}, "pissa"),
        ("llama", {"lora_bias": True}, "lora_bias"),
        ("llama", {"alora_invocation_tokens": [5, 6]}, "alora_invocation_tokens"),
        ("llama", {"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
    ],
)
def test_what_is_more_than_plain_lora_is_refused_by_name(checkpoint, tmp_path, family, settings, named):
    lora = tiny_adapter(tmp_path, checkpoint(family), **settings)
    with pytest.raises(SetupError, match="adapter 'mine'") as raised:
        adapters_for(checkpoint(family), [f"mine={lora}"])
    assert named in str(raised.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("other", "message"), [({"intermediate_size": 96}, "has the shape"), ({"num_hidden_layers": 1}, "layers.1")]
)
def test_an_adapter_for_another_model_is_refused(adapter, tmp_path, other, message):
    with pytest.raises(SetupError, match=message):
        adapters_for(tiny_checkpoint(tmp_path, **other), [f"a={adapter}"])


def test_a_broken_adapter_is_refused(checkpoint, adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "copy")
    weights, config = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    tensors = load_file(adapter / weights.name)

    def refused(message):
        with pytest.raises(SetupError, match=re.escape(message)):
            adapters_for(checkpoint(), [f"a={folder}"])

    save_file({name: each for name, each in tensors.items() if "1.mlp.up_proj.lora_B" not in name}, weights)
    refused("up_proj.lora_B is missing")
    save_file({name: each.to(torch.int8) for name, each in tensors.items()}, weights)
    refused("type I8")
    save_file({}, weights)
    refused("are empty")
    weights.rename(folder / "adapter_model.bin")
    refused("only adapter_model.bin")
    config.write_text(json.dumps({"peft_type": "IA3"}))
    refused("IA3")
    config.unlink()
    refused("no adapter_config.json")


@pytest.mark.parametrize(
    ("entries", "message"),
    [(["{}"], "NAME=PATH"), (["={}"], "NAME=PATH"), (["a={}", "a={}"], "twice"), (["a={}/none"], "no folder")],
)
def test_a_bad_flag_is_explained(checkpoint, adapter, entries, message):
    with pytest.raises(SetupError, match=message):
        adapters_for(checkpoint(), [entry.format(adapter) for entry in entries])
