"""Weight files in every layout that is in use, and broken ones."""

import hashlib
import json
import logging
import os
import re
import sys
import termios
import threading
from concurrent.futures import CancelledError

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from tests.support.stepping import Stepper, adapters_for, oracle_logits, oracle_model, some_tokens
from tests.support.tiny import FAMILIES, VOCAB_SIZE, randomize, tiny_adapter, tiny_model
from tokenwire.errors import SetupError
from tokenwire_backend.weights import loader
from tokenwire_backend.weights.digest import weights_digest
from tokenwire_backend.weights.loaded_adapter import load_adapter

TOKENS = some_tokens(20)


def logits(folder):
    return Stepper(folder).step([(0, TOKENS)])


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path, {"format": "pt"})
    return folder


def without(name):
    return lambda tensors: {key: value for key, value in tensors.items() if key != name}


def test_a_sharded_checkpoint_loads_and_a_missing_shard_is_named(checkpoint, tmp_path):
    tiny_model().save_pretrained(tmp_path, max_shard_size="40KB")
    shards = sorted(tmp_path.glob("model-*.safetensors"))
    assert len(shards) > 5
    (tmp_path / "consolidated.safetensors").write_bytes(b"another copy, as in Mistral's releases")
    assert torch.equal(logits(tmp_path), logits(checkpoint()))
    shards[2].unlink()
    with pytest.raises(SetupError, match=shards[2].name):
        logits(tmp_path)


def test_shards_load_with_a_stale_index_or_none(checkpoint, tmp_path):
    tiny_model().save_pretrained(tmp_path, max_shard_size="100KB")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "model-00009-of-00009.safetensors"}}))
    assert torch.equal(logits(tmp_path), logits(checkpoint()))
    index.unlink()
    (tmp_path / "model-00001-of-00009.safetensors").write_bytes(b"left from an older checkpoint")
    assert torch.equal(logits(tmp_path), logits(checkpoint()))
    next(tmp_path.glob("model-00002-*")).unlink()
    with pytest.raises(SetupError, match="not one complete set of shards"):
        logits(tmp_path)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_load_one_by_one_or_stacked(checkpoint, tmp_path, family):
    tiny_model(family).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert any(".experts.3." in name for name in load_file(checkpoint(family) / "model.safetensors"))
    assert torch.equal(logits(tmp_path), logits(checkpoint(family)))


@pytest.mark.parametrize("original_format", [True, False])
def test_the_text_part_of_a_multimodal_gemma_3_is_served(tmp_path, original_format):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(
        text_config=FAMILIES["gemma3"] | {"vocab_size": VOCAB_SIZE},
        vision_config=vision | {"image_size": 16, "patch_size": 8},
        mm_tokens_per_image=4,
    )
    model = randomize(Gemma3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path, save_original_format=original_format)
    assert_close(logits(tmp_path), oracle_logits(model, TOKENS), atol=2e-4, rtol=0)


@pytest.mark.parametrize(("family", "can_generate"), [("mistral", False), ("gemma2", True), ("gpt2", True)])
def test_a_model_saved_without_its_head_gives_hidden_states(tmp_path, family, can_generate):
    model = tiny_model(family).base_model
    model.save_pretrained(tmp_path)
    stepper = Stepper(tmp_path)
    stepper.step([(0, TOKENS)])
    expected = model(torch.tensor([TOKENS])).last_hidden_state[0].detach()
    assert_close(stepper.model.hidden[: len(TOKENS)], expected, atol=2e-4, rtol=0)
    assert ("generate" in stepper.model.tasks) == can_generate


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llama", lambda t: t | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}),
        ("gpt2", lambda t: t | {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool)}),
        ("gpt2", lambda t: t | {"transformer.h.0.attn.masked_bias": torch.tensor(-1e4)}),
        ("gemma2", lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"].clone()}),
        ("gemma2", lambda t: {name.replace("model.embed_tokens", "lm_head"): each for name, each in t.items()}),
        ("llama", lambda t: {f"_orig_mod.{name}": each for name, each in t.items()}),
        ("llama", lambda t: {f"module.{name}".replace(".mlp", "._orig_mod.mlp"): each for name, each in t.items()}),
    ],
    ids=["frequencies", "mask", "mask value", "tied head twice", "tied head alone", "compiled", "wrapped twice"],
)
def test_harmless_oddities_change_nothing(checkpoint, copy, family, change):
    assert torch.equal(logits(rewrite(copy(family), change)), logits(checkpoint(family)))


