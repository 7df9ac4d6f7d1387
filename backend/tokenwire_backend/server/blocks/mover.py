"""Brings a request's prefix onto the device before the scheduler sees it, and reads prefixes out for other backends.

What is brought enters the prefix cache like any block, so the scheduler finds a plain hit. Whatever goes wrong on the
way is a miss, and those tokens are computed. This runs on the event loop, and asks the engine's thread for one short
copy at a time.
"""

import asyncio
import hashlib
import json
import logging
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from typing import Literal, Protocol, TypeVar

import numpy as np

from tokenwire import __version__
from tokenwire.backend.v1 import engine_pb2 as pb
from tokenwire_backend.build import Backend
from tokenwire_backend.cache.hashing import block_hash
from tokenwire_backend.cache.store import BlockStore
from tokenwire_backend.engine.sequence import Sequence
from tokenwire_backend.server.blocks.device_entries import BATCH_BYTES, DeviceEntries, EntryBatch
from tokenwire_backend.server.blocks.offloader import Offloader
from tokenwire_backend.server.engine_thread import EngineThread

log = logging.getLogger(__name__)

T = TypeVar("T")
Origin = Literal["store", "peer"]

_MAX_RESTORING = 16  # requests at once from each origin. Each holds up to two batches in host memory


class TransferFailed(Exception):
    """The message says why."""


class BlockSource(Protocol):
    def pull(self, peer: pb.Peer, request: pb.PullRequest, max_bytes: int) -> AsyncGenerator[EntryBatch, None]:
        """Raises TransferFailed. No batch is larger than `max_bytes`."""


def cache_identity(digest: str, backend: Backend) -> str:
    """Backends with the same one keep the same bytes under the same key."""
    block_size = backend.engine.scheduler.cache.block_size
    return hashlib.sha256(
        json.dumps([digest, backend.worker.fingerprint, block_size, __version__]).encode()
    ).hexdigest()


