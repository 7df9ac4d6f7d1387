"""The device's cache as entries that are read and written by key. Only the engine's thread reads or writes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from tokenwire_backend.cache.manager import CacheManager
from tokenwire_backend.cache.prefix import is_state_key
from tokenwire_backend.runtime.block_copy import BlockCopier, Rows
from tokenwire_backend.runtime.runner import ModelRunner

# An entry that is larger than either of these travels alone.
BATCH_BYTES = 32 << 20  # what is read at once
PIECE_BYTES = 2 << 20  # what is sent or written at once, so that steps can run in between


class EntryBatch(NamedTuple):
    """Entries that are all blocks or all states, with a row of bytes for each."""

    keys: list[bytes]
    rows: Rows

    def pieces(self) -> Iterator["EntryBatch"]:
        count = max(PIECE_BYTES // self.rows.shape[1], 1)
        for start in range(0, len(self.keys), count):
            yield EntryBatch(self.keys[start : start + count], self.rows[start : start + count])


class DeviceEntries:
    def __init__(self, cache: CacheManager, runner: ModelRunner) -> None:
        self.cache = cache
        self._blocks = BlockCopier(runner, cache.pool.num_blocks, states=False)
        self._states = BlockCopier(runner, runner.num_states, states=True) if cache.states else self._blocks
        self.max_batch_bytes = max(BATCH_BYTES, self._blocks.row_bytes, self._states.row_bytes)

    def size(self, key: bytes) -> int:
        return self._copier(key).row_bytes

    def batches(self, keys: Sequence[bytes]) -> Iterator[list[bytes]]:
        for _, run in groupby(keys, is_state_key):
            same_kind = list(run)
            count = max(BATCH_BYTES // self.size(same_kind[0]), 1)
            yield from (same_kind[start : start + count] for start in range(0, len(same_kind), count))

    def read(self, batch: list[bytes]) -> Callable[[], EntryBatch] | None:
        """Starts copying those that are cached, if any are. Any thread may call the result to wait for them."""
        found = {key: block for key in batch if (block := self.cache.lookup(key)) is not None}
        if not found:
            return None
        wait = self._copier(batch[0]).read(list(found.values()))
        return lambda: EntryBatch(list(found), wait())

    def write(self, batch: EntryBatch) -> None:
        """Caches as many of the first entries as there are free blocks for."""
        pool, _ = self.cache.pool_of(batch.keys[0])
        blocks = [pool.allocate() for _ in batch.keys[: pool.num_free]]
        if blocks:
            self._copier(batch.keys[0]).write(blocks, batch.rows[: len(blocks)])
        for block, key in zip(blocks, batch.keys, strict=False):
            pool.register(block, self.cache.pool_of(key)[1])
        pool.free(reversed(blocks))

    def refresh(self, keys: Sequence[bytes]) -> None:
        """Makes these the last cached entries to be evicted."""
        for key in reversed(keys):
            if (block := self.cache.lookup(key)) is not None:
                pool, _ = self.cache.pool_of(key)
                pool.share([block])
                pool.free([block])

    def is_evictable(self, key: bytes) -> bool:
        return (block := self.cache.lookup(key)) is not None and self.cache.pool_of(key)[0].is_free(block)

    def _copier(self, key: bytes) -> BlockCopier:
        return self._states if is_state_key(key) else self._blocks