def test_a_tied_head_that_was_trained_apart_is_used_as_in_transformers(copy):
    folder = rewrite(copy("gemma2"), lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"].flip(0)})
    assert_close(logits(folder), oracle_logits(oracle_model(folder), TOKENS), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("model.layers.1.mlp.up_proj.weight"), "lack layers.1.mlp.up_proj.weight"),
        (without("lm_head.weight"), "lack lm_head.weight"),
        (lambda t: t | {"model.norm.weight": torch.ones(65)}, "shape [65], but config.json implies [64]"),
        (lambda t: t | {"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, "q_proj.bias, which"),
        (lambda t: t | {"lm_head.weight": t["lm_head.weight"].to(torch.int8)}, "type I8: quantized"),
        (lambda t: t | {"lm_head.weight": t["lm_head.weight"].to(torch.float8_e4m3fn)}, "type F8_E4M3: quantized"),
        (lambda t: t | {"norm.weight": torch.ones(64)}, "stored twice"),
    ],
)
def test_a_wrong_tensor_is_named(copy, change, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        logits(rewrite(copy(), change))


@pytest.mark.parametrize("keep", [0, 4, 100, -1])
def test_a_file_that_is_cut_short_is_named(copy, keep):
    path = copy() / "model.safetensors"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(SetupError, match=r"cannot read .*model\.safetensors.*download it again"):
        logits(path.parent)


def test_pickled_weights_are_refused(copy):
    folder = copy()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(SetupError, match=r"only pytorch_model\.bin\. Only safetensors"):
        logits(folder)


def test_a_loaded_model_no_longer_depends_on_its_files(copy, kernels):
    path = copy() / "model.safetensors"
    stepper = Stepper(path.parent, kernels)
    before = stepper.step([(0, TOKENS[:3])])
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(stepper.step([(0, TOKENS[:3])]), before)


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_elsewhere(checkpoint, monkeypatch, caplog, capfd):
    folder = checkpoint()
    capfd.readouterr()
    monkeypatch.setattr(loader, "_SECONDS_BETWEEN_LINES", 0)
    with caplog.at_level(logging.INFO, "tokenwire_backend"):
        Stepper(folder)
    assert caplog.messages[-1].startswith("Loading weights: 100%")
    assert "\r" not in capfd.readouterr().err

    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with open(terminal, "w") as stderr, open(screen, "rb", buffering=0) as shown, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        Stepper(folder)
        assert re.search(rb"Loading weights: +\d+%\|", shown.read(4096))


def test_the_digest_follows_content_alone(checkpoint, copy, tmp_path):
    original, folder = weights_digest(checkpoint(), []), copy()
    assert weights_digest(folder, []) == original

    weights = folder / "model.safetensors"
    content = bytearray(weights.read_bytes())
    (tmp_path / "blobs").mkdir()
    weights.symlink_to(weights.rename(tmp_path / "blobs" / hashlib.sha256(content).hexdigest()))
    assert weights_digest(folder, []) == original, "as the hub's cache lays it out"

    weights.unlink()
    content[len(content) // 2] ^= 1
    weights.write_bytes(content)
    assert weights_digest(folder, []) != original


def test_the_digest_can_be_abandoned(checkpoint):
    abandoned = threading.Event()
    abandoned.set()
    with pytest.raises(CancelledError):
        weights_digest(checkpoint(), [], abandoned)


def test_the_digest_covers_the_config_and_the_adapters(copy, tmp_path):
    folder = copy()
    one, two = (tiny_adapter(tmp_path / str(seed), folder, seed) for seed in (1, 2))
    choices = [[], [f"a={one}"], [f"b={one}"], [f"a={two}"], [f"a={one}", f"b={two}"]]
    digests = {weights_digest(folder, list(map(load_adapter, adapters_for(folder, each)))) for each in choices}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    assert len(digests | {weights_digest(folder, [])}) == len(choices) + 1
