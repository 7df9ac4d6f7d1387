"""The backend's side of the link, on any transport."""

import asyncio
from collections.abc import AsyncIterator

from tokenwire._common.link import LinkEndpoint, WriteResponse
from tokenwire.backend.v1 import engine_pb2 as pb
from tokenwire.errors import ErrorCode, RequestError
from tokenwire_backend.build import Backend
from tokenwire_backend.options import BackendOptions
from tokenwire_backend.server import messages
from tokenwire_backend.server.admin import Administrator
from tokenwire_backend.server.blocks.setup import CacheServices
from tokenwire_backend.server.connection import FrontendConnection
from tokenwire_backend.server.dispatcher import Dispatcher
from tokenwire_backend.server.image_encoder import ImageEncoder
from tokenwire_backend.server.metrics import BackendMetrics
from tokenwire_kernels.cpu.threads import usable_cores

_HEARTBEAT_SECONDS = 0.8


class LinkService(LinkEndpoint):
    def __init__(self, backend: Backend, options: BackendOptions) -> None:
        """Starts the engine's thread. It needs a running event loop."""
        cache_services = CacheServices(backend, options)
        self.mover = cache_services.mover
        self.metrics = BackendMetrics(backend, self.mover)
        image_encoder = None
        if backend.vision:
            threads, cache_bytes = options.threads or usable_cores(), int(options.mm_processor_cache_gb * 2**30)
            image_encoder = ImageEncoder(backend.vision, backend.worker.runner.device, threads, cache_bytes)
        info = messages.engine_info(backend, options)
        info.cache_identity = self.mover.identity if self.mover else ""
        self.dispatcher = Dispatcher(backend.engine, info, options, self.metrics, cache_services, image_encoder)
        self._administrator = Administrator(backend, self.dispatcher, options)
        self._files = backend.files.to_bytes()

    async def exchange(self, requests: AsyncIterator[pb.ExchangeRequest], write: WriteResponse) -> None:
        """Serves one frontend until either direction ends, and then cancels its sequences."""
        connection = FrontendConnection()
        self.dispatcher.connections.add(connection)
        jobs = (self._read(connection, requests), self._write(connection, write), self._heartbeat(connection))
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            self.dispatcher.disconnect(connection)

    def fetch_files(self, digest: str) -> bytes:
        """The tokenizer, the templates and the generation defaults of the model with this digest."""
        if digest != self.dispatcher.info.digest:
            raise RequestError(f"this backend's digest is {self.dispatcher.info.digest}", code=ErrorCode.UNAVAILABLE)
        return self._files

    async def _read(self, connection: FrontendConnection, requests: AsyncIterator[pb.ExchangeRequest]) -> None:
        async for request in requests:
            if connection not in self.dispatcher.connections:
                return
            if request.submits:
                self.dispatcher.submit(connection, request.submits)
            for frontend_id in request.cancels:
                self.dispatcher.cancel(connection, frontend_id)
            for command in request.commands:
                self._administrator.start(connection, command)

    async def _write(self, connection: FrontendConnection, write: WriteResponse) -> None:
        dispatcher = self.dispatcher
        await write(pb.ExchangeResponse(info=dispatcher.info, load=dispatcher.load()))
        while connection in dispatcher.connections:
            await connection.wake.wait()
            await write(connection.next_message(dispatcher.load()))

    async def _heartbeat(self, connection: FrontendConnection) -> None:
        while connection in self.dispatcher.connections:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            connection.wake.set()
