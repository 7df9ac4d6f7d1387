"""An adapter in host memory, from where it is paged into a slot. What becomes of its files no longer matters."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tokenwire._common.checkpoint import read_json
from tokenwire.errors import SetupError
from tokenwire_backend.weights.adapters import LoraAdapter, LoraUpdate
from tokenwire_backend.weights.file_hashes import file_sha256
from tokenwire_backend.weights.safetensors_files import weight_files


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    name: str
    path: str
    digest: str  # of its content: equal for copies, whatever their names
    updates: Mapping[str, LoraUpdate]  # by module
    saved: Mapping[str, Tensor]  # its own copies of the model's tensors, such as a bias, by their names
    factors: Mapping[str, Tensor]  # the A and B of every update
    config: Mapping[str, Any]
    file_hashes: list[str]


def load_adapter(adapter: LoraAdapter) -> LoadedAdapter:
    with adapter.files.reading() as read:
        tensors = {name: read(name, ()).clone() for name in adapter.files.tensors}
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            stored = adapter.files.tensors[name].name
            raise SetupError(f"cannot load the adapter {adapter.name!r}: {stored} holds NaN or infinity")
    config = read_json(adapter.folder / "adapter_config.json")
    hashes = [file_sha256(path) for path in weight_files(adapter.folder, "adapter_model")]
    digest = hashlib.sha256(json.dumps([config, hashes], sort_keys=True).encode()).hexdigest()
    saved = {replaced: tensors.pop(name) for replaced, name in adapter.saved.items()}
    return LoadedAdapter(adapter.name, adapter.path, digest, adapter.updates, saved, tensors, config, hashes)
