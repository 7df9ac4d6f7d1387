"""The block store: entries that outlive their place on the device, in host memory and on disk.

An entry is written to every tier, and read from the nearest that has it. Disk writes wait on a thread of their own, so
a slow disk delays nothing else; it only misses entries.
"""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tokenwire_backend.cache.disk import DiskCache

_MAX_UNWRITTEN_BYTES = 1 << 30


class BlockStore:
    """Any thread may call it. An entry is known by the identity of what computed it, and by its key."""

    def __init__(self, host_bytes: int, disk: DiskCache | None) -> None:
        self.disk = disk
        self.used_host_bytes = 0
        self._max_host_bytes = host_bytes
        self._host: OrderedDict[tuple[str, bytes], bytes] = OrderedDict()  # least recently used first
        self._unwritten: dict[tuple[str, bytes], bytes] = {}
        self._unwritten_bytes = 0
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="disk-writer")

    def has(self, identity: str, key: bytes) -> bool:
        in_memory = (identity, key) in self._host or (identity, key) in self._unwritten
        return in_memory or (self.disk is not None and self.disk.has(identity, key))

    def read_into(self, identity: str, key: bytes, out: memoryview) -> bool:
        if data := self._host.get((identity, key)) or self._unwritten.get((identity, key)):
            out[:] = data
        elif self.disk and self.disk.read_into(identity, key, out):
            if len(out) <= self._max_host_bytes:
                self._keep_on_host(identity, key, bytes(out))
        else:
            return False
        return True

    def put(self, identity: str, key: bytes, view: memoryview) -> None:
        data = bytes(view)  # a view would keep its whole batch alive
        self._keep_on_host(identity, key, data)
        with self._lock:
            if self.disk and self._unwritten_bytes < _MAX_UNWRITTEN_BYTES and (identity, key) not in self._unwritten:
                self._unwritten[identity, key] = data
                self._unwritten_bytes += len(data)
                self._writer.submit(self._write, self.disk, identity, key)

    def touch(self, identity: str, keys: Sequence[bytes]) -> None:
        """Marks entries as used now. Those that come first will be evicted first."""
        with self._lock:
            for key in keys:
                if (identity, key) in self._host:
                    self._host.move_to_end((identity, key))
            if self.disk and self._unwritten_bytes < _MAX_UNWRITTEN_BYTES:
                self._writer.submit(self.disk.touch, identity, keys)

    def clear_host(self) -> None:
        with self._lock:
            self._host.clear()
            self.used_host_bytes = 0

    def clear(self, identity: str) -> None:
        self.clear_host()
        if self.disk:
            self._writer.submit(self.disk.clear, identity).result()

    def close(self) -> None:
        """Waits for the disk."""
        self._writer.shutdown()

    def _keep_on_host(self, identity: str, key: bytes, data: bytes) -> None:
        with self._lock:
            if len(data) <= self._max_host_bytes and (identity, key) not in self._host:
                self._host[identity, key] = data
                self.used_host_bytes += len(data)
                while self.used_host_bytes > self._max_host_bytes:
                    self.used_host_bytes -= len(self._host.popitem(last=False)[1])

    def _write(self, disk: DiskCache, identity: str, key: bytes) -> None:
        disk.write(identity, key, self._unwritten[identity, key])
        with self._lock:
            self._unwritten_bytes -= len(self._unwritten.pop((identity, key)))
