"""PEFT LoRA adapters. Each is applied exactly as peft would apply it, or is refused by name at start-up.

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
from tokenwire_backend.weights.json_config import JsonConfig
from tokenwire_backend.weights.safetensors_files import FLOATS, SafetensorsFiles, weight_files
from tokenwire_backend.weights.specs import MatrixSpec, WeightMap, WeightSlice
from tokenwire_kernels.ops import LoraStack

_FACTOR = re.compile(r"(.+)\.lora_[AB]\.weight")
_STACK = re.compile(r"(.+\.experts)(\.base_layer)?")  # peft nests the second parameter's wrapper in the first's
_MERGE = "Merge the adapter into its base model with peft's merge_and_unload, and serve that"

# Notes, training settings, and the choice of modules, which the saved tensors already reflect.
_HARMLESS = (
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "peft_version", "inference_mode"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "runtime_config", "ensure_weight_tying"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    "fan_in_fan_out",  # describes the base weight; A and B are stored the same either way
)


@dataclass(frozen=True)
class LoraUpdate:
    source: str  # its tensors are {source}.lora_A.weight and {source}.lora_B.weight
    rank: int
    scale: float
    # Where they hold a stack of experts:
    expert: int = 0
    experts: int = 1
    first_row: int = 0  # of B, which has the gate's rows and then the up projection's

    def factors(self, read: Callable[[str], Tensor], wanted: WeightSlice) -> tuple[Tensor, Tensor]:
        """A [rank, columns] and the scaled B [rows, rank] for a slice of the module's weight."""
        a = read(f"{self.source}.lora_A.weight")[self.expert * self.rank : (self.expert + 1) * self.rank]
        b = read(f"{self.source}.lora_B.weight")[self.first_row :, self.expert :: self.experts]
        rows, columns = wanted.rows, wanted.columns
        return a[:, columns.start : columns.stop], b[rows.start : rows.stop].float() * self.scale


@dataclass(frozen=True)
class LoraAdapter:
    name: str
    folder: Path
    files: SafetensorsFiles
    updates: Mapping[str, LoraUpdate]  # by module

    @property
    def rank(self) -> int:
        return max(update.rank for update in self.updates.values())


def read_adapters(lora_modules: Sequence[str], weights: WeightMap) -> list[LoraAdapter]:
    """Checks each NAME=PATH against the model, reading no more than headers."""
    adapters: list[LoraAdapter] = []
    for entry in lora_modules:
        name, _, path = entry.partition("=")
        if not name or not path:
            raise SetupError(f"--lora-modules takes NAME=PATH, not {entry!r}")
        if any(adapter.name == name for adapter in adapters):
            raise SetupError(f"--lora-modules names {name!r} twice: give each adapter a name of its own")
        try:
            adapters.append(_read_adapter(name, locate(path, weights=True), weights))
        except SetupError as error:
            raise SetupError(f"cannot load the adapter {name!r}: {error}") from None
    return adapters


def stack_updates(adapters: Sequence[LoraAdapter], spec: MatrixSpec) -> LoraStack | None:
    """Every adapter's update to one matrix, by slot. A fused matrix stacks its parts' A, so its B is block-diagonal."""
    experts = spec.experts or 1
    updates = [
        [adapter.updates.get(part.module.format(expert)) for part in spec.slices]
        for adapter in adapters
        for expert in range(experts)
    ]
    ranks = [{update.source: update.rank for update in each if update} for each in updates]
    if not (widest := max((sum(each.values()) for each in ranks), default=0)):
        return None
    (rows, columns), heights = spec.shape[-2:], [len(part.rows) for part in spec.slices]
    a, b = torch.zeros(len(updates), widest, columns), torch.zeros(len(updates), rows, widest)
    for number, adapter in enumerate(adapters):
        with adapter.files.reading() as read:
            whole = cache(lambda name: read(name, ()))  # stacked experts share their tensors
            for index in range(number * experts, (number + 1) * experts):
                starts = dict(zip(ranks[index], accumulate(ranks[index].values(), initial=0), strict=False))
                targets = torch.split(b[index], heights)
                for part, update, target in zip(spec.slices, updates[index], targets, strict=True):
                    if update:
                        run = slice(starts[update.source], starts[update.source] + update.rank)
                        a[index, run], target[:, run] = update.factors(whole, part)
    return LoraStack(a, b)


