"""PEFT LoRA adapters. Each is applied exactly as peft would apply it, or is refused by name.

Experts come in two forms. With transformers 4 each had modules of its own. Since 5 they are stacked in two
parameters, and peft stores one A of [experts * rank, in] and one B of [out, rank * experts] for each.
"""

import logging
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from tokenwire._common.checkpoint import locate, read_json
from tokenwire.errors import SetupError
from tokenwire_backend.weights.adapter_targets import TARGET_KEYS, is_target_parameter, is_targeted
from tokenwire_backend.weights.json_config import JsonConfig
from tokenwire_backend.weights.safetensors_files import FLOATS, SafetensorsFiles, weight_files
from tokenwire_backend.weights.specs import MatrixSpec, VectorSpec, WeightMap, WeightSlice, unwrapped_name

log = logging.getLogger(__name__)

_FACTOR = re.compile(r"(.+)\.lora_(?:[AB]\.weight|embedding_[AB])")
_PEFT_WRAPPER = re.compile(r"\.(base_layer|modules_to_save)(?=\.(weight|bias)$)")
_STACK = re.compile(r"(.+\.experts)(\.base_layer)?")  # peft nests the second parameter's wrapper in the first's
_MERGE = "Merge the adapter into its base model with peft's merge_and_unload, and serve that"

# Ways to initialise A and B that leave the base weights as they are. PiSSA, OLoRA, LoftQ and others change them.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# Notes, training settings, and lists of saved modules, which the tensors themselves show.
_HARMLESS = (
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "peft_version", "inference_mode"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "runtime_config", "ensure_weight_tying"),
    *("bias", "modules_to_save"),
    "fan_in_fan_out",  # describes the base weight; A and B are stored the same either way
)


@dataclass(frozen=True)
class LoraUpdate:
    source: str  # its tensors are {source}.lora_A.weight and {source}.lora_B.weight
    rank: int
    scale: float
    is_embedding: bool = False  # peft then names and transposes the factors differently
    # Where they hold a stack of experts:
    expert: int = 0
    experts: int = 1
    first_row: int = 0  # of B, which has the gate's rows and then the up projection's
    row_step: int = 1  # 2 where those rows alternate

    def factors(self, read: Callable[[str], Tensor], wanted: WeightSlice) -> tuple[Tensor, Tensor]:
        """A [rank, columns] and the scaled B [rows, rank] for a slice of the module's weight."""
        if self.is_embedding:
            a, b = read(f"{self.source}.lora_embedding_B").T, read(f"{self.source}.lora_embedding_A").T
        else:
            a = read(f"{self.source}.lora_A.weight")[self.expert * self.rank : (self.expert + 1) * self.rank]
            b = read(f"{self.source}.lora_B.weight")[self.first_row :: self.row_step, self.expert :: self.experts]
        rows, columns = wanted.rows, wanted.columns
        return a[:, columns.start : columns.stop], b[rows.start : rows.stop].float() * self.scale


@dataclass(frozen=True)
class LoraAdapter:
    """An adapter that has been checked against the model. Only its headers have been read."""

    name: str
    path: str  # as it was given
    folder: Path
    files: SafetensorsFiles
    updates: Mapping[str, LoraUpdate]  # by module
    saved: Mapping[str, str]  # from the model's tensors that it replaces, such as a bias, to their names in `files`

    @property
    def rank(self) -> int:
        return max((update.rank for update in self.updates.values()), default=0)


def read_adapters(lora_modules: Sequence[str], weights: WeightMap) -> list[LoraAdapter]:
    """Checks each NAME=PATH against the model, reading no more than headers."""
    adapters: list[LoraAdapter] = []
    for entry in lora_modules:
        name, _, path = entry.partition("=")
        if not name or not path:
            raise SetupError(f"--lora-modules takes NAME=PATH, not {entry!r}")
        if any(adapter.name == name for adapter in adapters):
            raise SetupError(f"--lora-modules names {name!r} twice: give each adapter a name of its own")
        adapters.append(read_adapter(name, path, weights))
    return adapters