class BlockMover:
    thread: EngineThread  # set once the engine runs
    peers: BlockSource | None = None  # set where there is a network

    def __init__(self, backend: Backend, store: BlockStore | None) -> None:
        """Call it before the engine's thread starts."""
        self.store = store
        self.identity = cache_identity(backend.digest, backend)
        self.restored_tokens: Counter[Origin] = Counter()
        self.failed_transfers = 0
        self._cache = backend.engine.scheduler.cache
        self._layout = self._cache.layout
        self.entries = DeviceEntries(self._cache, backend.worker.runner)
        self._offloader = Offloader(self.entries, store, lambda: self.identity) if store else None
        if self._offloader:
            self._cache.listen(self._offloader)
        self._readers = ThreadPoolExecutor(8, thread_name_prefix="block-reader")
        self._turns = {origin: asyncio.Semaphore(_MAX_RESTORING) for origin in ("store", "peer")}

    def between_steps(self) -> None:
        if self._offloader:
            self._offloader.save()

    def on_weights_replaced(self, identity: str) -> None:
        """On the engine's thread. The disk keeps the old weights' entries until they are the least recently used."""
        self.identity = identity
        if self.store:
            self.store.clear_host()

    async def clear_store(self) -> None:
        if self.store and self._offloader:
            await asyncio.wrap_future(self._offloader.barrier())
            await self._off_loop(self.store.clear, self.identity)

    def may_restore(self, sequence: Sequence, peer: pb.Peer | None) -> bool:
        return bool(self.store or (peer and self.peers)) and sequence.max_reusable >= self._layout.block_size

    async def restore(self, sequence: Sequence, peer: pb.Peer | None) -> None:
        """From the store, and then from the peer."""
        hashes = await self._off_loop(self._hashes, sequence)
        if self.store and self._offloader:
            await asyncio.wrap_future(self._offloader.barrier())
            await self._fill("store", hashes, self._from_store)
        if peer and self.peers:
            try:
                await self._fill("peer", hashes, partial(self._from_peer, self.peers, peer))
            except TransferFailed as error:
                self.failed_transfers += 1
                log.warning("The prompt is computed here, since %s did not give its blocks: %s", peer.address, error)

    async def export(self, hashes: list[bytes], start: int) -> AsyncGenerator[EntryBatch, None]:
        """The longest prefix that the device and the store have between them, past its first `start` blocks."""
        identity = self.identity
        for keys in self.entries.batches(await self._off_loop(self._longest_keys, hashes, start)):
            wait = await self._between_steps(partial(self._if_current, identity, self.entries.read, keys))
            if wait:
                yield (batch := await self._off_loop(wait))
                keys = [key for key in keys if key not in batch.keys]
            if keys and (stored := await self._read_stored(identity, keys)):
                yield stored

    def close(self) -> None:
        """Once the engine's thread has stopped. It waits for the disk."""
        self._readers.shutdown(wait=False, cancel_futures=True)
        if self._offloader:
            self._offloader.close()

    async def _fill(
        self, origin: Origin, hashes: list[bytes], read: Callable[[list[bytes], int], AsyncGenerator[EntryBatch, None]]
    ) -> None:
        async with self._turns[origin]:
            identity, start = self.identity, await self._off_loop(self._layout.longest, hashes, self._cache.holds)
            hashes = hashes[: start + self._cache.pool.num_free // len(self._layout.windows)]
            if start == len(hashes):
                return
            held = self._layout.keys(hashes[:start])
            last_write: Future[None] | None = None
            queued_bytes = 0
            try:
                async with aclosing(read(hashes, start)) as batches:
                    async for batch in batches:
                        for piece in batch.pieces():
                            job = partial(self._if_current, identity, partial(self._write, held), piece)
                            last_write, held = self.thread.call(job), []
                        queued_bytes += batch.rows.nbytes
                        if last_write and queued_bytes > BATCH_BYTES:  # a batch is read while the last is written
                            await asyncio.wrap_future(last_write)
                            queued_bytes = 0
            finally:
                if last_write:
                    self.thread.call(partial(self._count_restored, origin, hashes, start))
            if last_write:
                await asyncio.wrap_future(last_write)

    def _write(self, held: list[bytes], batch: EntryBatch) -> None:
        self.entries.refresh(held)  # the new entries must not evict the start of their own prefix
        self.entries.write(batch)

    def _count_restored(self, origin: Origin, hashes: list[bytes], start: int) -> None:
        gained = self._layout.longest(hashes, self._cache.holds) - start
        self.restored_tokens[origin] += max(gained, 0) * self._layout.block_size

    async def _from_store(self, hashes: list[bytes], start: int) -> AsyncGenerator[EntryBatch, None]:
        keys = await self._off_loop(self._longest_keys, hashes, start)
        batches = self.entries.batches([key for key in keys if not self._cache.holds(key)])
        for wanted in batches:
            if batch := await self._read_stored(self.identity, wanted):
                yield batch

    async def _from_peer(
        self, peers: BlockSource, peer: pb.Peer, hashes: list[bytes], start: int
    ) -> AsyncGenerator[EntryBatch, None]:
        request = pb.PullRequest(identity=self.identity, block_hashes=hashes, start=start)
        is_ours = self._layout.key_filter(hashes[start:])
        async with aclosing(peers.pull(peer, request, self.entries.max_batch_bytes)) as batches:
            async for batch in batches:
                sizes = {self.entries.size(key) if is_ours(key) else None for key in batch.keys}
                if sizes != {batch.rows.shape[1]} or len(list(self.entries.batches(batch.keys))) > 1:
                    raise TransferFailed("it sent entries that were not asked for")
                yield batch

    async def _read_stored(self, identity: str, keys: list[bytes]) -> EntryBatch | None:
        if not (store := self.store):
            return None
        rows = np.empty((len(keys), self.entries.size(keys[0])), np.uint8)
        found = await asyncio.gather(
            *(self._off_loop(store.read_into, identity, key, row.data) for key, row in zip(keys, rows, strict=True))
        )
        if all(found):
            return EntryBatch(keys, rows)
        return (
            EntryBatch([key for key, hit in zip(keys, found, strict=True) if hit], rows[found]) if any(found) else None
        )

    def _hashes(self, sequence: Sequence) -> list[bytes]:
        size = self._layout.block_size
        return [block_hash(sequence, index, size) for index in range(sequence.max_reusable // size)]

    def _longest_keys(self, hashes: list[bytes], start: int) -> list[bytes]:
        def has(key: bytes) -> bool:
            return self._cache.holds(key) or (self.store is not None and self.store.has(self.identity, key))

        return self._layout.keys(hashes[: self._layout.longest(hashes, has, start)], start)

    def _if_current(self, identity: str, function: Callable[..., T], argument: object) -> T | None:
        """The weights may have changed since the work was planned."""
        return function(argument) if identity == self.identity else None

    async def _between_steps(self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.thread.call(function))

    async def _off_loop(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._readers, function, *arguments)
