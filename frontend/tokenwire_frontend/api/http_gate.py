"""The gate that every HTTP request passes, and what a route may rely on because of it.

By the time a POST reaches its route, its key has been checked, its body is in memory and within the limit, and it has
a RequestContext. If the client goes away, the route is cancelled and its work stops, whether it streams or not. A
RequestError that a route raises is answered in the shape of the route's API.
"""

import asyncio
import json
import logging
import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenwire._common.input_size import ALWAYS_FITS
from tokenwire.errors import ErrorCode, RequestError
from tokenwire_frontend.api.keys import ApiKeys
from tokenwire_frontend.api.load_report import ORCA_REQUEST_HEADER, orca_headers
from tokenwire_frontend.api.message_count import check_message_count
from tokenwire_frontend.api.protocol import ApiProtocol, HttpApi
from tokenwire_frontend.core.context import RequestContext, request_id_from
from tokenwire_frontend.core.service import Service

log = logging.getLogger(__name__)

STATUSES = {
    ErrorCode.INVALID: 400,
    ErrorCode.UNAUTHENTICATED: 401,
    ErrorCode.NOT_FOUND: 404,
    ErrorCode.TOO_LARGE: 413,
    ErrorCode.OVERLOADED: 429,
    ErrorCode.FAILED: 500,
    ErrorCode.UNAVAILABLE: 503,
    ErrorCode.DEADLINE: 504,
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}
_PROBES = re.compile(r"/(health|live|load|metrics)")
_BODY_PAUSE = 60.0


def context_of(request: Request) -> RequestContext:
    """The RequestContext of a POST. The gate ends it."""
    ctx: RequestContext = request.scope["tokenwire.context"]
    return ctx


def body_of(request: Request) -> bytes:
    body: bytes = request.scope["tokenwire.body"]
    return body


async def no_route(request: Request, raised: Exception) -> Response:
    """Answers a path or a method that no route has."""
    assert isinstance(raised, HTTPException)
    why = "there is no such route" if raised.status_code == 404 else "the route does not take this method"
    error = RequestError(f"{request.method} {request.scope['path'][:200]}: {why}")
    if request.method == "POST":
        context_of(request).error = error
    else:
        log.info("%s", error.message)
    response = _error_response(request.scope["tokenwire.api"], error, raised.status_code)
    response.headers.update(raised.headers or {})
    return response


def _error_response(api: HttpApi, error: RequestError, status: int | None = None) -> Response:
    status = status or STATUSES[error.code]
    headers = _HEADERS.get(status) if error.retry_after is None else {"retry-after": str(error.retry_after)}
    return Response(json.dumps(api.error_body(error, status)), status, headers, "application/json")


def _check_key(scope: Scope, headers: Headers) -> str:
    keys: ApiKeys = scope["tokenwire.keys"]
    return keys.check(headers.get("authorization", ""), headers.get(scope["tokenwire.api"].key_header or "", ""))


class HttpGate:
    """ASGI middleware."""

    def __init__(
        self, app: ASGIApp, service: Service, protocols: Sequence[ApiProtocol], keys: ApiKeys, max_body_bytes: int
    ) -> None:
        self._app, self._service, self._max_body_bytes = app, service, max_body_bytes
        self._apis = [
            (each.name, each.http, keys.for_admin if each.is_admin else keys) for each in protocols if each.http
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        name, api, keys = next(each for each in self._apis if each[1].paths.fullmatch(path))
        scope["tokenwire.api"], scope["tokenwire.keys"] = api, keys
        if scope["method"] == "POST":
            with RequestContext(name, headers.get("x-request-id", ""), None, headers.get("traceparent", "")) as ctx:
                await self._post(ctx, headers, scope, receive, send)
            return

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                request_id = request_id_from(headers.get("x-request-id", ""))
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            if not (_PROBES.fullmatch(path) or (api.open_paths and api.open_paths.fullmatch(path))):
                _check_key(scope, headers)
            await self._app(scope, receive, send_with_id)
        except RequestError as error:
            await _error_response(api, error)(scope, receive, send_with_id)

    async def _post(self, ctx: RequestContext, headers: Headers, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal started
            if not started:
                started = True
                message["headers"] = [*message["headers"], (b"x-request-id", ctx.request_id.encode())]
                if id_header := scope["tokenwire.api"].request_id_header:
                    message["headers"].append((id_header.encode(), ctx.request_id.encode()))
                if ctx.reply_digest:
                    message["headers"].append((b"x-tokenwire-digest", ctx.reply_digest.encode()))
                if ctx.notes:
                    message["headers"].append((b"x-tokenwire-notes", ", ".join(ctx.notes.kinds).encode()))
                if wanted := headers.get(ORCA_REQUEST_HEADER):
                    message["headers"] += orca_headers(wanted, self._service.ready_backends)
                if self._service.draining:
                    message["headers"].append((b"connection", b"close"))
            await send(message)

        try:
            ctx.key_id = _check_key(scope, headers)
            self._service.accept(ctx)
            body = await self._receive_body(headers, receive)
            if body is None:
                ctx.aborted = True
                return
            if len(body) > ALWAYS_FITS:
                await self._service.offload(len(body), check_message_count, body, self._service.options.max_messages)
            scope["tokenwire.context"], scope["tokenwire.body"] = ctx, body
            await self._run(ctx, scope, receive, send_with_headers)
        except Exception as raised:
            error = ctx.explain(raised)
            if not started:
                await _error_response(scope["tokenwire.api"], error)(scope, receive, send_with_headers)

    async def _receive_body(self, headers: Headers, receive: Receive) -> bytes | None:
        """None if the client went away."""
        size, declared, chunks = 0, int(headers.get("content-length", 0)), []
        while max(size, declared) <= self._max_body_bytes:
            try:
                async with asyncio.timeout(_BODY_PAUSE):
                    message = await receive()
            except TimeoutError:
                raise RequestError(f"the request's body stopped arriving for {_BODY_PAUSE:.0f} s") from None
            if message["type"] == "http.disconnect":
                return None
            chunks.append(message["body"])
            size += len(chunks[-1])
            if not message["more_body"] and size <= self._max_body_bytes:
                return b"".join(chunks)
        raise RequestError(
            f"the request's body is over the limit of {self._max_body_bytes} bytes (--max-request-bytes)",
            code=ErrorCode.TOO_LARGE,
        )

    async def _run(self, ctx: RequestContext, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs the route until it ends or the client goes away."""
        answered = False

        async def replay() -> Message:
            return {"type": "http.request", "body": scope["tokenwire.body"], "more_body": False}

        async def send_and_track(message: Message) -> None:
            nonlocal answered
            await send(message)
            answered = message["type"] == "http.response.body" and not message.get("more_body")

        async def watch(limit: asyncio.Timeout) -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not answered:
                ctx.aborted = True
                limit.reschedule(0)

        # With ASGI 2.4, a StreamingResponse starts no task of its own to watch for a disconnect. `watch` does that.
        scope["asgi"] = {**scope["asgi"], "spec_version": "2.4"}
        try:
            async with asyncio.timeout(None) as limit:
                watcher = asyncio.create_task(watch(limit))
                try:
                    await self._app(scope, replay, send_and_track)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not ctx.aborted:
                raise
