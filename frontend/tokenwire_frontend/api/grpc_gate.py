"""What every gRPC API shares: the gate before its RPCs, and a RequestContext for each request."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.message import DecodeError

from tokenwire._common import network
from tokenwire._common.input_size import ALWAYS_FITS, check_protobuf_size
from tokenwire.errors import RequestError
from tokenwire_frontend.api.keys import ApiKeys
from tokenwire_frontend.api.protocol import ApiProtocol
from tokenwire_frontend.core.context import RequestContext
from tokenwire_frontend.core.service import Service

Context = grpc.aio.ServicerContext[Any, Any]

_NOT_PROTOBUF = "the request is not this method's protobuf message, or has a string that is not UTF-8"
_OPEN_SERVICES = ("/grpc.health.", "/grpc.reflection.")
_size_checks = ThreadPoolExecutor(1, "size-checks")
_key_id = ContextVar("key_id", default="")  # from the gate to the RPC's handler


def context_for(context: Context, api: str) -> RequestContext:
    metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
    left = context.time_remaining()
    deadline = None if left is None else time.monotonic() + left
    ctx = RequestContext(api, metadata.get("x-request-id", ""), deadline, metadata.get("traceparent", ""))
    ctx.key_id = _key_id.get()
    return ctx


@contextlib.asynccontextmanager
async def answering(service: Service, context: Context, api: str) -> AsyncIterator[RequestContext]:
    """The RequestContext of an RPC that is one request. An error in the block becomes the RPC's status."""
    with context_for(context, api) as ctx:
        try:
            service.accept(ctx)
            yield ctx
            return
        except (grpc.aio.InternalError, grpc.aio.UsageError):
            ctx.aborted = True  # A write found that the client had gone.
            return
        except Exception as raised:
            error = ctx.explain(raised)
    await network.abort(context, error)


class GrpcGate(grpc.aio.ServerInterceptor):
    """Checks the key of every RPC before its message is parsed.

    It also answers a malformed message with INVALID_ARGUMENT, where gRPC would answer UNKNOWN and log a traceback.
    """

    def __init__(self, keys: ApiKeys, protocols: Sequence[ApiProtocol]) -> None:
        self._keys = keys
        self._admin_apis = {each.name for each in protocols if each.is_admin}
        apis = [(each.name, each.grpc) for each in protocols if each.grpc]
        self._api_names = {f"/{api.service_name}": name for name, api in apis}
        self._open_methods = {f"/{api.service_name}/{method}" for _, api in apis for method in api.open_methods}
        self._handlers: dict[str, Any] = {}

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        method = details.method
        api = self._api_names.get(method.rpartition("/")[0], "grpc")
        keys = self._keys.for_admin if api in self._admin_apis else self._keys
        if keys and method not in self._open_methods and not method.startswith(_OPEN_SERVICES):
            metadata: dict[str, Any] = dict(details.invocation_metadata)
            try:
                _key_id.set(keys.check(metadata.get("authorization", "")))
            except RequestError as error:
                return grpc.stream_stream_rpc_method_handler(partial(_refuse, error, api))
        if method not in self._handlers:
            handler = await continuation(details)
            if handler is None or method.startswith("/grpc.reflection."):
                return handler
            self._handlers[method] = _parsing(handler, api, method)
        return self._handlers[method]


def _parsing(handler: Any, api: str, method: str) -> Any:
    """The handler, with its parsing moved to where a failure can be answered. It must be a coroutine."""
    kind = "_".join("stream" if each else "unary" for each in (handler.request_streaming, handler.response_streaming))
    answer = getattr(handler, kind)

    async def parse(data: bytes) -> Any:
        if len(data) > ALWAYS_FITS:
            message = descriptor_pool.Default().FindMethodByName(method[1:].replace("/", ".")).input_type
            await asyncio.get_running_loop().run_in_executor(_size_checks, check_protobuf_size, data, message)
        try:
            return handler.request_deserializer(data)
        except DecodeError:
            raise RequestError(_NOT_PROTOBUF) from None

    async def answer_one(data: bytes, context: Context) -> Any:
        try:
            request = await parse(data)
        except RequestError as error:
            await _refuse(error, api, data, context)
        return await answer(request, context)

    async def answer_many(stream: AsyncIterator[bytes], context: Context) -> Any:
        refusals: list[RequestError] = []

        async def requests() -> AsyncIterator[object]:
            try:
                async for data in stream:
                    yield await parse(data)
            except RequestError as error:
                refusals.append(error)

        reply = await answer(requests(), context)
        if refusals:
            await _refuse(refusals[0], api, stream, context)
        return reply

    return handler._replace(
        request_deserializer=None, **{kind: answer_many if handler.request_streaming else answer_one}
    )


async def _refuse(error: RequestError, api: str, request: object, context: Any) -> NoReturn:
    with context_for(context, api) as ctx:
        ctx.error = error
    await network.abort(context, error)
