"""How a sequence's hidden states become one embedding, as the checkpoint's sentence-transformers files say."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tokenwire._common.checkpoint import read_json
from tokenwire._common.gguf.finding import is_gguf
from tokenwire._common.gguf.header import read_header
from tokenwire.errors import SetupError
from tokenwire_backend.weights.json_config import JsonConfig

PoolingMode = Literal["last", "mean"]

_MODES: dict[str, PoolingMode] = {"lasttoken": "last", "mean_tokens": "mean", "mean": "mean"}
_GGUF_MODES: dict[int, PoolingMode] = {0: "last", 1: "mean", 3: "last"}
_FLAG_MODES: dict[str, PoolingMode] = {"LAST": "last", "MEAN": "mean"}


@dataclass(frozen=True)
class PoolingConfig:
    mode: PoolingMode = "last"
    normalize: bool = True

    def positions(self, prompt_len: int) -> range:
        """The positions whose hidden states are pooled."""
        return range(0 if self.mode == "mean" else prompt_len - 1, prompt_len)


def read_pooling(folder: Path, overrides: Mapping[str, Any] | None = None) -> PoolingConfig:
    """`overrides` is --pooler-config. vLLM has renamed both of its keys, and either name is taken."""
    saved = _read_gguf(folder) if is_gguf(folder) else _read_modules(folder)
    aliases = {"seq_pooling_type": "pooling_type", "use_activation": "normalize"}
    given = JsonConfig(overrides or {}, "--pooler-config", aliases=aliases)
    mode = given.choice("pooling_type", _FLAG_MODES, saved.mode.upper())
    normalize = given.flag("normalize", saved.normalize)
    for key in given.unread():
        given.refuse(key, "only pooling_type and normalize can be set")
    return PoolingConfig(mode, normalize)


def _read_gguf(path: Path) -> PoolingConfig:
    header = read_header(path)
    key = f"{header.require('general.architecture', str)}.pooling_type"
    if (mode := _GGUF_MODES.get(header.get(key, int, 0))) is None:
        header.refuse(key, "only pooling by the mean (1) or the last token (3) is supported")
    return PoolingConfig(mode)


def _read_modules(folder: Path) -> PoolingConfig:
    """Without modules.json, the last token's state, scaled to length 1."""
    path = folder / "modules.json"
    if not path.exists():
        return PoolingConfig()
    try:
        modules = [(each["type"].rsplit(".", 1)[-1], folder / each["path"]) for each in json.loads(path.read_bytes())]
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        raise SetupError(f"{path} must be a JSON list of modules, each with a type and a path") from None
    kinds = [kind for kind, _ in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise SetupError(
            f"{path} lists the modules {', '.join(kinds)}, but only Transformer, Pooling and then Normalize can be "
            "applied. Remove the file to serve the model without them"
        )
    return PoolingConfig(_read_mode(modules[1][1] / "config.json"), normalize="Normalize" in kinds)


def _read_mode(path: Path) -> PoolingMode:
    if not path.exists():
        raise SetupError(f"modules.json lists a Pooling module, but there is no {path}: download the checkpoint again")
    config = read_json(path)
    # Older versions write a flag for each mode, and newer ones a name or a list of names.
    flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on]
    named = config.get("pooling_mode") or flags
    modes = [str(mode) for mode in (named if isinstance(named, list) else [named])]
    if len(modes) != 1 or modes[0] not in _MODES:
        raise SetupError(
            f"{path} asks for pooling by {' and '.join(modes) or 'nothing'}: only lasttoken or mean is supported"
        )
    return _MODES[modes[0]]
