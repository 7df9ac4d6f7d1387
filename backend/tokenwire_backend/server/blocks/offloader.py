"""Copies each new entry from the device to the block store, before a step could overwrite it.

The engine's thread only starts the copy. Another thread waits for it and fills the store.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from tokenwire_backend.cache.hashing import block_hash
from tokenwire_backend.cache.listener import CacheListener
from tokenwire_backend.cache.prefix import block_key, is_state_key, state_key
from tokenwire_backend.cache.store import BlockStore
from tokenwire_backend.engine.sequence import Sequence
from tokenwire_backend.server.blocks.device_entries import DeviceEntries, EntryBatch

log = logging.getLogger(__name__)

_MAX_UNSAVED = 64  # entries that wait to share a copy, while sequences still hold them
_MAX_BATCHES_IN_FLIGHT = 32  # beyond this the host is not keeping up, and new entries are left out


class Offloader(CacheListener):
    def __init__(self, entries: DeviceEntries, store: BlockStore, identity: Callable[[], str]) -> None:
        self._entries, self._store, self._identity = entries, store, identity
        self._layout = entries.cache.layout
        self._unsaved: list[bytes] = []
        self._used: list[list[bytes]] = []  # the block hashes of each sequence that has ended since the last save
        self._room = threading.Semaphore(_MAX_BATCHES_IN_FLIGHT)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="offload")

    def on_computed(self, sequence: Sequence, indices: range) -> None:
        for index in indices:
            known_as = block_hash(sequence, index, self._layout.block_size)
            self._unsaved += [block_key(known_as, group) for group in range(len(self._layout.windows))]

    def on_state_kept(self, block_hash: bytes) -> None:
        self._unsaved.append(state_key(block_hash))

    def on_released(self, sequence: Sequence) -> None:
        self._used.append([*sequence.prompt_hashes, *sequence.output_hashes])

    def on_cleared(self) -> None:
        self._unsaved, self._used = [], []

    def save(self) -> None:
        """Call it between any two steps or commands."""
        entries = self._entries
        if not (self._used or len(self._unsaved) >= _MAX_UNSAVED or any(map(entries.is_evictable, self._unsaved))):
            return
        for batch in entries.batches(sorted(dict.fromkeys(self._unsaved), key=is_state_key)):
            if self._room.acquire(blocking=False):
                self._start(self._keep, entries.read(batch))
        if self._used:
            self._start(self._mark_used, self._used)
        self._unsaved, self._used = [], []

    def barrier(self) -> Future[None]:
        """Done once the store has every entry that was copied so far."""
        return self._thread.submit(lambda: None)

    def close(self) -> None:
        self._thread.shutdown()
        self._store.close()

    def _start(self, job: Callable[..., None], argument: object) -> None:
        self._thread.submit(job, self._identity(), argument).add_done_callback(_report_failure)

    def _keep(self, identity: str, wait: Callable[[], EntryBatch] | None) -> None:
        try:
            for key, row in zip(*wait(), strict=True) if wait else ():
                self._store.put(identity, key, row.data)
        finally:
            self._room.release()

    def _mark_used(self, identity: str, prefixes: list[list[bytes]]) -> None:
        """The end of a prefix is evicted first, since the rest is of no use without its start."""
        groups = range(len(self._layout.windows))
        keys: dict[bytes, None] = {}
        for hashes in prefixes:
            for each in hashes:
                keys |= dict.fromkeys(block_key(each, group) for group in groups)
                if self._layout.is_recurrent:
                    keys[state_key(each)] = None
        self._store.touch(identity, list(reversed(keys)))


def _report_failure(job: Future[None]) -> None:
    if error := job.exception():
        log.error("Blocks could not be offloaded", exc_info=error)
