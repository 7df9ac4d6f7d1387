"""PEFT LoRA adapters. One is applied exactly as peft would apply it, or refused by name at start-up.

Experts come in two forms. With transformers 4 each had modules of its own. Since 5 they are stacked in two
parameters, and peft stores one A of [experts * rank, in] and one B of [out, rank * experts] for each.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from tokenwire._common.checkpoint import locate, read_json
from tokenwire.errors import SetupError
from tokenwire_backend.models.layout import Layout, MatrixPlan, Piece
from tokenwire_backend.models.settings import Settings
from tokenwire_backend.models.shards import FLOATS, Shards, weight_files
from tokenwire_backend.models.spec import ModelSpec
from tokenwire_kernels.ops import LoraStack

_FACTOR = re.compile(r"(.+)\.lora_[AB]\.weight")
_STACK = re.compile(r"(.+\.experts)(\.base_layer)?")  # a second parameter's wrapper goes round the first's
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
    source: str  # its tensors are {source}.lora_A.weight and {source}.lora_B.weight
    rank: int
    scale: float
    # Where they hold a stack of experts:
    expert: int = 0
    experts: int = 1
    first_row: int = 0  # of B, which has the gate's rows and then the up projection's

    def factors(self, read: Callable[[str], Tensor], piece: Piece) -> tuple[Tensor, Tensor]:
        """A [rank, columns] and the scaled B [rows, rank] of a piece of the module."""
        a = read(f"{self.source}.lora_A.weight")[self.expert * self.rank : (self.expert + 1) * self.rank]
        b = read(f"{self.source}.lora_B.weight")[self.first_row :, self.expert :: self.experts]
        rows, columns = piece.rows, piece.columns
        return a[:, columns.start : columns.stop], b[rows.start : rows.stop].float() * self.scale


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


def stack_updates(adapters: Sequence[Adapter], plan: MatrixPlan) -> LoraStack | None:
    """The updates to one matrix. Each A in it gets its own run of the rank, so B is block-diagonal."""
    experts = plan.experts or 1
    updates = [
        [adapter.updates.get(piece.module.format(expert)) for piece in plan.pieces]
        for adapter in adapters
        for expert in range(experts)
    ]
    ranks = [{update.source: update.rank for update in each if update} for each in updates]
    if not (widest := max((sum(each.values()) for each in ranks), default=0)):
        return None
    (rows, columns), heights = plan.shape[-2:], [len(piece.rows) for piece in plan.pieces]
    a, b = torch.zeros(len(updates), widest, columns), torch.zeros(len(updates), rows, widest)
    for number, adapter in enumerate(adapters):
        with adapter.shards.reading() as read:
            whole = cache(lambda name: read(name, ()))  # stacked experts share their tensors
            for index in range(number * experts, (number + 1) * experts):
                starts = dict(zip(ranks[index], accumulate(ranks[index].values(), initial=0), strict=False))
                targets = torch.split(b[index], heights)
                for piece, update, target in zip(plan.pieces, updates[index], targets, strict=True):
                    if update:
                        run = slice(starts[update.source], starts[update.source] + update.rank)
                        a[index, run], target[:, run] = update.factors(whole, piece)
    return LoraStack(a, b)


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
    sources = {}
    for short, stored in shards.tensors.items():
        match = _FACTOR.fullmatch(short)
        stack = match and _STACK.fullmatch(match[1])
        if not match or (f"{stack[1]}.0.{spec.names.expert[0]}" if stack else match[1]) not in shapes:
            raise SetupError(
                f"it holds {stored.name}, but an adapter can update only the attention, MLP, router and expert "
                f"matrices of this model's {spec.num_layers} layers. Was it trained on this model? {_MERGE}"
            )
        if stored.dtype not in FLOATS:
            raise SetupError(f"{stored.name} has the type {stored.dtype}: save the adapter unquantized")
        sources[match[1]] = stored.name.removeprefix("base_model.model.").rsplit(".", 2)[0]

    updates: dict[str, Update] = {}
    for source, path_in_model in sources.items():
        if _STACK.fullmatch(source):
            found = _read_stack(config, shards, source, path_in_model, spec)
        else:
            found = {source: _read_update(config, shards, source, path_in_model, shapes[source])}
        if twice := found.keys() & updates.keys():
            raise SetupError(f"it holds two updates to {min(twice)}: save the adapter again")
        updates |= found
    if not updates:
        raise SetupError(f"the weights in {folder} are empty: save the adapter again")
    return Adapter(name, folder, shards, updates)


def _read_update(
    config: Settings, shards: Shards, source: str, target: str, shape: tuple[int, int], experts: int = 1
) -> Update:
    """`target` is peft's name for the module or parameter, and `shape` is [out, in]."""
    # A module that is targeted through its weight, as a router is, goes by that name in the patterns.
    by_weight = any(f".{target}.weight".endswith(f".{each}") for each in config.items("target_parameters"))
    key = f"{target}.weight" if by_weight else target
    rank = int(_for_module(config, "rank_pattern", key, config.count("r", 8)))
    alpha = _for_module(config, "alpha_pattern", key, config.number("lora_alpha", 8))
    for factor, needed in (("A", (experts * rank, shape[1])), ("B", (shape[0], experts * rank))):
        found = shards.tensors.get(f"{source}.lora_{factor}.weight")
        if found is None or found.shape != needed:
            raise SetupError(
                f"{target}.lora_{factor} {f'has the shape {list(found.shape)}' if found else 'is missing'}, "
                f"but this model and rank {rank} need {list(needed)}: check that it was trained on this model"
            )
    return Update(source, rank, alpha / (rank**0.5 if config.flag("use_rslora") else rank), experts=experts)


def _read_stack(config: Settings, shards: Shards, source: str, path: str, spec: ModelSpec) -> dict[str, Update]:
    """The updates in one stacked parameter, by the modules that its experts would have on their own."""
    hidden, inner, (gate, up, down) = spec.hidden_size, spec.expert_size, spec.names.expert
    # The tensors' names do not say which parameter they are for, but the two never have the same shape.
    a, b = (shards.tensors.get(f"{source}.lora_{factor}.weight") for factor in "AB")
    if a and b and (*b.shape[:1], *a.shape[1:]) == (hidden, inner):
        parameter, shape, parts = "down_proj", (hidden, inner), [down]
    else:
        parameter, shape, parts = "gate_up_proj", (2 * inner, hidden), [gate, up]
    target = f"{path.removesuffix('.base_layer')}.{parameter}"
    update = _read_update(config, shards, source, target, shape, spec.experts)
    return {
        f"{source.removesuffix('.base_layer')}.{expert}.{part}": replace(update, expert=expert, first_row=place * inner)
        for expert in range(spec.experts)
        for place, part in enumerate(parts)
    }


def _adaptable_modules(spec: ModelSpec) -> dict[str, tuple[int, int]]:
    matrices = [matrix for layer in Layout(spec).layers for matrix in layer.matrices()]
    return {
        piece.module.format(expert): piece.shape
        for matrix in matrices
        for piece in matrix.pieces
        for expert in range(matrix.experts or 1)
    }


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
