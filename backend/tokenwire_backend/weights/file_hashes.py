"""The SHA-256 of a weight file."""

import hashlib
import re
from concurrent.futures import CancelledError
from pathlib import Path
from threading import Event

from tokenwire.errors import SetupError


def file_sha256(path: Path, abandoned: Event | None = None) -> str:
    """Releases the GIL. Setting `abandoned` ends it with CancelledError."""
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
