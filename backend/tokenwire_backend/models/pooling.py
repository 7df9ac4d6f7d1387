"""How a sequence's hidden states become one vector, as the checkpoint's sentence-transformers files say."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from tokenwire._common.checkpoint import read_json
from tokenwire._common.gguf.finding import is_gguf
from tokenwire._common.gguf.header import read_header
from tokenwire.errors import SetupError
from tokenwire_backend.layers.host import HOST_ACTIVATIONS, Dense, on_host
from tokenwire_backend.weights.file_hashes import file_sha256
from tokenwire_backend.weights.json_config import JsonConfig

# By sentence-transformers' names, old and new, in the order in which it joins several.
_MODES = {
    "cls_token": "cls",
    "cls": "cls",
    "max_tokens": "max",
    "max": "max",
    "mean_tokens": "mean",
    "mean": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt",
    "weightedmean_tokens": "weighted_mean",
    "weightedmean": "weighted_mean",
    "lasttoken": "last",
}
_GGUF_MODES = {1: "mean", 2: "cls", 3: "last"}
_FLAG_MODES = {"LAST": "last", "MEAN": "mean", "CLS": "cls"}


@dataclass(frozen=True)
class PoolingConfig:
    mode: str = "last"  # or several, joined by +, whose vectors are concatenated
    normalize: bool = True
    include_prompt: bool = True
    dense: tuple[Dense, ...] = ()
    dense_hashes: tuple[str, ...] = ()
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str = ""
    lower_case: bool = False

    @property
    def modes(self) -> list[str]:
        return self.mode.split("+")

    @property
    def identity(self) -> dict[str, Any]:
        """Its part of the model's digest. Batch runs resume by that, so a setting counts only where it is used."""
        default_prompt = self.prompts.get(self.default_prompt_name)
        others = {"dense": self.dense_hashes, "prompt": default_prompt, "lower_case": self.lower_case}
        return {"mode": self.mode, "normalize": self.normalize} | {name: each for name, each in others.items() if each}

    def size(self, hidden_size: int) -> int:
        return len(self.dense[-1].weight) if self.dense else hidden_size * len(self.modes)

    def positions(self, prompt_len: int, instruction_tokens: int = 0) -> range:
        """The positions whose hidden states are pooled."""
        first = 0 if self.include_prompt else min(instruction_tokens, prompt_len - 1)
        return range(prompt_len - 1 if self.mode == "last" else first, first + 1 if self.mode == "cls" else prompt_len)


def read_pooling(folder: Path, overrides: Mapping[str, Any] | None = None, default_mode: str = "last") -> PoolingConfig:
    """`overrides` is --pooler-config. vLLM has renamed both of its keys, and either name is taken."""
    saved = _read_gguf(folder, default_mode) if is_gguf(folder) else _read_modules(folder, default_mode)
    aliases = {"seq_pooling_type": "pooling_type", "use_activation": "normalize"}
    given = JsonConfig(overrides or {}, "--pooler-config", aliases=aliases)
    mode = given.choice("pooling_type", _FLAG_MODES) if "pooling_type" in given else saved.mode
    normalize = given.flag("normalize", saved.normalize)
    for key in given.unread():
        given.refuse(key, "only pooling_type and normalize can be set")
    return replace(saved, mode=mode, normalize=normalize)


def saved_max_length(folder: Path | None) -> int:
    """The length to which sentence-transformers cuts texts, or 0. Its newer versions leave that to the tokenizer."""
    if folder is None or not (folder / "modules.json").exists():
        return 0
    text, tokenizer = (_json_config(folder / name) for name in ("sentence_bert_config.json", "tokenizer_config.json"))
    return int(text.optional("max_seq_length") or tokenizer.optional("model_max_length"))


def pooling_notes(folder: Path) -> list[str]:
    """What sentence-transformers would do for this checkpoint, and is not done here."""
    path = folder / "sentence_bert_config.json"
    if is_gguf(folder) or "message" not in _json_config(path).section("modality_config"):
        return []
    return ["sentence-transformers puts this model's texts through its chat template. Here they are embedded as given"]


