"""Fills a model's layers from its checkpoint."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch

from tokenwire_backend.layers import Workspace
from tokenwire_backend.models.base import CausalLM
from tokenwire_backend.models.fallback import TransformersModel, open_converted_checkpoint
from tokenwire_backend.parallel import TensorParallelGroup
from tokenwire_backend.weights.adapter_weights import LoraCapacity
from tokenwire_backend.weights.assembly import loaded_bytes, matrix_bytes
from tokenwire_backend.weights.checkpoint import CheckpointWeights
from tokenwire_backend.weights.dummy import DummyWeights
from tokenwire_backend.weights.formats import STALE_NOTE
from tokenwire_backend.weights.formats.base import APPLIED_AT_LOAD
from tokenwire_backend.weights.formats.gguf import GgufConfig
from tokenwire_backend.weights.gguf_checkpoint import GgufWeights
from tokenwire_backend.weights.loader import WeightLoader, WeightSource, loading_progress
from tokenwire_backend.weights.safetensors_files import FLOATS, SafetensorsFiles, weight_files
from tokenwire_backend.weights.staging import release_freed_memory
from tokenwire_backend.weights.store import WeightStore
from tokenwire_kernels.ops import Kernels

log = logging.getLogger(__name__)

_NO_ADAPTERS = LoraCapacity()


def load_weights(
    model: CausalLM,
    folder: Path | None,
    kernels: Kernels,
    group: TensorParallelGroup,
    *,
    dtype: torch.dtype,
    quantization: str | None = None,
    lora: LoraCapacity = _NO_ADAPTERS,
    max_tokens: int,
    max_model_len: int,
    padded_steps: bool = False,
    reserve: Callable[[int], None] | None = None,
) -> None:
    """With no `folder`, the weights are random. `max_tokens` is the most that a step will hold.

    `quantization` is the flag's value. `reserve` gets the bytes that the weights will take, before any is read.
    """
    stored = model.config.quantization
    source = DummyWeights(model.weight_map, dtype, stored) if folder is None else open_checkpoint(model, folder, dtype)
    layouts, own = {spec: source.layouts(spec) for spec in model.weight_map.matrices()}, model.own_weights
    in_use = dict.fromkeys(layout for by_slice in layouts.values() for layout in by_slice if layout)
    at_load = None if in_use else APPLIED_AT_LOAD.get(quantization)
    model.quantization = stored.method if in_use else at_load
    if reserve:
        reserve(loaded_bytes(own, layouts.__getitem__, dtype, at_load) + lora.num_bytes(own, dtype))
    if group.rank == 0:
        notes = [STALE_NOTE] if stored.settings and not in_use else [layout.note for layout in in_use]
        for note in filter(None, dict.fromkeys(notes)):
            log.warning("%s", note)

    workspace = Workspace(kernels, group, kernels.activation_dtype(dtype), max_tokens, padded_steps=padded_steps)
    store = WeightStore(kernels, dtype, at_load, model.own_tables, lora)
    sizes = {spec: matrix_bytes(spec, layouts[spec], dtype, at_load) for spec in own.matrices()}
    with loading_progress(sum(sizes.values()), shown=group.rank == 0) as advance:
        model.load_layers(WeightLoader(source, store, max_model_len, lambda spec: advance(sizes[spec])), workspace)
    release_freed_memory()


def open_checkpoint(model: CausalLM, folder: Path, dtype: torch.dtype) -> WeightSource:
    """Also settles whether the head is tied: what a checkpoint holds may disagree with its config."""
    if isinstance(model, TransformersModel):
        return open_converted_checkpoint(model, folder, dtype, may_lack_head=_is_embedding_model(model, folder))
    if isinstance(model.config.quantization, GgufConfig):
        return GgufWeights(model.config.quantization, model.weight_map, dtype, model.config.heads.head_dim)
    files, head = SafetensorsFiles(weight_files(folder), model.weight_map.model_name), model.lm_head
    embedding_name, head_name = (f"{spec.slices[0].module}.weight" for spec in (head.embedding.spec, head.spec))
    tied_in_config = head.tied
    if tied_in_config and head_name in files.tensors and embedding_name not in files.tensors:
        files.tensors[embedding_name] = files.tensors.pop(head_name)
    if any(name.startswith(head_name.removesuffix("weight")) for name in files.tensors):
        head.tied = False
    elif not tied_in_config and _is_embedding_model(model, folder):
        head.tied, model.tasks = True, frozenset({"pool"})
    source = CheckpointWeights(files, model.weight_map, dtype, model.config.quantization)

    tables = [files.tensors.get(name) for name in (embedding_name, head_name)]
    if tied_in_config and all(table and table.dtype in FLOATS for table in tables):
        # The tied head is stored twice. If the two copies differ, it was trained apart, and transformers uses it.
        own = head.spec.slices[0].rows
        with files.reading() as read:
            rows = (slice(own.start, own.stop),)
            head.tied = torch.equal(read(embedding_name, rows), read(head_name, rows))
    return source


def _is_embedding_model(model: CausalLM, folder: Path) -> bool:
    """Whether the checkpoint was saved without its head on purpose."""
    headless = any(name.endswith("Model") and "LMHead" not in name for name in model.config.architectures)
    return headless or (folder / "modules.json").exists()
