"""What an HTTP adapter may rely on, and the gate that provides it.

By the time a POST reaches its route, its key has been checked, its body is in memory and within the
limit, and it has a RequestContext. If the client goes away, the route is cancelled and the RequestContext's work stops,
whether it streams or not. A RequestError that a route raises is answered in OpenAI's shape, or in the
Open Inference Protocol's under /v2.
"""

import asyncio
import json
import re

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenwire.errors import ErrorCode, RequestError
from tokenwire_frontend.api.keys import ApiKeys
from tokenwire_frontend.core.context import RequestContext
from tokenwire_frontend.core.service import Service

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
_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}
_OPEN_PATHS = re.compile(r"/(health|live|metrics|v2/health/(live|ready)|v2/models/.+/ready)")
_BODY_PAUSE = 60.0


def call_of(request: Request) -> RequestContext:
    """The RequestContext of a POST. The gate ends it."""
    call: RequestContext = request.scope["tokenwire.call"]
    return call


async def read_body(request: Request) -> bytes:
    body: bytes = request.scope["tokenwire.body"]
    return body


def error_body(error: RequestError) -> dict[str, object]:
    """OpenAI's shape, for a reply or a stream's last event."""
    status = STATUSES[error.code]
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": error.message, "type": kind, "param": error.field or None, "code": error.code.value}}


def error_response(error: RequestError, path: str = "", status: int | None = None) -> Response:
    status = status or STATUSES[error.code]
    body = {"error": error.message} if _api_of(path) == "kserve" else error_body(error)
    return Response(json.dumps(body), status, _HEADERS.get(status), "application/json")


def _api_of(path: str) -> str:
    return "kserve" if path.startswith("/v2") else "openai"


class HttpGate:
    """ASGI middleware that every request passes."""

    def __init__(self, app: ASGIApp, service: Service, keys: ApiKeys, max_body_bytes: int) -> None:
        self._app, self._service, self._keys, self._max_body_bytes = app, service, keys, max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        if scope["method"] == "POST":
            with RequestContext(
                _api_of(path), headers.get("x-request-id", ""), None, headers.get("traceparent", "")
            ) as call:
                await self._post(call, headers, scope, receive, send)
            return
        try:
            if not _OPEN_PATHS.fullmatch(path):
                self._keys.check(headers.get("authorization", ""))
            await self._app(scope, receive, send)
        except RequestError as error:
            await error_response(error, path)(scope, receive, send)

    async def _post(self, call: RequestContext, headers: Headers, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if not started:
                started = True
                message["headers"] = [*message["headers"], (b"x-request-id", call.request_id.encode())]
                if self._service.draining:
                    message["headers"].append((b"connection", b"close"))
                if message["status"] >= 400 and call.error is None:
                    codes = (code for code, status in STATUSES.items() if status == message["status"])
                    call.error = RequestError("the route refused it", code=next(codes, ErrorCode.INVALID))
            await send(message)

        try:
            self._keys.check(headers.get("authorization", ""))
            self._service.accept(call)
            body = await self._receive_body(headers, receive)
            if body is None:
                call.aborted = True
                return
            scope["tokenwire.call"], scope["tokenwire.body"] = call, body
            await self._run(call, scope, receive, send_with_id)
        except Exception as raised:
            error = call.explain(raised)
            if not started:
                await error_response(error, scope["path"])(scope, receive, send_with_id)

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

    async def _run(self, call: RequestContext, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs the route until it ends or the client goes away."""
        answered = False

        async def replay() -> Message:
            return {"type": "http.request", "body": scope["tokenwire.body"], "more_body": False}

        async def send_and_note(message: Message) -> None:
            nonlocal answered
            await send(message)
            answered = message["type"] == "http.response.body" and not message.get("more_body")

        async def watch(limit: asyncio.Timeout) -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not answered:
                call.aborted = True
                limit.reschedule(0)

        # From this version on, Starlette's streams leave disconnects to us and start no task of their own.
        scope["asgi"] = {**scope["asgi"], "spec_version": "2.4"}
        try:
            async with asyncio.timeout(None) as limit:
                watcher = asyncio.create_task(watch(limit))
                try:
                    await self._app(scope, replay, send_and_note)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not call.aborted:
                raise
