"""LoRA adapters against peft."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from tests.support.stepping import Stepper, oracle_logits, oracle_model, some_tokens
from tests.support.tiny import FAMILIES, tiny_adapter, tiny_checkpoint
from tokenwire.errors import SetupError
from tokenwire_backend.models import read_adapters, read_spec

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
    lora = tiny_adapter(tmp_path, checkpoint(family), target_modules=[], target_parameters=["mlp.gate.weight"])
    assert_mix_agrees(checkpoint(family), [lora], cpu_kernels)


def test_rank_and_alpha_patterns_apply_to_their_modules(checkpoint, tmp_path, cpu_kernels):
    ranks = {"^model.layers.0.self_attn.q_proj": 2, "q_proj": 7, r"1\.mlp\.(gate|down)_proj": 1}
    lora = tiny_adapter(tmp_path, checkpoint(), rank_pattern=ranks, alpha_pattern={"k_proj": 1, "layers.1.mlp.*": 2.5})
    assert_mix_agrees(checkpoint(), [lora], cpu_kernels)
    assert read_adapters([f"a={lora}"], read_spec(checkpoint()))[0].rank == 7


@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "down_proj"]])
def test_a_few_wanted_rows_keep_their_adapters(checkpoint, tmp_path, targets, cpu_kernels):
    stepper = Stepper(checkpoint(), cpu_kernels, loras=[tiny_adapter(tmp_path, checkpoint(), target_modules=targets)])
    chunks, rows = [(0, TOKENS)] * 2, [27, 13]
    assert torch.equal(stepper.step(chunks, rows, [-1, 0]), stepper.step(chunks, None, [-1, 0])[rows])


def test_loading_an_adapter_leaves_the_base_model_bit_for_bit(checkpoint, adapter, cpu_kernels):
    plain = Stepper(checkpoint(), cpu_kernels).step([(0, TOKENS)])
    assert torch.equal(Stepper(checkpoint(), cpu_kernels, loras=[adapter]).step([(0, TOKENS)]), plain)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("llama", {"use_dora": True}, "use_dora"),
        ("llama", {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ("llama", {"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ("llama", {"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ("llama", {"init_lora_weights": "pissa"}, "pissa"),
        ("llama", {"lora_bias": True}, "lora_bias"),
        ("llama", {"alora_invocation_tokens": [5, 6]}, "alora_invocation_tokens"),
        ("llama", {"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ("qwen2", {"bias": "all"}, "bias"),
        ("mixtral", {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}, "experts"),
    ],
)
def test_what_is_more_than_plain_lora_is_refused_by_name(checkpoint, tmp_path, family, settings, named):
    lora = tiny_adapter(tmp_path, checkpoint(family), **settings)
    with pytest.raises(SetupError, match="adapter 'mine'") as raised:
        read_adapters([f"mine={lora}"], read_spec(checkpoint(family)))
    assert named in str(raised.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("other", "message"), [({"intermediate_size": 96}, "has the shape"), ({"num_hidden_layers": 1}, "layers.1")]
)
def test_an_adapter_for_another_model_is_refused(adapter, tmp_path, other, message):
    with pytest.raises(SetupError, match=message):
        read_adapters([f"a={adapter}"], read_spec(tiny_checkpoint(tmp_path, **other)))


def test_a_broken_adapter_is_refused(checkpoint, adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "copy")
    weights, config = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    tensors = load_file(adapter / weights.name)

    def refused(message):
        with pytest.raises(SetupError, match=re.escape(message)):
            read_adapters([f"a={folder}"], read_spec(checkpoint()))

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
        read_adapters([entry.format(adapter) for entry in entries], read_spec(checkpoint()))
