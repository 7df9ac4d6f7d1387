"""Builds what the flags ask for around a backend's cache: the block store, the mover and the cache events."""

import logging
from collections.abc import Callable

from tokenwire_backend.build import Backend
from tokenwire_backend.cache.disk import DiskCache
from tokenwire_backend.cache.store import BlockStore
from tokenwire_backend.options import BackendOptions
from tokenwire_backend.runtime.sizing import format_bytes, require_host_memory
from tokenwire_backend.server.blocks.mover import BlockMover
from tokenwire_backend.server.blocks.settings import blocks_can_move, check_block_flags, events_config

log = logging.getLogger(__name__)


class CacheServices:
    def __init__(self, backend: Backend, options: BackendOptions) -> None:
        """Call it before the engine's thread starts."""
        check_block_flags(options)
        self.mover: BlockMover | None = None
        self._jobs: list[Callable[[], None]] = []
        self._closers: list[Callable[[], None]] = []
        runner = backend.worker.runner
        if blocks_can_move(options, runner.kernels.name, is_encoder=runner.model.is_encoder):
            self.mover = BlockMover(backend, _open_store(options))
            self._jobs.append(self.mover.between_steps)
            self._closers.append(self.mover.close)
        if config := events_config(options):
            from tokenwire_backend.server.blocks.events import EventPublisher, EventRecorder

            cache, publisher = backend.engine.scheduler.cache, EventPublisher(config, options.data_parallel_rank)
            cache.listen(recorder := EventRecorder(cache, publisher))
            recorder.on_cleared()  # a router may remember the blocks of this backend's last life
            self._jobs.append(recorder.publish)
            self._closers.append(publisher.close)
            log.info("Publishing cache events on %s, under the topic %r", config.endpoint, config.topic)

    def between_steps(self) -> None:
        for job in self._jobs:
            job()

    def close(self) -> None:
        for close in self._closers:
            close()


def _open_store(options: BackendOptions) -> BlockStore | None:
    host_bytes, disk = int(options.kv_offloading_size * 2**30) // options.data_parallel_size, None
    if host_bytes:
        require_host_memory(host_bytes, "--kv-offloading-size")
        log.info("Up to %s of blocks stay in host memory", format_bytes(host_bytes))
    if options.kv_cache_dir:
        disk = DiskCache(options.kv_cache_dir, disk_bytes := int(options.kv_cache_dir_size * 2**30))
        sizes = format_bytes(disk_bytes), options.kv_cache_dir, format_bytes(disk.used_bytes)
        log.info("Up to %s of blocks stay in %s, which holds %s now", *sizes)
    return BlockStore(host_bytes, disk) if host_bytes or disk else None
