"""The flags that change what is loaded. Each is compared with a checkpoint that was saved that way."""

import json
import shutil

import pytest

from tests.support.engines import request, run
from tests.support.tiny import tiny_adapter
from tokenwire.errors import SetupError
from tokenwire_backend.build import build_backend
from tokenwire_backend.models import PoolingConfig
from tokenwire_backend.models.overrides import override_config
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.plan import plan_model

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