def read_adapter(name: str, path: str, weights: WeightMap) -> LoraAdapter:
    try:
        return _read_adapter(name, path, weights)
    except SetupError as error:
        raise SetupError(f"cannot load the adapter {name!r}: {error}") from None


def _read_adapter(name: str, path: str, weights: WeightMap) -> LoraAdapter:
    folder = locate(path, weights=True)
    config = _read_config(folder)
    files = SafetensorsFiles(weight_files(folder, "adapter_model"), weights.model_name)
    shapes = _adaptable_modules(weights)
    sources, saved = _sort_tensors(files, weights, shapes)
    updates: dict[str, LoraUpdate] = {}
    for source, target in sources.items():
        if _STACK.fullmatch(source):
            found = _read_stack(config, files, source, target, weights)
        elif is_targeted(config, target):
            found = {source: _read_update(config, files, source, target, shapes[source])}
        else:
            found = {}
        if twice := found.keys() & updates.keys():
            raise SetupError(f"it holds two updates to {min(twice)}: save the adapter again")
        updates |= found
    if not updates and not saved:
        if sources:
            raise SetupError(f"{config.source} targets none of the modules that it has weights for")
        raise SetupError(f"the weights in {folder} are empty: save the adapter again")
    if skipped := sorted(sources.keys() - {update.source for update in updates.values()}):
        message = (
            "The adapter %r has weights for %d modules, such as %s, that its config does not target: they are skipped"
        )
        log.warning(message, name, len(skipped), skipped[0])
    return LoraAdapter(name, path, folder, files, updates, saved)