def check_dense_sizes(pooling: PoolingConfig, hidden_size: int) -> None:
    size = hidden_size * len(pooling.modes)
    for layer in pooling.dense:
        if layer.weight.shape[1] != size:
            raise SetupError(f"a Dense module in modules.json takes {layer.weight.shape[1]} features, but gets {size}")
        size = len(layer.weight)


def _read_gguf(path: Path, default_mode: str) -> PoolingConfig:
    header = read_header(path)
    key = f"{header.require('general.architecture', str)}.pooling_type"
    if (mode := ({0: default_mode} | _GGUF_MODES).get(header.get(key, int, 0))) is None:
        header.refuse(key, "only pooling by the mean (1), the first token (2) or the last (3) is supported")
    return PoolingConfig(mode)


def _read_modules(folder: Path, default_mode: str) -> PoolingConfig:
    """Without modules.json, one token's state, scaled to length 1."""
    path = folder / "modules.json"
    if not path.exists():
        return PoolingConfig(default_mode)
    try:
        modules = [(each["type"].rsplit(".", 1)[-1], folder / each["path"]) for each in json.loads(path.read_bytes())]
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        raise SetupError(f"{path} must be a JSON list of modules, each with a type and a path") from None
    kinds = [kind for kind, _ in modules]
    dense, normalize = [module for kind, module in modules if kind == "Dense"], kinds[-1:] == ["Normalize"]
    if kinds != ["Transformer", "Pooling"] + ["Dense"] * len(dense) + ["Normalize"] * normalize:
        raise SetupError(
            f"{path} lists the modules {', '.join(kinds)}, but only Transformer, Pooling, Dense and Normalize can be "
            "applied, in that order. Remove the file to serve the model without them"
        )
    pooling, text, usage = (
        _read_config(modules[1][1] / "config.json"),
        _json_config(folder / "sentence_bert_config.json"),
        _json_config(folder / "config_sentence_transformers.json"),
    )
    return PoolingConfig(
        mode=_read_mode(pooling),
        normalize=normalize,
        include_prompt=pooling.flag("include_prompt", True),
        dense=tuple(map(_read_dense, dense)),
        dense_hashes=tuple(file_sha256(module / "model.safetensors") for module in dense),
        prompts={name: str(prompt or "") for name, prompt in usage.section("prompts").values.items()},
        default_prompt_name=str(usage.get("default_prompt_name", "")),
        lower_case=text.flag("do_lower_case"),
    )


def _read_mode(config: JsonConfig) -> str:
    # Older versions write a flag for each mode, and newer ones a name or a list of names.
    named = config.get("pooling_mode") or [name for name in _MODES if config.get(f"pooling_mode_{name}")]
    names = [str(name) for name in (named if isinstance(named, list) else [named])]
    if not names or not set(names) <= _MODES.keys():
        asked = " and ".join(names) or "nothing"
        raise SetupError(f"{config.source} asks for pooling by {asked}: the known modes are {', '.join(_MODES)}")
    return "+".join(_MODES[name] for name in names)


def _read_dense(module: Path) -> Dense:
    config, path = _read_config(module / "config.json"), module / "model.safetensors"
    activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2].lower()
    if activation not in HOST_ACTIVATIONS:
        config.refuse("activation_function", f"the supported ones are {', '.join(HOST_ACTIVATIONS)}")
    if config.flag("use_residual"):
        config.refuse("use_residual", "a Dense module with a residual is not supported")
    try:
        tensors = {name: on_host(tensor) for name, tensor in load_file(path).items()}
        weight, bias = tensors["linear.weight"], tensors.get("linear.bias")
    except (OSError, SafetensorError, KeyError) as error:
        raise SetupError(f"cannot read the Dense module's weights from {path}: {error}") from None
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise SetupError(f"{path} does not hold a linear layer's weight and bias")
    return Dense(weight, bias, activation)


def _read_config(path: Path) -> JsonConfig:
    if not path.exists():
        raise SetupError(f"modules.json lists a module, but there is no {path}: download the checkpoint again")
    return _json_config(path)


def _json_config(path: Path) -> JsonConfig:
    return JsonConfig(read_json(path), str(path))
