"""Blocks between backends, as tokenwire.backend.v1.BlockService. With NIXL, gRPC carries only where they are."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import grpc
import numpy as np

from tokenwire._common import network
from tokenwire.backend.v1 import engine_pb2 as pb
from tokenwire.backend.v1 import engine_pb2_grpc
from tokenwire_backend.cache.prefix import HASH_BYTES
from tokenwire_backend.server.blocks.device_entries import EntryBatch
from tokenwire_backend.server.blocks.mover import BlockMover, TransferFailed
from tokenwire_backend.server.blocks.nixl_staging import NixlStaging

_CONNECT_SECONDS = 3
_BATCH_SECONDS = 30  # for either side to take its next turn. The sender's engine first ends its step
_MAX_SENDING = 16
_MAX_CHANNELS = 256
MAX_PULL_BYTES = 64 << 20  # of a PullRequest, which is 34 bytes a block


class BlockServicer(engine_pb2_grpc.BlockServiceServicer):
    def __init__(self, mover: BlockMover, nixl: NixlStaging | None) -> None:
        self._mover, self._nixl = mover, nixl
        self._turns = asyncio.Semaphore(_MAX_SENDING)

    async def Pull(  # type: ignore[override]
        self, requests: AsyncIterator[pb.PullRequest], context: grpc.aio.ServicerContext[Any, Any]
    ) -> None:
        # gRPC raises the last two on a write to a peer that has just gone.
        with contextlib.suppress(TimeoutError, StopAsyncIteration, grpc.aio.InternalError, asyncio.InvalidStateError):
            async with asyncio.timeout(_BATCH_SECONDS):
                request = await anext(requests)
            if problem := self._problem(request):
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, problem)
            batches = self._mover.export(list(request.block_hashes), request.start)
            async with self._turns, contextlib.aclosing(batches):
                async for batch in batches:
                    async with asyncio.timeout(_BATCH_SECONDS):
                        if not (request.over_nixl and self._nixl):
                            for keys, rows in batch.pieces():
                                await context.write(pb.PullResponse(keys=keys, data=rows.tobytes()))
                            continue
                        async with self._nixl.offer(batch.rows) as region:
                            await context.write(pb.PullResponse(keys=batch.keys, region=region))
                            await anext(requests)

    def _problem(self, request: pb.PullRequest) -> str:
        if request.identity != self._mover.identity:
            return "its model, release, kernels, parallel layout or block size is another"
        if request.over_nixl and not self._nixl:
            return "it was started without --kv-transfer nixl"
        is_valid = request.start <= len(request.block_hashes) and set(map(len, request.block_hashes)) <= {HASH_BYTES}
        return "" if is_valid else "the request is malformed"


class BlockClient:
    """It keeps a channel to each peer that has answered."""

    def __init__(self, tls: network.Tls | None, nixl: NixlStaging | None) -> None:
        self._credentials = tls.channel_credentials() if tls else None
        self._nixl = nixl
        self._channels: dict[tuple[str, str], grpc.aio.Channel] = {}

    async def pull(self, peer: pb.Peer, request: pb.PullRequest, max_bytes: int) -> AsyncGenerator[EntryBatch, None]:
        request.over_nixl = self._nixl is not None
        call = engine_pb2_grpc.BlockServiceStub(self._channel(peer, max_bytes)).Pull()
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                with contextlib.suppress(asyncio.InvalidStateError):  # the read below raises why the call ended
                    await call.write(request)
            while True:
                async with asyncio.timeout(_BATCH_SECONDS):
                    if not isinstance(response := await call.read(), pb.PullResponse):
                        return
                    data = await self._data(response)
                    if self._nixl:
                        await call.write(pb.PullRequest())
                if not response.keys or len(data) % len(response.keys):
                    raise TransferFailed("its reply is malformed")
                yield EntryBatch(list(response.keys), np.frombuffer(data, np.uint8).reshape(len(response.keys), -1))
        except (grpc.aio.AioRpcError, TimeoutError, asyncio.InvalidStateError) as error:
            self._channels.pop((peer.address, peer.tls_name), None)  # a channel that failed would wait to reconnect
            details = error.details() if isinstance(error, grpc.aio.AioRpcError) else "it stopped answering"
            raise TransferFailed(details) from None
        finally:
            call.cancel()

    async def _data(self, response: pb.PullResponse) -> bytearray:
        return await self._nixl.fetch(response.region) if self._nixl else bytearray(response.data)

    def _channel(self, peer: pb.Peer, max_bytes: int) -> grpc.aio.Channel:
        key = peer.address, peer.tls_name
        if key not in self._channels:
            if len(self._channels) == _MAX_CHANNELS:
                del self._channels[next(iter(self._channels))]
            options = network.channel_options(max_bytes + MAX_PULL_BYTES)
            self._channels[key] = network.open_channel(peer.address, options, self._credentials, peer.tls_name)
        return self._channels[key]