def _read_config(folder: Path) -> JsonConfig:
    path = folder / "adapter_config.json"
    if not path.exists():
        raise SetupError(f"{folder} has no adapter_config.json: name a folder that peft's save_pretrained wrote")
    config = JsonConfig(read_json(path), str(path))
    config.choice("peft_type", {"LORA": None}, "LORA")
    if config.get("init_lora_weights", True) not in _PLAIN_INITS:
        config.refuse("init_lora_weights", f"that method changes the base weights too. {_MERGE}")
    config.skip(*_HARMLESS, *TARGET_KEYS, "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
    for key in config.unread():
        config.refuse(key, f"only plain LoRA is supported. {_MERGE}")
    return config


def _sort_tensors(
    files: SafetensorsFiles, weights: WeightMap, modules: Container[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the modules that have LoRA factors, each with peft's name for it, and `LoraAdapter.saved`."""
    sources, saved, replaceable = {}, {}, _replaceable_tensors(weights)
    for name, stored in files.tensors.items():
        factor, replaced = _FACTOR.fullmatch(name), _PEFT_WRAPPER.sub("", name)
        stack = factor and _STACK.fullmatch(factor[1])
        if stored.dtype not in FLOATS:
            raise SetupError(f"{stored.name} has the type {stored.dtype}: save the adapter unquantized")
        if factor and (_expert_stacks(weights, stack[1]) if stack else factor[1] in modules):
            sources[factor[1]] = unwrapped_name(stored.name).removeprefix("base_model.model.").rsplit(".lora_", 1)[0]
        elif replaced not in replaceable:
            raise SetupError(
                f"it holds {stored.name}, but an adapter can update only this model's matrices, and replace only its "
                f"embedding, head and biases. Was it trained on this model? {_MERGE}"
            )
        elif stored.shape != replaceable[replaced]:
            raise SetupError(
                f"{stored.name} has the shape {list(stored.shape)}, but this model's is {list(replaceable[replaced])}. "
                f"Were tokens added to the vocabulary, or was it trained on another model? {_MERGE}"
            )
        else:
            saved[replaced] = name
    return sources, saved


def _read_update(
    config: JsonConfig, files: SafetensorsFiles, source: str, target: str, shape: tuple[int, int], experts: int = 1
) -> LoraUpdate:
    """`target` is peft's name for the module or parameter, and `shape` is [out, in]."""
    # A module that is targeted through its weight, as a router is, goes by that name in the patterns.
    key = f"{target}.weight" if is_target_parameter(config, f"{target}.weight") else target
    rank = int(_for_module(config, "rank_pattern", key, config.count("r", 8)))
    alpha = _for_module(config, "alpha_pattern", key, config.number("lora_alpha", 8))
    is_embedding = f"{source}.lora_embedding_A" in files.tensors
    if is_embedding:
        factors = {"lora_embedding_A": (rank, shape[0]), "lora_embedding_B": (shape[1], rank)}
    else:
        factors = {"lora_A.weight": (experts * rank, shape[1]), "lora_B.weight": (shape[0], experts * rank)}
    for factor, needed in factors.items():
        found = files.tensors.get(f"{source}.{factor}")
        if found is None or found.shape != needed:
            problem = f"has the shape {list(found.shape)}" if found else "is missing"
            raise SetupError(
                f"{target}.{factor.removesuffix('.weight')} {problem}, but this model and rank {rank} need "
                f"{list(needed)}: check that it was trained on this model"
            )
    scale = alpha / (rank**0.5 if config.flag("use_rslora") else rank)
    return LoraUpdate(source, rank, scale, is_embedding, experts=experts)


def _read_stack(
    config: JsonConfig, files: SafetensorsFiles, source: str, path: str, weights: WeightMap
) -> dict[str, LoraUpdate]:
    """The updates in one stacked parameter, by the modules that its experts would have if they were stored apart."""
    up, down = _expert_stacks(weights, source.removesuffix(".base_layer"))
    experts, (inner, hidden) = up.experts, up.slices[0].shape
    # The tensors' names do not say which parameter they are for, but the two never have the same shape.
    a, b = (files.tensors.get(f"{source}.lora_{factor}.weight") for factor in "AB")
    if a and b and (*b.shape[:1], *a.shape[1:]) == (hidden, inner):
        spec, shape = down, (hidden, inner)
    else:
        spec, shape = up, (len(up.slices) * inner, hidden)
    target = f"{path.removesuffix('.base_layer')}.{spec.stack_parameter}"
    update = _read_update(config, files, source, target, shape, experts)
    if config.items("target_parameters") and not is_target_parameter(config, target):
        return {}
    gap, row_step = (1, len(spec.slices)) if spec.interleaved else (inner, 1)
    return {
        part.module.format(expert): replace(update, expert=expert, first_row=index * gap, row_step=row_step)
        for expert in range(experts)
        for index, part in enumerate(spec.slices)
    }


def _expert_stacks(weights: WeightMap, module: str) -> list[MatrixSpec]:
    """The up and the down projections of a module such as `layers.0.mlp.experts`."""
    return [spec for spec in weights.matrices() if spec.experts and spec.slices[0].module.startswith(f"{module}.")]


def _adaptable_modules(weights: WeightMap) -> dict[str, tuple[int, int]]:
    return {
        part.module.format(expert): part.shape
        for spec in (*weights.tables, *(spec for spec in weights.matrices() if spec.adaptable))
        for part in spec.slices
        for expert in range(spec.experts or 1)
    }


def _replaceable_tensors(weights: WeightMap) -> dict[str, tuple[int, ...]]:
    """The shapes of the tensors that an adapter may hold its own copy of: the two tables, and every bias."""
    shapes: dict[str, tuple[int, ...]] = {
        f"{spec.slices[0].module}.weight": spec.slices[0].shape for spec in weights.tables
    }
    for spec in weights.specs:
        if isinstance(spec, VectorSpec):
            shapes |= {spec.name: (spec.size,)} if spec.name.endswith(".bias") and spec.adaptable else {}
        elif spec.bias and not spec.experts:
            shapes |= {f"{part.module}.bias": part.shape[:1] for part in spec.slices}
    return shapes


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
