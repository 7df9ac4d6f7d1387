"""Gives a backend that `serve` has started again the weights and the adapters that the others have by now.

Any worker may carry out a change. So each locks a file in the private folder while it does, and a backend catches up
and joins under the same lock. Only changes of adapters share it.
"""

import asyncio
import contextlib
import dataclasses
import fcntl
import logging
from collections.abc import AsyncIterator
from pathlib import Path

from tokenwire.backend.v1 import engine_pb2
from tokenwire.errors import RequestError, SetupError
from tokenwire.v1 import admin_pb2 as pb
from tokenwire_frontend.core.admin import FleetAdmin
from tokenwire_frontend.process.replica import Replica, is_listening, link_address
from tokenwire_frontend.routing.link import BackendLink
from tokenwire_frontend.routing.pool import BackendPool

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_RECONNECT_SECONDS = 1.0  # within this, every worker's link has found a backend that was published


class ReplicaAdmin(FleetAdmin):
    """Keeps changes apart from a backend's joining, and records where each version of the weights came from."""

    def __init__(self, pool: BackendPool, folder: str) -> None:
        super().__init__(pool)
        self._folder = folder

    async def load_adapter(self, request: pb.LoadAdapterRequest) -> pb.AdminResponse:
        async with _locked(self._folder, fcntl.LOCK_SH):
            return await super().load_adapter(request)

    async def unload_adapter(self, request: pb.UnloadAdapterRequest) -> pb.AdminResponse:
        async with _locked(self._folder, fcntl.LOCK_SH):
            return await super().unload_adapter(request)

    async def update_weights(self, request: pb.UpdateWeightsRequest) -> pb.AdminResponse:
        return await asyncio.shield(self._update_and_record(request))

    async def _update_and_record(self, request: pb.UpdateWeightsRequest) -> pb.AdminResponse:
        async with _locked(self._folder, fcntl.LOCK_EX):
            before, after = self._digests(), set()
            try:
                response = await super().update_weights(request)
                after.add(response.digest)
                return response
            finally:
                # A call that failed on one backend may have changed others.
                for digest in after or self._digests() - before:
                    _source_file(self._folder, digest).write_text(request.model_path, encoding="utf-8")

    def _digests(self) -> set[str]:
        return {link.engine.digest for link in self._pool.links.values() if link.ready}


class CatchUp:
    def __init__(self, pool: BackendPool, folder: str) -> None:
        self._pool, self._folder = pool, folder
        self._wanted = engine_pb2.EngineInfo()
        pool.listeners.append(self._remember)

    async def rejoin(self, replica: Replica) -> None:
        """Publishes it once it has loaded and caught up. Raises SetupError if it cannot have the same weights."""
        while not is_listening(replica.own_folder):
            await asyncio.sleep(_POLL_SECONDS)
        async with self._private_link(replica) as link, _locked(self._folder, fcntl.LOCK_EX):
            wanted = self._wanted
            if wanted.digest:
                await self._match_weights(link, wanted)
                await self._match_adapters(link, wanted, replica.index)
            replica.publish()
            await asyncio.sleep(_RECONNECT_SECONDS)

    def _remember(self) -> None:
        """It outlives the backends, since the last that was ready may be lost while another loads."""
        self._wanted = next((link.engine for link in self._pool.links.values() if link.ready), self._wanted)

    @contextlib.asynccontextmanager
    async def _private_link(self, replica: Replica) -> AsyncIterator[BackendLink]:
        address = link_address(replica.own_folder)
        pool = BackendPool(dataclasses.replace(self._pool.options, backend=(address,)))
        pool.catalog = self._pool.catalog
        routing = asyncio.create_task(pool.run())
        try:
            while not ((link := pool.links.get(address)) and link.ready):
                if routing.done():
                    routing.result()  # raises why the model's files cannot be used
                await pool.wait_for_change(1.0)
            yield link
        finally:
            routing.cancel()

    async def _match_weights(self, link: BackendLink, wanted: engine_pb2.EngineInfo) -> None:
        source, path = _source_file(self._folder, wanted.digest), wanted.model
        if link.engine.digest != wanted.digest and source.exists():
            path = source.read_text(encoding="utf-8")
            if isinstance(error := await link.run(engine_pb2.Command(update_weights=path)), RequestError):
                raise SetupError(f"the weights of {path} cannot be read again: {error.message}")
        if link.engine.digest != wanted.digest:
            raise SetupError(f"the files of {path} have changed since the others read them")

    async def _match_adapters(self, link: BackendLink, wanted: engine_pb2.EngineInfo, index: int) -> None:
        """It may join without an adapter whose files have changed or gone: requests for that go to the others."""
        for name in wanted.adapters:
            if link.engine.adapter_digests.get(name) != wanted.adapter_digests[name]:
                load = engine_pb2.LoadAdapter(name=name, path=wanted.adapter_paths[name], replace=True)
                result = await link.run(engine_pb2.Command(load_adapter=load))
                if link.engine.adapter_digests.get(name) != wanted.adapter_digests[name]:
                    why = result.message if isinstance(result, RequestError) else "its files have changed"
                    log.warning("Backend %d goes without the adapter %r until it is loaded again: %s", index, name, why)
        for name, digest in list(link.engine.adapter_digests.items()):
            if digest != wanted.adapter_digests.get(name) and isinstance(
                error := await link.run(engine_pb2.Command(unload_adapter=name)), RequestError
            ):
                raise SetupError(f"its adapter {name!r} is not the others': {error.message}")


def _source_file(folder: str, digest: str) -> Path:
    return Path(folder, f"weights-{digest}")


@contextlib.asynccontextmanager
async def _locked(folder: str, kind: int) -> AsyncIterator[None]:
    with Path(folder, "admin.lock").open("a") as file:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, kind | fcntl.LOCK_NB)
                break
            await asyncio.sleep(_POLL_SECONDS)
        yield
