"""Builds what the flags ask for around a backend's cache: the block store, the mover and the cache events."""

import logging
from collections.abc import Callable

from tokenwire.errors import SetupError
from tokenwire_backend.build import Backend
from tokenwire_backend.cache.disk import DiskCache
from tokenwire_backend.cache.store import BlockStore
from tokenwire_backend.options import BackendOptions
from tokenwire_backend.runtime.sizing import format_bytes, require_host_memory
from tokenwire_backend.server.blocks.mover import BlockMover
from tokenwire_backend.server.blocks.settings import check_block_flags, events_config, flag_that_moves_blocks

log = logging.getLogger(__name__)

_CPU_PAGE_TOKENS = 16  # the CPU kernels interleave this many tokens, so a smaller block has no bytes of its own


class CacheServices:
    def __init__(self, backend: Backend, options: BackendOptions) -> None:
        """Call it before the engine's thread starts."""
        check_block_flags(options)
        self.mover: BlockMover | None = None
        self._jobs: list[Callable[[], None]] = []
        self._closers: list[Callable[[], None]] = []
        if not (obstacle := _why_blocks_cannot_move(backend, options)):
            self.mover = BlockMover(backend, _open_store(options))
            self._jobs.append(self.mover.between_steps)
            self._closers.append(self.mover.close)
        elif flag := flag_that_moves_blocks(options):
            raise SetupError(f"{flag} cannot be used: {obstacle}")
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


def _why_blocks_cannot_move(backend: Backend, options: BackendOptions) -> str:
    runner = backend.worker.runner
    if runner.model.is_encoder or not options.enable_prefix_caching:
        return "this model keeps no cache"
    if runner.kernels.name == "cpu" and options.block_size < _CPU_PAGE_TOKENS:
        return f"on a CPU it needs a --block-size of at least {_CPU_PAGE_TOKENS}"
    return ""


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
