"""A hash of a model's content: copies in different folders agree, and any change to a weight shows."""

import hashlib
import json
import re
from collections.abc import Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from threading import Event

from tokenwire._common.checkpoint import read_config_json, read_json
from tokenwire._common.gguf.finding import is_gguf, split_files
from tokenwire.errors import SetupError
from tokenwire_backend.weights.adapters import LoraAdapter
from tokenwire_backend.weights.safetensors_files import weight_files


def weights_digest(folder: Path, adapters: Sequence[LoraAdapter], abandoned: Event | None = None) -> str:
    """Covers the configs, the weights and the adapters' names. It releases the GIL, so it can overlap with loading.

    Hashing a large model takes minutes. If start-up fails meanwhile, setting `abandoned` ends it with CancelledError.
    """
    by_name = sorted(adapters, key=lambda adapter: adapter.name)
    configs, paths = (
        ([], split_files(folder)) if is_gguf(folder) else ([read_config_json(folder)], weight_files(folder))
    )
    for adapter in by_name:
        configs.append({"name": adapter.name, "config": read_json(adapter.folder / "adapter_config.json")})
        paths += weight_files(adapter.folder, "adapter_model")
    with ThreadPoolExecutor(max_workers=8) as pool:
        hashes = list(pool.map(lambda path: _sha256(path, abandoned), paths))
    return hashlib.sha256(json.dumps([configs, hashes], sort_keys=True).encode()).hexdigest()


def _sha256(path: Path, abandoned: Event | None) -> str:
    blob = path.resolve()
    if blob.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", blob.name):
        return blob.name  # the hub's cache names a large file by its SHA-256
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                if abandoned and abandoned.is_set():
                    raise CancelledError
                digest.update(chunk)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    return digest.hexdigest()
