"""The public gRPC API, and what any gRPC adapter needs: a RequestContext for each request, and the gate before it."""

import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError

from tokenwire._common import network
from tokenwire._common.replies import join
from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire.v1 import inference_pb2_grpc
from tokenwire_frontend.api.keys import ApiKeys
from tokenwire_frontend.core.context import RequestContext
from tokenwire_frontend.core.service import Service

Context = grpc.aio.ServicerContext[Any, Any]

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name
_POOL: Any = pb.DESCRIPTOR.pool
_NOT_PROTOBUF = "the request is not this method's protobuf message, or has a string that is not UTF-8"
_OPEN_METHODS = (
    "/grpc.health.",
    "/grpc.reflection.",
    *(f"/inference.GRPCInferenceService/{probe}" for probe in ("ServerLive", "ServerReady", "ModelReady")),
)


def call_for(context: Context, api: str) -> RequestContext:
    metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
    left = context.time_remaining()
    deadline = None if left is None else time.monotonic() + left
    return RequestContext(api, metadata.get("x-request-id", ""), deadline, metadata.get("traceparent", ""))


@contextlib.asynccontextmanager
async def answering(service: Service, context: Context, api: str = "grpc") -> AsyncIterator[RequestContext]:
    """The RequestContext of an RPC that is one request. An error in the block becomes the RPC's status."""
    with call_for(context, api) as call:
        try:
            service.accept(call)
            yield call
            return
        except (grpc.aio.InternalError, grpc.aio.UsageError):
            call.aborted = True  # A write found that the client had gone.
            return
        except Exception as raised:
            error = call.explain(raised)
    await network.abort(context, error)


class InferenceServicer(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with answering(self._service, context) as call:
            pieces = [piece async for piece in await self._service.generate(request, call)]
            return join(pieces)

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with answering(self._service, context) as call:
            generation = await self._service.generate(request, call)
            await context.send_initial_metadata((("x-request-id", call.request_id),))
            async for piece in generation:
                await context.write(piece)

    async def Render(self, request: pb.GenerateRequest, context: Context) -> pb.RenderResponse:
        async with answering(self._service, context) as call:
            return await self._service.render(request, call)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with answering(self._service, context) as call:
            return await self._service.tokenize(request, call)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with answering(self._service, context) as call:
            return await self._service.detokenize(request, call)

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        async with answering(self._service, context) as call:
            return await self._service.embed(request, call)

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: Context) -> pb.GetModelInfoResponse:
        try:
            return self._service.model_info()
        except RequestError as error:
            await network.abort(context, error)


class ReflectionPool:
    """The default descriptor pool, for reflection. That one cannot find a method or a field, and grpcurl asks."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_POOL, name)

    def FindFileContainingSymbol(self, symbol: str) -> Any:
        try:
            return _POOL.FindFileContainingSymbol(symbol)
        except KeyError:
            return _POOL.FindFileContainingSymbol(symbol.rpartition(".")[0])


class GrpcGate(grpc.aio.ServerInterceptor):
    """Every service on the server passes it. It checks the key before any message is parsed, and names a
    message that cannot be parsed, for which gRPC would answer UNKNOWN and log a traceback.
    """

    def __init__(self, keys: ApiKeys) -> None:
        self._keys = keys
        self._handlers: dict[str, Any] = {}

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        method = details.method
        api = "kserve" if method.startswith("/inference.") else "grpc"
        if self._keys and not method.startswith(_OPEN_METHODS):
            metadata: dict[str, Any] = dict(details.invocation_metadata)
            try:
                self._keys.check(metadata.get("authorization", ""))
            except RequestError as error:
                return grpc.stream_stream_rpc_method_handler(partial(_refuse, error, api))
        if method not in self._handlers:
            handler = await continuation(details)
            if handler is None or method.startswith("/grpc.reflection."):
                return handler
            self._handlers[method] = _parsing(handler, api)
        return self._handlers[method]


def _parsing(handler: Any, api: str) -> Any:
    """The handler, with its parsing moved to where a failure can be answered. It must be a coroutine."""
    kind = "_".join("stream" if each else "unary" for each in (handler.request_streaming, handler.response_streaming))
    answer, parse = getattr(handler, kind), handler.request_deserializer

    async def answer_one(data: bytes, context: Context) -> Any:
        try:
            request = parse(data)
        except DecodeError:
            await _refuse(RequestError(_NOT_PROTOBUF), api, data, context)
        return await answer(request, context)

    async def answer_many(stream: AsyncIterator[bytes], context: Context) -> Any:
        malformed = False

        async def requests() -> AsyncIterator[object]:
            nonlocal malformed
            try:
                async for data in stream:
                    yield parse(data)
            except DecodeError:
                malformed = True

        reply = await answer(requests(), context)
        if malformed:
            await _refuse(RequestError(_NOT_PROTOBUF), api, stream, context)
        return reply

    return handler._replace(
        request_deserializer=None, **{kind: answer_many if handler.request_streaming else answer_one}
    )


async def _refuse(error: RequestError, api: str, request: object, context: Any) -> NoReturn:
    with call_for(context, api) as call:
        call.error = error
    await network.abort(context, error)