def _read_adapter(name: str, folder: Path, weights: WeightMap) -> LoraAdapter:
    path = folder / "adapter_config.json"
    if not path.exists():
        raise SetupError(f"{folder} has no adapter_config.json: name a folder that peft's save_pretrained wrote")
    config = JsonConfig(read_json(path), str(path))
    config.choice("peft_type", {"LORA": None}, "LORA")
    config.choice("bias", {"none": None}, "none")
    if config.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        config.refuse("init_lora_weights", f"that method changes the base weights too. {_MERGE}")
    config.skip(*_HARMLESS, "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
    for key in config.unread():
        config.refuse(key, f"only plain LoRA is supported. {_MERGE}")

    files = SafetensorsFiles(weight_files(folder, "adapter_model"), weights.model_name)
    shapes = _adaptable_modules(weights)
    sources = {}
    for short, stored in files.tensors.items():
        match = _FACTOR.fullmatch(short)
        stack = match and _STACK.fullmatch(match[1])
        if not match or not (_expert_slices(weights, stack[1]) if stack else match[1] in shapes):
            raise SetupError(
                f"it holds {stored.name}, but an adapter can update only the attention, MLP, router and expert "
                f"matrices of this model's layers. Was it trained on this model? {_MERGE}"
            )
        if stored.dtype not in FLOATS:
            raise SetupError(f"{stored.name} has the type {stored.dtype}: save the adapter unquantized")
        sources[match[1]] = stored.name.removeprefix("base_model.model.").rsplit(".", 2)[0]

    updates: dict[str, LoraUpdate] = {}
    for source, path_in_model in sources.items():
        if _STACK.fullmatch(source):
            found = _read_stack(config, files, source, path_in_model, weights)
        else:
            found = {source: _read_update(config, files, source, path_in_model, shapes[source])}
        if twice := found.keys() & updates.keys():
            raise SetupError(f"it holds two updates to {min(twice)}: save the adapter again")
        updates |= found
    if not updates:
        raise SetupError(f"the weights in {folder} are empty: save the adapter again")
    return LoraAdapter(name, folder, files, updates)


def _read_update(
    config: JsonConfig, files: SafetensorsFiles, source: str, target: str, shape: tuple[int, int], experts: int = 1
) -> LoraUpdate:
    """`target` is peft's name for the module or parameter, and `shape` is [out, in]."""
    # A module that is targeted through its weight, as a router is, goes by that name in the patterns.
    by_weight = any(f".{target}.weight".endswith(f".{each}") for each in config.items("target_parameters"))
    key = f"{target}.weight" if by_weight else target
    rank = int(_for_module(config, "rank_pattern", key, config.count("r", 8)))
    alpha = _for_module(config, "alpha_pattern", key, config.number("lora_alpha", 8))
    for factor, needed in (("A", (experts * rank, shape[1])), ("B", (shape[0], experts * rank))):
        found = files.tensors.get(f"{source}.lora_{factor}.weight")
        if found is None or found.shape != needed:
            raise SetupError(
                f"{target}.lora_{factor} {f'has the shape {list(found.shape)}' if found else 'is missing'}, "
                f"but this model and rank {rank} need {list(needed)}: check that it was trained on this model"
            )
    return LoraUpdate(source, rank, alpha / (rank**0.5 if config.flag("use_rslora") else rank), experts=experts)


def _read_stack(
    config: JsonConfig, files: SafetensorsFiles, source: str, path: str, weights: WeightMap
) -> dict[str, LoraUpdate]:
    """The updates in one stacked parameter, by the modules that its experts would have if they were stored apart."""
    (experts, gate), (_, up), (_, down) = _expert_slices(weights, source.removesuffix(".base_layer"))
    inner, hidden = gate.shape
    # The tensors' names do not say which parameter they are for, but the two never have the same shape.
    a, b = (files.tensors.get(f"{source}.lora_{factor}.weight") for factor in "AB")
    if a and b and (*b.shape[:1], *a.shape[1:]) == down.shape:
        parameter, shape, parts = "down_proj", down.shape, [down]
    else:
        parameter, shape, parts = "gate_up_proj", (2 * inner, hidden), [gate, up]
    update = _read_update(config, files, source, f"{path.removesuffix('.base_layer')}.{parameter}", shape, experts)
    return {
        part.module.format(expert): replace(update, expert=expert, first_row=index * inner)
        for expert in range(experts)
        for index, part in enumerate(parts)
    }


def _expert_slices(weights: WeightMap, stack: str) -> list[tuple[int, WeightSlice]]:
    """The gate, up and down projections of a module such as `layers.0.mlp.experts`, each with the number of experts."""
    stacks = (spec for spec in weights.matrices() if spec.experts)
    return [(spec.experts, part) for spec in stacks for part in spec.slices if part.module.startswith(f"{stack}.")]


def _adaptable_modules(weights: WeightMap) -> dict[str, tuple[int, int]]:
    return {
        part.module.format(expert): part.shape
        for spec in weights.matrices()
        if spec.adaptable
        for part in spec.slices
        for expert in range(spec.experts or 1)
    }


def _for_module(config: JsonConfig, key: str, module: str, default: float) -> float:
    """The value of the first pattern that matches the module's name, or its last few parts."""
    patterns = config.section(key)
    for pattern in config.get(key, {}):
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return patterns.count(pattern) if key == "rank_pattern" else patterns.number(pattern)
        except re.error as error:
            patterns.refuse(pattern, f"that is no regular expression ({error})")
    return default
