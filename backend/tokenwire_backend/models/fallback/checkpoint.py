"""Presents a checkpoint's tensors as the fallback's layers ask for them. Our usual readers then check and load them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenwire.errors import SetupError
from tokenwire_backend.models.fallback.config import TransformersConfig
from tokenwire_backend.models.fallback.conversion import NameConversion
from tokenwire_backend.models.fallback.experts import ExpertStack
from tokenwire_backend.models.fallback.model import TransformersModel
from tokenwire_backend.weights.checkpoint import CheckpointWeights
from tokenwire_backend.weights.loader import WeightSource
from tokenwire_backend.weights.safetensors_files import (
    FLOATS,
    ReadTensor,
    SafetensorsFiles,
    TensorIndex,
    TensorInfo,
    weight_files,
)
from tokenwire_backend.weights.specs import without_prefix

# Buffers that older versions of transformers saved, and layers that predict further tokens.
_NEVER_USED = re.compile(r"inv_freq$|position_ids$|(attn|attention)\.(masked_)?bias$|(^|\.)mtp[._]")
_QUANTIZED_SUFFIX = re.compile(r"(?<=\.weight)_[a-z]\w*$")

_Source = Callable[[ReadTensor], Tensor]


def open_converted_checkpoint(
    model: TransformersModel, folder: Path, dtype: torch.dtype, *, may_lack_head: bool
) -> WeightSource:
    """Also settles which weights are tied: what a checkpoint holds may disagree with its config."""
    config, anatomy = model.config, model.config.anatomy
    files = _TensorViews(folder, config.conversion.rename)
    _drop_unused(files, config, converted=False)
    _apply_converters(files, config.conversion)
    _drop_unused(files, config, converted=True)
    for name, stack in anatomy.experts.items():
        _unstack_experts(files, name, stack)

    ties = _settle_ties(files, config)
    heads = [name for name, use in anatomy.matrices.items() if use.kind == "head" and name not in ties]
    if may_lack_head and len(heads) == 1 and not files.has_weight(heads[0]):
        ties[heads[0]] = next(name for name, use in anatomy.matrices.items() if use.kind == "embedding")
        model.tasks = frozenset({"pool"})
    model.tie(ties)

    for name, shape in anatomy.tensors.items():
        if name in files.tensors and files.tensors[name].shape == shape:
            files.add_view(name, name, torch.flatten)
    files.rename(without_prefix)
    return CheckpointWeights(files, model.weight_map, dtype, config.quantization)


class _TensorViews(SafetensorsFiles):
    """Each tensor is a function of the stored ones, and is computed when it is read."""

    def __init__(self, folder: Path, rename: Callable[[str], str]) -> None:
        self._stored = SafetensorsFiles(weight_files(folder), rename)
        self.folder, self.tensors = self._stored.folder, dict(self._stored.tensors)
        self.sources: dict[str, _Source] = {name: partial(_read_whole, name) for name in self.tensors}

    def add(self, name: str, info: TensorInfo, source: _Source) -> None:
        self.tensors[name], self.sources[name] = info, source

    def add_view(self, name: str, original: str, view: Callable[[Tensor], Tensor] = lambda x: x) -> None:
        info, source = self.tensors[original], self.sources[original]
        self.add(name, replace(info, shape=tuple(view(_blank(info)).shape)), lambda read: view(source(read)))

    def rename(self, rename: Callable[[str], str]) -> None:
        self.sources = {rename(name): self.sources[name] for name in self.tensors}
        self.tensors = {rename(name): info for name, info in self.tensors.items()}

    def has_weight(self, weight_name: str) -> bool:
        """In floats or quantized, under any of a format's names."""
        module = weight_name.removesuffix("weight")
        return any(name.startswith(module) and name != f"{module}bias" for name in self.tensors)

    @contextmanager
    def reading(self) -> Iterator[ReadTensor]:
        with self._stored.reading() as read_stored:

            def read(name: str, index: TensorIndex) -> Tensor:
                return self.sources[name](read_stored)[index]

            yield read


