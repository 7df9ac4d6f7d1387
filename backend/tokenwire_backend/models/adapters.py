"""PEFT LoRA adapters. One is applied exactly as peft would apply it, or refused by name at start-up."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from tokenwire.checkpoint import locate, read_json
from tokenwire.errors import SetupError
from tokenwire_backend.models.layout import Layout, MatrixPlan
from tokenwire_backend.models.settings import Settings
from tokenwire_backend.models.shards import FLOATS, Shards, weight_files
from tokenwire_backend.models.spec import ModelSpec
from tokenwire_kernels.ops import Lora

_FACTOR = re.compile(r"(.+)\.lora_[AB]\.weight")
_MERGE = "Merge the adapter into its base model with peft's merge_and_unload, and serve that"

# Notes, settings for training, and choices of modules, which the tensors themselves show.
_HARMLESS = (
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "peft_version", "inference_mode"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "runtime_config", "ensure_weight_tying"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    "fan_in_fan_out",  # describes the base weight; A and B are stored the same either way
)


@dataclass(frozen=True)
class Update:
    rank: int
    scale: float


@dataclass(frozen=True)
class Adapter:
    name: str
    folder: Path
    shards: Shards
    updates: Mapping[str, Update]  # by module

    @property
    def rank(self) -> int:
        return max(update.rank for update in self.updates.values())


def read_adapters(lora_modules: Sequence[str], spec: ModelSpec) -> list[Adapter]:
    """Checks each NAME=PATH against the model, reading no more than headers."""
    adapters: list[Adapter] = []
    for entry in lora_modules:
        name, _, path = entry.partition("=")
        if not name or not path:
            raise SetupError(f"--lora-modules takes NAME=PATH, not {entry!r}")
        if any(adapter.name == name for adapter in adapters):
            raise SetupError(f"--lora-modules names {name!r} twice: give each adapter a name of its own")
        try:
            adapters.append(_read_adapter(name, locate(path, weights=True), spec))
        except SetupError as error:
            raise SetupError(f"cannot load the adapter {name!r}: {error}") from None
    return adapters


def stack_updates(adapters: Sequence[Adapter], plan: MatrixPlan) -> Lora | None:
    """The updates to one matrix. Each module in it gets its own run of the rank, so B is block-diagonal."""
    modules = list(dict.fromkeys(piece.module for piece in plan.pieces))
    ranks = [[each.updates[name].rank if name in each.updates else 0 for name in modules] for each in adapters]
    if not (widest := max(map(sum, ranks), default=0)):
        return None
    (rows, columns), heights = plan.shape, [len(piece.rows) for piece in plan.pieces]
    a, b = torch.zeros(len(adapters), widest, columns), torch.zeros(len(adapters), rows, widest)
    for index, adapter in enumerate(adapters):
        with adapter.shards.reading() as read:
            for piece, target in zip(plan.pieces, torch.split(b[index], heights), strict=True):
                if update := adapter.updates.get(piece.module):
                    start = sum(ranks[index][: modules.index(piece.module)])
                    run = slice(start, start + update.rank)
                    inputs = slice(piece.columns.start, piece.columns.stop)
                    outputs = slice(piece.rows.start, piece.rows.stop)
                    a[index, run] = read(f"{piece.module}.lora_A.weight", (slice(None), inputs))
                    target[:, run] = read(f"{piece.module}.lora_B.weight", (outputs,)).float() * update.scale
    return Lora(a, b)


def _read_adapter(name: str, folder: Path, spec: ModelSpec) -> Adapter:
    path = folder / "adapter_config.json"
    if not path.exists():
        raise SetupError(f"{folder} has no adapter_config.json: name a folder that peft's save_pretrained wrote")
    config = Settings(read_json(path), str(path))
    config.choice("peft_type", "LORA", {"LORA": None})
    config.choice("bias", "none", {"none": None})
    if config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        config.refuse("init_lora_weights", f"that method changes the base weights too. {_MERGE}")
    config.skip(*_HARMLESS, "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
    for key in config.unread():
        config.refuse(key, f"only plain LoRA is supported. {_MERGE}")

    shards = Shards(weight_files(folder, "adapter_model"), spec.names)
    shapes = _adaptable_modules(spec)
    updates = {}
    for short, stored in shards.tensors.items():
        match = _FACTOR.fullmatch(short)
        if not match or match[1] not in shapes:
            raise SetupError(
                f"it holds {stored.name}, but an adapter can update only the attention and dense MLP matrices of "
                f"this model's {spec.num_layers} layers. Was it trained on this model? {_MERGE}"
            )
        if stored.dtype not in FLOATS:
            raise SetupError(f"{stored.name} has the type {stored.dtype}: save the adapter unquantized")
        module, path_in_model = match[1], stored.name.removeprefix("base_model.model.").rsplit(".", 2)[0]
        rank = int(_for_module(config, "rank_pattern", path_in_model, config.count("r", 8)))
        alpha = _for_module(config, "alpha_pattern", path_in_model, config.number("lora_alpha", 8))
        updates[module] = Update(rank, alpha / (rank**0.5 if config.flag("use_rslora") else rank))
        for factor, shape in (("A", (rank, shapes[module][1])), ("B", (shapes[module][0], rank))):
            found = shards.tensors.get(f"{module}.lora_{factor}.weight")
            if found is None or found.shape != shape:
                raise SetupError(
                    f"{path_in_model}.lora_{factor} {f'has the shape {list(found.shape)}' if found else 'is missing'}, "
                    f"but this model and rank {rank} need {list(shape)}: check that it was trained on this model"
                )
    if not updates:
        raise SetupError(f"the weights in {folder} are empty: save the adapter again")
    return Adapter(name, folder, shards, updates)


def _adaptable_modules(spec: ModelSpec) -> dict[str, tuple[int, int]]:
    matrices = [matrix for layer in Layout(spec).layers for matrix in layer.matrices() if not matrix.experts]
    return {piece.module: piece.shape for matrix in matrices for piece in matrix.pieces}


def _for_module(config: Settings, key: str, module: str, default: float) -> float:
    """The value of the first pattern that matches the module's name, or its last few parts."""
    patterns = config.section(key)
    for pattern in config.get(key, {}):
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return patterns.count(pattern) if key == "rank_pattern" else patterns.number(pattern)
        except re.error as error:
            patterns.refuse(pattern, f"that is no regular expression ({error})")
    return default
