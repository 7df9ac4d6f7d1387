"""tokenwire.backend.v1.EngineService."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc

from tokenwire.backend.v1 import engine_pb2 as pb
from tokenwire.backend.v1 import engine_pb2_grpc
from tokenwire_backend.server.dispatcher import Dispatcher
from tokenwire_backend.server.link import Link

_HEARTBEAT_SECONDS = 0.8
_CHUNK_BYTES = 1 << 20


class EngineService(engine_pb2_grpc.EngineServiceServicer):
    def __init__(self, dispatcher: Dispatcher, info: pb.EngineInfo, files: bytes) -> None:
        self._dispatcher = dispatcher
        self._info = info
        self._files = files

    async def Exchange(  # type: ignore[override]
        self, requests: AsyncIterator[pb.ExchangeRequest], context: grpc.aio.ServicerContext[Any, Any]
    ) -> None:
        dispatcher, link = self._dispatcher, Link()
        dispatcher.links.add(link)
        jobs = (self._read(link, requests), self._write(link, context), self._beat(link))
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                # A write to a frontend that has just gone is no fault of ours.
                with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
                    task.result()
        finally:
            for task in tasks:
                task.cancel()
            dispatcher.disconnect(link)

    async def FetchFiles(
        self, request: pb.FetchFilesRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[pb.FetchFilesResponse]:
        if request.digest != self._info.digest:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"this backend's digest is {self._info.digest}")
        for start in range(0, len(self._files), _CHUNK_BYTES):
            yield pb.FetchFilesResponse(chunk=self._files[start : start + _CHUNK_BYTES])

    async def _read(self, link: Link, requests: AsyncIterator[pb.ExchangeRequest]) -> None:
        async for request in requests:
            if link not in self._dispatcher.links:
                return
            if request.submits:
                self._dispatcher.submit(link, request.submits)
            for link_id in request.cancels:
                self._dispatcher.cancel(link, link_id)

    async def _write(self, link: Link, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        dispatcher = self._dispatcher
        await context.write(pb.ExchangeResponse(info=self._info, load=dispatcher.load()))
        while link in dispatcher.links:
            await link.wake.wait()
            await context.write(link.take(dispatcher.load()))

    async def _beat(self, link: Link) -> None:
        while link in self._dispatcher.links:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            link.wake.set()
