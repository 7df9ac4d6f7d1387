"""What carries a link's messages: gRPC to another process, or queues to a backend in this one."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import grpc

from tokenwire._common import network
from tokenwire._common.link import LinkEndpoint
from tokenwire.backend.v1 import engine_pb2, engine_pb2_grpc
from tokenwire.errors import RequestError


class LinkBroken(Exception):
    """The stream has ended or cannot be opened. The message says why."""


class LinkStream(Protocol):
    """One open exchange with a backend. Each method raises LinkBroken once it has ended."""

    async def read(self) -> engine_pb2.ExchangeResponse: ...
    async def write(self, request: engine_pb2.ExchangeRequest) -> None: ...
    async def fetch_files(self, digest: str) -> bytes: ...


class LinkTransport(Protocol):
    def open(self) -> AbstractAsyncContextManager[LinkStream]:
        """Leaving the block ends the stream, and the backend then cancels its sequences."""


class GrpcTransport:
    def __init__(self, address: str, host: str, tls: network.Tls | None, fetch_timeout: float) -> None:
        """`host` is the name that the backend's certificate must be for."""
        self._address, self._host, self._fetch_timeout = address, host, fetch_timeout
        self._is_local = address.startswith("unix:")
        self._credentials = tls.channel_credentials() if tls else None

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[LinkStream]:
        async with self._channel() as channel:
            # After a timeout the call goes ahead anyway, because its error says why there is no connection.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if self._is_local else 3):
                    await channel.channel_ready()
            yield _GrpcStream(engine_pb2_grpc.EngineServiceStub(channel), self._fetch_timeout)

    def _channel(self) -> grpc.aio.Channel:
        options = [
            *network.channel_options(),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 100 if self._is_local else 500),
            # Each read costs a turn of the event loop, however small the message. A small flow-control window makes
            # a backend that gets ahead wait and merge its steps, where they would otherwise queue up here one by one.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", 8192),
        ]
        return network.open_channel(self._address, options, self._credentials, self._host)


class _GrpcStream:
    def __init__(self, stub: "engine_pb2_grpc.EngineServiceAsyncStub", fetch_timeout: float) -> None:
        self._stub, self._fetch_timeout = stub, fetch_timeout
        self._call = stub.Exchange()

    async def read(self) -> engine_pb2.ExchangeResponse:
        try:
            response = await self._call.read()
        except grpc.aio.AioRpcError as error:
            raise _broken(error) from None
        if not isinstance(response, engine_pb2.ExchangeResponse):
            raise LinkBroken("it closed the stream")
        return response

    async def write(self, request: engine_pb2.ExchangeRequest) -> None:
        try:
            await self._call.write(request)
        except (asyncio.InvalidStateError, grpc.RpcError):
            raise LinkBroken("the stream has ended") from None

    async def fetch_files(self, digest: str) -> bytes:
        parts = self._stub.FetchFiles(engine_pb2.FetchFilesRequest(digest=digest), timeout=self._fetch_timeout)
        try:
            return b"".join([part.chunk async for part in parts])
        except grpc.aio.AioRpcError as error:
            raise _broken(error) from None


def _broken(error: grpc.aio.AioRpcError) -> LinkBroken:
    return LinkBroken(error.details() or error.code().name)


class MemoryTransport:
    """To a backend that runs on the same event loop. Messages are handed over without being serialized."""

    def __init__(self, endpoint: LinkEndpoint) -> None:
        self._endpoint = endpoint

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[LinkStream]:
        stream = _MemoryStream(self._endpoint)
        serving = asyncio.create_task(stream.serve())
        try:
            yield stream
        finally:
            serving.cancel()
            await asyncio.wait([serving])


class _MemoryStream:
    def __init__(self, endpoint: LinkEndpoint) -> None:
        self._endpoint = endpoint
        self._requests: asyncio.Queue[engine_pb2.ExchangeRequest] = asyncio.Queue()
        # One slot, so that a backend that gets ahead waits and merges its steps, as it does over gRPC.
        self._responses: asyncio.Queue[engine_pb2.ExchangeResponse | LinkBroken] = asyncio.Queue(1)

    async def serve(self) -> None:
        async def requests() -> AsyncIterator[engine_pb2.ExchangeRequest]:
            while True:
                yield await self._requests.get()

        try:
            await self._endpoint.exchange(requests(), self._responses.put)
        except Exception as error:
            await self._responses.put(LinkBroken(f"it raised {error!r}"))
        else:
            await self._responses.put(LinkBroken("it closed the stream"))

    async def read(self) -> engine_pb2.ExchangeResponse:
        response = await self._responses.get()
        if isinstance(response, LinkBroken):
            raise response
        return response

    async def write(self, request: engine_pb2.ExchangeRequest) -> None:
        self._requests.put_nowait(request)

    async def fetch_files(self, digest: str) -> bytes:
        try:
            return self._endpoint.fetch_files(digest)
        except RequestError as error:
            raise LinkBroken(error.message) from None
