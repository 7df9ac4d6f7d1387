"""A hash of a model's content: copies in different folders agree, and any change to a weight shows."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

from tokenwire._common.checkpoint import read_config_json
from tokenwire._common.gguf.finding import is_gguf, split_files
from tokenwire_backend.weights.file_hashes import file_sha256
from tokenwire_backend.weights.loaded_adapter import LoadedAdapter
from tokenwire_backend.weights.safetensors_files import weight_files


def weights_digest(folder: Path, adapters: Sequence[LoadedAdapter], abandoned: Event | None = None) -> str:
    """Covers the configs, the weights and the adapters' names. It releases the GIL, so it can overlap with loading.

    Hashing a large model takes minutes. If start-up fails meanwhile, setting `abandoned` ends it with CancelledError.
    """
    configs, paths = (
        ([], split_files(folder)) if is_gguf(folder) else ([read_config_json(folder)], weight_files(folder))
    )
    with ThreadPoolExecutor(max_workers=8) as pool:
        hashes = list(pool.map(lambda path: file_sha256(path, abandoned), paths))
    for adapter in sorted(adapters, key=lambda adapter: adapter.name):
        configs.append({"name": adapter.name, "config": adapter.config})
        hashes += adapter.file_hashes
    return hashlib.sha256(json.dumps([configs, hashes], sort_keys=True).encode()).hexdigest()
