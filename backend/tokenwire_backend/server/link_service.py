"""The backend's side of the link, on any transport."""

import asyncio
from collections.abc import AsyncIterator

from tokenwire._common.link import LinkEndpoint, WriteResponse
from tokenwire.backend.v1 import engine_pb2 as pb
from tokenwire.errors import ErrorCode, RequestError
from tokenwire_backend.server.connection import FrontendConnection
from tokenwire_backend.server.dispatcher import Dispatcher

_HEARTBEAT_SECONDS = 0.8


class LinkService(LinkEndpoint):
    def __init__(self, dispatcher: Dispatcher, info: pb.EngineInfo, files: bytes) -> None:
        self._dispatcher = dispatcher
        self._info = info
        self._files = files

    async def exchange(self, requests: AsyncIterator[pb.ExchangeRequest], write: WriteResponse) -> None:
        """Serves one frontend until either direction ends, and then cancels its sequences."""
        connection = FrontendConnection()
        self._dispatcher.connections.add(connection)
        jobs = (self._read(connection, requests), self._write(connection, write), self._heartbeat(connection))
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            self._dispatcher.disconnect(connection)

    def fetch_files(self, digest: str) -> bytes:
        """The tokenizer, the templates and the generation defaults of the model with this digest."""
        if digest != self._info.digest:
            raise RequestError(f"this backend's digest is {self._info.digest}", code=ErrorCode.UNAVAILABLE)
        return self._files

    async def _read(self, connection: FrontendConnection, requests: AsyncIterator[pb.ExchangeRequest]) -> None:
        async for request in requests:
            if connection not in self._dispatcher.connections:
                return
            if request.submits:
                self._dispatcher.submit(connection, request.submits)
            for frontend_id in request.cancels:
                self._dispatcher.cancel(connection, frontend_id)

    async def _write(self, connection: FrontendConnection, write: WriteResponse) -> None:
        dispatcher = self._dispatcher
        await write(pb.ExchangeResponse(info=self._info, load=dispatcher.load()))
        while connection in dispatcher.connections:
            await connection.wake.wait()
            await write(connection.next_message(dispatcher.load()))

    async def _heartbeat(self, connection: FrontendConnection) -> None:
        while connection in self._dispatcher.connections:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            connection.wake.set()
