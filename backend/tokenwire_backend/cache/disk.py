"""Entries as files in a folder, which several backends may share. docs/kv-cache.md has the format.

A file is checked whole each time it is read, so nothing is synced and a crash needs no repair. Every failure is a miss.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import stat
import struct
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenwire.errors import SetupError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MAGIC = b"TWKV"
_HEADER = struct.Struct("<4sI32sQI12x")  # the magic, the version, the entry's name, its size and its CRC-32
_SECTOR = 4096  # a file counts as a whole number of these
_TRIM_TO = 0.9  # of the cap. Trimming lists every file, so it should be rare
_WARNING_SECONDS = 300


class DiskCache:
    """Any thread may call it. `identity` keeps the entries of different models and arithmetics apart."""

    def __init__(self, folder: str, max_bytes: int) -> None:
        self.failures = 0
        self.used_bytes = 0  # by every backend that shares the folder, as of this one's last write
        self._max_bytes = max_bytes
        self._root = Path(folder).expanduser() / f"blocks-v{FORMAT_VERSION}"
        self._last_warning = -float("inf")
        try:
            self._root.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._root.mkdir(0o700, exist_ok=True)
            found = self._root.lstat()
            if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
                raise SetupError(f"--kv-cache-dir: {self._root} is not a folder of this user's, so it is not trusted")
            self._root.chmod(0o700)
        except OSError as error:
            raise SetupError(f"--kv-cache-dir {folder} cannot be used: {error.strerror}") from None
        with self._tolerating("count"), self._usage_lock() as usage:
            self._record(usage, self._trim(max_bytes))

    def has(self, identity: str, key: bytes) -> bool:
        return os.path.exists(self._path(identity, key))

    def read_into(self, identity: str, key: bytes, out: memoryview) -> bool:
        """A file that is not exactly this entry is removed, so that it is written again."""
        path = self._path(identity, key)
        with self._tolerating("read"), contextlib.suppress(FileNotFoundError):
            with open(path, "rb") as file:
                header, length, rest = file.read(_HEADER.size), file.readinto(out), file.read(1)
            if length == len(out) and not rest and header == _header(identity, key, out):
                return True
            self._warn(f"{path} is damaged, so its tokens are computed again")
            os.unlink(path)
        return False

    def write(self, identity: str, key: bytes, data: bytes) -> None:
        path, size = self._path(identity, key), _on_disk(_HEADER.size + len(data))
        if size > self._max_bytes or os.path.exists(path):
            return
        with self._tolerating("write"):
            for folder in (self._root, self._root / identity[:16], path.parent):
                folder.mkdir(0o700, exist_ok=True)
            with self._usage_lock() as usage:
                used = int.from_bytes(os.pread(usage, 8, 0))
                if used + size > self._max_bytes:
                    used = self._trim(max(int(self._max_bytes * _TRIM_TO) - size, 0))
                self._record(usage, used + size)
                _write_whole(path, _header(identity, key, data), data)

    def touch(self, identity: str, keys: Iterable[bytes]) -> None:
        """Marks entries as used now. Those that come first will be evicted first."""
        for now, key in enumerate(keys, time.time_ns()):
            with contextlib.suppress(OSError):
                os.utime(self._path(identity, key), ns=(now, now))

    def clear(self, identity: str) -> None:
        with self._tolerating("clear"), self._usage_lock() as usage:
            for path in (self._root / identity[:16]).glob("*/*"):
                path.unlink(missing_ok=True)
            self._record(usage, self._trim(self._max_bytes))

    def _path(self, identity: str, key: bytes) -> Path:
        name = _name(identity, key).hex()
        return self._root / f"{identity[:16]}/{name[:2]}/{name}"

    @contextlib.contextmanager
    def _usage_lock(self) -> Iterator[int]:
        """Yields the file that counts the folder's bytes. Whoever holds it may add and evict entries."""
        usage = os.open(self._root / "usage", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(usage, fcntl.LOCK_EX)
            yield usage
        finally:
            os.close(usage)

    def _record(self, usage: int, used: int) -> None:
        self.used_bytes = used
        os.pwrite(usage, used.to_bytes(8), 0)

    def _trim(self, limit: int) -> int:
        """Evicts the least recently used files, whichever model they are for. Returns the bytes that are left."""
        files = []
        for path in self._root.glob("*/*/*"):
            with contextlib.suppress(FileNotFoundError):
                found = path.lstat()
                files.append((found.st_mtime_ns, _on_disk(found.st_size), path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used <= limit:
                break
            path.unlink(missing_ok=True)
            used -= size
        return used

    @contextlib.contextmanager
    def _tolerating(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._warn(f"Cannot {action} blocks in --kv-cache-dir ({error.strerror}), which costs only speed")

    def _warn(self, message: str) -> None:
        self.failures += 1
        if time.monotonic() - self._last_warning > _WARNING_SECONDS:
            self._last_warning = time.monotonic()
            log.warning("%s", message)


def _write_whole(path: Path, header: bytes, data: bytes) -> None:
    """A reader never sees a part of the file."""
    descriptor, part = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.writelines([header, data])
        os.replace(part, path)
    except OSError:
        os.unlink(part)
        raise


def _name(identity: str, key: bytes) -> bytes:
    return hashlib.sha256(identity.encode() + key).digest()


def _header(identity: str, key: bytes, data: bytes | memoryview) -> bytes:
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, _name(identity, key), len(data), zlib.crc32(data))


def _on_disk(size: int) -> int:
    return -(-size // _SECTOR) * _SECTOR
