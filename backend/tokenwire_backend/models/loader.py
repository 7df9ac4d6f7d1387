"""Fills a model's layers from its checkpoint."""

from collections.abc import Sequence
from pathlib import Path

import torch

from tokenwire_backend.layers import Workspace
from tokenwire_backend.models.base import CausalLM
from tokenwire_backend.parallel import TensorParallelGroup
from tokenwire_backend.weights.adapters import LoraAdapter
from tokenwire_backend.weights.checkpoint import CheckpointWeights
from tokenwire_backend.weights.dummy import DummyWeights
from tokenwire_backend.weights.loader import WeightLoader, WeightSource, loading_progress
from tokenwire_backend.weights.safetensors_files import SafetensorsFiles, weight_files
from tokenwire_kernels.ops import Kernels
from tokenwire_kernels.weight import Quantization


def load_weights(
    model: CausalLM,
    folder: Path | None,
    kernels: Kernels,
    group: TensorParallelGroup,
    *,
    dtype: torch.dtype,
    quantization: Quantization | None = None,
    adapters: Sequence[LoraAdapter] = (),
    max_tokens: int,
    max_model_len: int,
    padded_steps: bool = False,
) -> None:
    """With no `folder`, the weights are random. `max_tokens` is the most that a step will hold."""
    source = DummyWeights(model.weight_map, dtype) if folder is None else _open_checkpoint(model, folder, dtype)
    workspace = Workspace(kernels, group, kernels.activation_dtype(dtype), max_tokens, padded_steps=padded_steps)
    total_bytes = sum(spec.packed_bytes(dtype, quantization) for spec in model.weight_map.matrices())
    with loading_progress(total_bytes, shown=group.rank == 0) as advance:
        loader = WeightLoader(source, kernels, dtype, quantization, adapters, max_model_len, advance)
        model.load_layers(loader, workspace)


def _open_checkpoint(model: CausalLM, folder: Path, dtype: torch.dtype) -> WeightSource:
    """Also settles whether the head is tied: what a checkpoint holds may disagree with its config."""
    files, head = SafetensorsFiles(weight_files(folder), model.weight_map.model_name), model.lm_head
    embedding_name, head_name = (f"{spec.slices[0].module}.weight" for spec in (head.embedding.spec, head.spec))
    tied_in_config = head.tied
    if tied_in_config and head_name in files.tensors and embedding_name not in files.tensors:
        files.tensors[embedding_name] = files.tensors.pop(head_name)
    if head_name in files.tensors:
        head.tied = False
    elif not tied_in_config and _is_embedding_model(model, folder):
        head.tied, model.tasks = True, frozenset({"pool"})
    source = CheckpointWeights(files, model.weight_map, dtype)

    if tied_in_config and not head.tied:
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
