"""How a sequence's hidden states become one embedding, by the checkpoint's sentence-transformers files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tokenwire._common.checkpoint import read_json
from tokenwire.errors import SetupError

Mode = Literal["last", "mean"]

_MODES: dict[str, Mode] = {"lasttoken": "last", "mean_tokens": "mean", "mean": "mean"}


@dataclass(frozen=True)
class Pooling:
    mode: Mode = "last"
    normalize: bool = True


def read_pooling(folder: Path) -> Pooling:
    """Without modules.json, the last token's state, scaled to length 1."""
    path = folder / "modules.json"
    if not path.exists():
        return Pooling()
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
    return Pooling(_read_mode(modules[1][1] / "config.json"), normalize="Normalize" in kinds)


def _read_mode(path: Path) -> Mode:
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
