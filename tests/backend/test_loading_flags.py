"""The flags that change what is loaded. Each is compared with a checkpoint that was saved that way."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from tests.support.commands import tokenwire as tokenwire
from tests.support.engines import request, run
from tests.support.processes import serve
from tests.support.text import prepare, served, system, user
from tests.support.tiny import tiny_adapter
from tokenwire.errors import SetupError
from tokenwire_backend.build import build_backend
from tokenwire_backend.models import PoolingConfig
from tokenwire_backend.models.overrides import override_config
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.plan import plan_model
from tokenwire_backend.weights.served_files import read_served_files

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def options(model, **flags):
    return EngineOptions(model=str(model), threads=1, device="cpu", **flags)


def reply(backend):
    return run(backend.engine, request(0, [5, 6, 7], 4, logprobs=1))


def edit(path, **settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def test_hf_overrides_act_as_an_edited_config(tiny, tmp_path):
    edited = shutil.copytree(tiny, tmp_path / "edited")
    edit(edited / "config.json", rope_scaling=YARN)
    plain, saved = build_backend(options(tiny)), build_backend(options(edited))
    overridden = build_backend(options(tiny, hf_overrides={"rope_scaling": YARN}, max_model_len=2048))
    assert reply(overridden) == reply(saved) != reply(plain)
    assert overridden.digest != plain.digest
    with pytest.raises(SetupError, match="with --hf-overrides sets hidden_act"):
        plan_model(options(tiny, hf_overrides={"hidden_act": "cube"}))


@pytest.mark.parametrize(
    ("stored", "overrides", "merged"),
    [
        ({"rope_scaling": {"factor": 8}}, {"rope_parameters": YARN}, {"rope_parameters": YARN}),
        (
            {"rope_parameters": {"rope_theta": 9}},
            {"rope_parameters": YARN},
            {"rope_parameters": {"rope_theta": 9, **YARN}},
        ),
        (
            {"rope_parameters": {"rope_theta": 9}},
            {"rope_theta": 5},
            {"rope_theta": 5, "rope_parameters": {"rope_theta": 5}},
        ),
        ({"text_config": {"a": 1}}, {"a": 2}, {"a": 2, "text_config": {"a": 2}}),
        ({"dtype": "float32"}, {"torch_dtype": "float16"}, {"torch_dtype": "float16"}),
        ({"text_config": {"a": 1, "b": 1}}, {"text_config": {"b": 2}}, {"text_config": {"a": 1, "b": 2}}),
    ],
)
def test_an_override_wins_however_the_file_spells_the_setting(stored, overrides, merged):
    assert override_config(stored, overrides) == merged


def test_dummy_weights_with_another_tokenizer_need_only_a_config(tiny, tmp_path, caplog):
    caplog.set_level("INFO")
    shutil.copy(f"{tiny}/config.json", tmp_path)
    edit(tmp_path / "generation_config.json", eos_token_id=[17], top_k=3)
    dummy = build_backend(options(tmp_path, load_format="dummy", tokenizer=str(tiny)))
    real = build_backend(options(tiny))
    assert reply(dummy) != reply(real) and dummy.digest != real.digest
    assert dummy.files.tokenizer_json == real.files.tokenizer_json
    assert dummy.files.generation_config["top_k"] == 3 and dummy.files.eos_token_ids == [*real.files.eos_token_ids, 17]
    assert all(stage in caplog.text for stage in ("Reading the config", "Making random weights", "Loading the weights"))
    with pytest.raises(SetupError, match="--tokenizer: there is no folder"):
        build_backend(options(tiny, tokenizer="./missing"))


@pytest.mark.parametrize(
    ("config", "size", "eos"),
    [
        ({"vocab_size": 1000, "eos_token_id": 2}, 1000, [2]),
        ({"text_config": {"vocab_size": 30_000, "eos_token_id": [29_999, 7]}, "eos_token_id": -1}, 30_000, [7, 29_999]),
        ({"vocab_size": 257}, 257, [0]),
    ],
)
def test_dummy_weights_with_no_tokenizer_get_a_stand_in_with_a_text_for_every_id(tmp_path, caplog, config, size, eos):
    edit(tmp_path / "config.json", **config)
    files = read_served_files(options(tmp_path, load_format="dummy"), tmp_path)
    tokenizer, model, text = Tokenizer.from_str(files.tokenizer_json), served(files), "Grüße an a 世界\n"
    assert "a stand-in is used" in caplog.text and (tokenizer.get_vocab_size(), files.eos_token_ids) == (size, eos)
    assert len({model.detokenizer[id] for id in range(size)} - {b""}) == size
    assert tokenizer.decode(tokenizer.encode(text).ids) == text
    assert prepare(model, system("Be"), user("Hi")).prompt == "system:\nBe<|end|>\nuser:\nHi<|end|>\nassistant:\n"


def test_only_dummy_weights_get_a_stand_in_and_only_with_room_for_bytes(tmp_path):
    edit(tmp_path / "config.json", vocab_size=100)
    with pytest.raises(SetupError, match="has no tokenizer"):
        read_served_files(options(tmp_path), tmp_path)
    with pytest.raises(SetupError, match="needs a vocab_size from 257"):
        read_served_files(options(tmp_path, load_format="dummy"), tmp_path)


@pytest.mark.slow
def test_a_lone_config_is_served_and_benchmarked(tiny, tmp_path, tokenwire):
    shutil.copy(f"{tiny}/config.json", tmp_path)
    edit(tmp_path / "config.json", vocab_size=32_000)
    with serve(tmp_path, "--load-format", "dummy") as server:
        for target in (("--server", server.address), ("--url", server.url)):
            for form in ("ids", "text", "chat"):
                flags = ["--prompt-form", form, "--num-prompts", 3, "--input-len", 16, "--output-len", 5]
                ran = tokenwire("bench", *target, *flags, "--ignore-eos", "--output", "-")
                assert ran.code == 0, ran.err
                [result] = json.loads(ran.out)["runs"]
                assert (result["succeeded"], result["output_tokens"]) == (3, 15)
        assert "a stand-in is used" in server.logs() and "chat template (a stand-in) " not in server.logs()


def test_pooler_config(tiny):
    given = {"pooling_type": "MEAN", "use_activation": False}
    assert plan_model(options(tiny, pooler_config=given)).pooling == PoolingConfig("mean", normalize=False)
    for refused in ({"pooling_type": "STEP"}, {"step_tag_id": 3}):
        with pytest.raises(SetupError, match=f"--pooler-config sets {min(refused)}"):
            plan_model(options(tiny, pooler_config=refused))


def test_max_lora_rank(tiny, tmp_path):
    tiny_adapter(tmp_path, tiny, r=8)
    modules = (f"tuned={tmp_path}",)
    assert plan_model(options(tiny, lora_modules=modules, max_lora_rank=8)).adapters[0].rank == 8
    with pytest.raises(SetupError, match="'tuned' has rank 8: raise --max-lora-rank"):
        plan_model(options(tiny, lora_modules=modules, max_lora_rank=4))
