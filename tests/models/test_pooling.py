import json

import pytest

from tests.support.tiny import sentence_transformers_files
from tokenwire.errors import SetupError
from tokenwire_backend.models import PoolingConfig, read_pooling


def test_a_plain_checkpoint_pools_its_last_token(tmp_path):
    assert read_pooling(tmp_path) == PoolingConfig("last", normalize=True)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(
    ("config", "mode"),
    [
        ({"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True, "include_prompt": True}, "mean"),
        ({"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}, "last"),
        ({"pooling_mode": "lasttoken"}, "last"),
        ({"pooling_mode": ["mean"]}, "mean"),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, "max+mean"),
    ],
)
def test_sentence_transformers_files_are_followed(tmp_path, config, mode, normalize):
    sentence_transformers_files(tmp_path, config, ["Normalize"] * normalize)
    assert read_pooling(tmp_path) == PoolingConfig(mode, normalize)


@pytest.mark.parametrize(
    ("config", "modules", "named"),
    [
        ({"pooling_mode": "median"}, [], "median"),
        ({}, [], "nothing"),
        ({"pooling_mode": "mean"}, ["Normalize", "Dense"], "Normalize, Dense"),
        ({"pooling_mode": "mean"}, ["Dense"], "2_Dense"),
    ],
)
def test_other_pooling_is_refused_by_name(tmp_path, config, modules, named):
    sentence_transformers_files(tmp_path, config, modules)
    with pytest.raises(SetupError, match=named):
        read_pooling(tmp_path)


def test_broken_files_are_named(tmp_path):
    sentence_transformers_files(tmp_path, {})
    (tmp_path / "1_Pooling" / "config.json").unlink()
    with pytest.raises(SetupError, match="1_Pooling"):
        read_pooling(tmp_path)
    for content in ("[", json.dumps({"type": "x"}), json.dumps([{"type": 1, "path": ""}])):
        (tmp_path / "modules.json").write_text(content)
        with pytest.raises(SetupError, match="must be a JSON list"):
            read_pooling(tmp_path)
