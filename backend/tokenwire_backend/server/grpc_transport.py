"""Carries the link over gRPC, as tokenwire.backend.v1.EngineService."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc

from tokenwire.backend.v1 import engine_pb2 as pb
from tokenwire.backend.v1 import engine_pb2_grpc
from tokenwire.errors import RequestError
from tokenwire_backend.server.link_service import LinkService

_CHUNK_BYTES = 1 << 20


class EngineServicer(engine_pb2_grpc.EngineServiceServicer):
    def __init__(self, service: LinkService) -> None:
        self._service = service

    async def Exchange(  # type: ignore[override]
        self, requests: AsyncIterator[pb.ExchangeRequest], context: grpc.aio.ServicerContext[Any, Any]
    ) -> None:
        # gRPC raises these on a write to a frontend that has just disconnected.
        with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
            await self._service.exchange(requests, context.write)

    async def FetchFiles(
        self, request: pb.FetchFilesRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[pb.FetchFilesResponse]:
        try:
            files = self._service.fetch_files(request.digest)
        except RequestError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, error.message)
        for start in range(0, len(files), _CHUNK_BYTES):
            yield pb.FetchFilesResponse(chunk=files[start : start + _CHUNK_BYTES])