def _drop_unused(files: _TensorViews, config: TransformersConfig, *, converted: bool) -> None:
    """Leaves any tensor that may belong to the text model, so that one with no use there is refused."""
    anatomy, text = config.anatomy, config.hf_config.get_text_config()
    wanted = {*anatomy.matrices, *anatomy.tensors, *anatomy.ties.values()}
    owners = {name.rpartition(".")[0] for name in wanted}
    unused_owners = {name.rpartition(".")[0] for name in anatomy.unused} - owners
    predicts_further = any(value and re.search("nextn|mtp", key) for key, value in vars(text).items())

    def is_unused(name: str) -> bool:
        owner, layer = name.rpartition(".")[0], re.search(r"layers\.(\d+)\.", name)
        if name in wanted:
            return False
        if name in anatomy.unused or _NEVER_USED.search(name) or config.conversion.is_ignored(name):
            return True
        if owner in unused_owners - anatomy.experts.keys() or owner in owners:
            return owner not in owners
        if predicts_further and layer and int(layer[1]) >= config.num_layers:
            return True
        return converted and text is not config.hf_config and not name.startswith(f"{anatomy.decoder}.")

    files.tensors = {name: info for name, info in files.tensors.items() if not is_unused(name)}


def _apply_converters(files: _TensorViews, conversion: NameConversion) -> None:
    """A quantized weight's scales, such as `weight_scale_inv`, are converted as their weight is."""
    groups: defaultdict[tuple[Any, str, str], defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(files.tensors, key=_in_numeric_order):
        weight = _QUANTIZED_SUFFIX.sub("", name)
        if found := conversion.find_converter(weight):
            rule, pattern, target = found
            groups[rule, target, name.removeprefix(weight)][pattern].append(name)

    latest: dict[tuple[str, str], dict[str, Tensor]] = {}  # a result is read in many slices, one after another

    def convert(
        rule: Any, key: tuple[str, str], sources: Mapping[str, list[_Source]], result: str, read: ReadTensor
    ) -> Tensor:
        if key not in latest:
            for old in list(latest)[:-3]:
                del latest[old]
            tensors = {pattern: [source(read) for source in each] for pattern, each in sources.items()}
            latest[key] = conversion.convert(rule, key[0], tensors)
        return latest[key][result]

    for (rule, target, suffix), names in groups.items():
        sources = {pattern: [files.sources[name] for name in each] for pattern, each in names.items()}
        infos = {pattern: [files.tensors.pop(name) for name in each] for pattern, each in names.items()}
        first = next(iter(infos.values()))[0]
        try:
            blanks = conversion.convert(rule, target, {key: list(map(_blank, each)) for key, each in infos.items()})
        except Exception as error:
            raise SetupError(f"{first.name} in {first.path} cannot be converted to {target}: {error}") from None
        for result, blank in blanks.items():
            source = partial(convert, rule, (target, suffix), sources, result)
            files.add(result + suffix, replace(first, shape=tuple(blank.shape)), source)


def _unstack_experts(files: _TensorViews, module: str, stack: ExpertStack) -> None:
    def part_of(expert: int, part: int, num_parts: int, stacked: Tensor) -> Tensor:
        matrix = stacked[expert].T if stack.transposed and stacked.ndim == 3 else stacked[expert]
        return matrix.tensor_split(num_parts)[part] if matrix.numel() > 1 else matrix

    for parameter, parts in stack.parameters.items():
        for suffix in ("", "_scale", "_scale_inv"):
            name = f"{module}.{parameter}{suffix}"
            if name in files.tensors and files.tensors[name].shape[:1] == (stack.count,):
                for expert in range(stack.count):
                    for index, part in enumerate(parts):
                        view = partial(part_of, expert, index, len(parts))
                        files.add_view(f"{module}.{expert}.{part}.weight{suffix}", name, view)
                del files.tensors[name]


def _settle_ties(files: _TensorViews, config: TransformersConfig) -> dict[str, str]:
    """The matrices that share their weights. As in transformers, two stored copies that differ are not tied."""
    anatomy, ties = config.anatomy, {}
    for name, original in anatomy.ties.items():
        if name in files.tensors and not files.has_weight(original):
            files.add_view(original, name)
        if name in files.tensors and original in files.tensors:
            with files.reading() as read:
                are_floats = all(files.tensors[each].dtype in FLOATS for each in (name, original))
                if not (are_floats and torch.equal(read(name, ()), read(original, ()))):
                    continue
        elif files.has_weight(name):
            continue
        if name in anatomy.matrices and original in anatomy.matrices:
            ties[name] = original
            files.tensors.pop(name, None)
        elif original in files.tensors and name not in anatomy.unused:
            files.add_view(name, original)
    for name in anatomy.unused:
        files.tensors.pop(name, None)
    return ties


def _read_whole(name: str, read: ReadTensor) -> Tensor:
    return read(name, ())


def _blank(info: TensorInfo) -> Tensor:
    return torch.empty(info.shape, device="meta")


def _in_numeric_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)
