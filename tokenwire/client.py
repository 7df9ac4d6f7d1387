"""The Python client of `tokenwire.v1.InferenceService`.

    with Client("127.0.0.1:50051") as client:
        reply = client.generate([{"role": "user", "content": "Hi"}], max_tokens=20)
        print(reply.choices[0].text)

A prompt is a string, a list of OpenAI-style messages, a list of token ids, or a whole `GenerateRequest`.
Replies are the messages of `tokenwire.v1.inference_pb2`. Every failure is a `RequestError`, and nothing is
retried. `AsyncClient` is the same for asyncio.
"""

import asyncio
import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

import grpc

from tokenwire._common import client_requests as build
from tokenwire._common.client_requests import ChatOptions, Messages, Options, Prompt
from tokenwire.errors import ErrorCode, RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire.v1.inference_pb2_grpc import InferenceServiceStub

if TYPE_CHECKING:
    from tokenwire.v1.inference_pb2_grpc import InferenceServiceAsyncStub

__all__ = ["AsyncClient", "AsyncStream", "Client", "ErrorCode", "Options", "RequestError", "Stream"]

_In = TypeVar("_In")
_Out = TypeVar("_Out")

_LOOPBACK = re.compile(r"(localhost|127\.[\d.]+|\[::1\]):")
# Any other status comes from the network, a proxy or a server that is stopping.
_CODES = {
    grpc.StatusCode.INVALID_ARGUMENT: ErrorCode.INVALID,
    grpc.StatusCode.NOT_FOUND: ErrorCode.NOT_FOUND,
    grpc.StatusCode.UNAUTHENTICATED: ErrorCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED: ErrorCode.UNAUTHENTICATED,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ErrorCode.OVERLOADED,
    grpc.StatusCode.DEADLINE_EXCEEDED: ErrorCode.DEADLINE,
    grpc.StatusCode.INTERNAL: ErrorCode.FAILED,
    grpc.StatusCode.UNKNOWN: ErrorCode.FAILED,
}


class _Connection:
    """What both clients share: the settings, and the meaning of a failure."""

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        tls: bool | grpc.ChannelCredentials = False,
        timeout: float | None = None,
        max_message_bytes: int = 256 << 20,
    ) -> None:
        """Connects on first use, and again after a failure.

        `address` is HOST:PORT or any gRPC target; calls are spread over all of a name's addresses. `tls=True`
        trusts the public authorities, and `grpc.ssl_channel_credentials(...)` names your own. `timeout` is the
        deadline in seconds of each call that gives none. `max_message_bytes` bounds requests and replies.
        """
        if not address or address.startswith(("http://", "https://", "grpc://")):
            raise ValueError(f"the address must be HOST:PORT, with the gRPC port, not {address!r}")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ValueError("the API key must be printable ASCII: look for a line break at its end")
        self._address = address
        self._timeout = timeout
        self._metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        self._credentials = grpc.ssl_channel_credentials() if tls is True else tls or None
        self._options = [
            ("grpc.max_send_message_length", max_message_bytes),
            ("grpc.max_receive_message_length", max_message_bytes),
            ("grpc.lb_policy_name", "round_robin"),
            # A connection for each client, so that several clients reach several workers behind one port.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", int(not _LOOPBACK.match(address))),
            # By default a restarted server goes unnoticed for up to two minutes, and a vanished one for ever.
            ("grpc.max_reconnect_backoff_ms", 2_000),
            ("grpc.keepalive_time_ms", 30_000),
            ("grpc.http2.max_pings_without_data", 0),
        ]

    def _open(self, api: Any) -> Any:
        if self._credentials:
            return api.secure_channel(self._address, self._credentials, self._options)
        return api.insecure_channel(self._address, self._options)

    def _settings(self, timeout: float | None) -> dict[str, Any]:
        return {"timeout": self._timeout if timeout is None else timeout, "metadata": self._metadata}

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise self._failure(error) from None

    def _failure(self, error: Any) -> RequestError:
        status, message = error.code(), error.details() or error.code().name
        trailers = dict(tuple(error.trailing_metadata() or ()))
        code = _CODES.get(status, ErrorCode.UNAVAILABLE)
        if trailers.get("tokenwire-code") in list(ErrorCode):
            code = ErrorCode(trailers["tokenwire-code"])
        elif code is ErrorCode.OVERLOADED and "larger than max" in message:
            code = ErrorCode.TOO_LARGE  # gRPC uses one status for both, and only one is worth a retry
        elif status is grpc.StatusCode.UNIMPLEMENTED:
            return build.NoAnswer(f"{self._address} is not a tokenwire frontend: a backend, perhaps", code=code)
        elif code is ErrorCode.UNAVAILABLE:
            return build.NoAnswer(f"no answer from {self._address}: {message}", code=code)
        return RequestError(message, field=trailers.get("tokenwire-field", ""), code=code)


class Stream:
    """The pieces of a reply. Closing it, or leaving its `with` block, cancels the request."""

    def __init__(self, connection: _Connection, call: Any) -> None:
        self._connection = connection
        self._call = call
        self._closed = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pb.GenerateResponse:
        try:
            piece: pb.GenerateResponse = next(self._call)
        except grpc.RpcError as error:
            raise (StopIteration if self._closed else self._connection._failure(error)) from None
        return piece

    def close(self) -> None:
        self._closed = True
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream:
    """The pieces of a reply. Closing it, or leaving its `async with` block, cancels the request."""

    def __init__(self, connection: _Connection, call: Any) -> None:
        self._connection = connection
        self._call = call
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> pb.GenerateResponse:
        try:
            with self._connection._translated():
                piece = await self._call.read()
        except asyncio.CancelledError:
            # gRPC reports a closed call as a cancelled task, which would end the caller's too.
            task = asyncio.current_task()
            if not self._closed or (task and task.cancelling()):
                raise
            piece = None
        if not isinstance(piece, pb.GenerateResponse):
            raise StopAsyncIteration
        return piece

    async def close(self) -> None:
        self._closed = True
        self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __del__(self) -> None:
        # A blocking call cancels itself when it is dropped, as after a `break`. An asyncio call does not.
        with suppress(RuntimeError):  # its loop has closed
            self._call.cancel()


class Client(_Connection):
    """A blocking client. Threads may share one."""

    @functools.cached_property
    def _channel(self) -> grpc.Channel:
        channel: grpc.Channel = self._open(grpc)
        return channel

    @functools.cached_property
    def _stub(self) -> InferenceServiceStub:
        return InferenceServiceStub(self._channel)

    def _call(self, method: "grpc.UnaryUnaryMultiCallable[_In, _Out]", request: _In, timeout: float | None) -> _Out:
        with self._translated():
            return method(request, **self._settings(timeout))

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> pb.GenerateResponse:
        """A whole reply."""
        return self._call(self._stub.Generate, build.generate_request(prompt, options), timeout)

    def stream(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> Stream:
        """A reply, piece by piece. `timeout` covers all of it."""
        request = build.generate_request(prompt, options)
        return Stream(self, self._stub.GenerateStream(request, **self._settings(timeout)))

    def render(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> pb.RenderResponse:
        """The prompt and the settings that `generate` would use."""
        return self._call(self._stub.Render, build.generate_request(prompt, options), timeout)

    def tokenize(
        self,
        prompt: str | Messages,
        *,
        add_special_tokens: bool | None = None,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[int]:
        """The ids of a text, or of a rendered conversation."""
        request = build.tokenize_request(prompt, add_special_tokens, options)
        return list(self._call(self._stub.Tokenize, request, timeout).token_ids)

    def detokenize(
        self, token_ids: Sequence[int], *, skip_special_tokens: bool = False, timeout: float | None = None
    ) -> str:
        """The text of some ids."""
        return self._call(self._stub.Detokenize, build.detokenize_request(token_ids, skip_special_tokens), timeout).text

    def embed(
        self,
        inputs: str | Sequence[str | Sequence[int]],
        *,
        model: str | None = None,
        dimensions: int | None = None,
        priority: int | None = None,
        cache_salt: str | None = None,
        timeout: float | None = None,
    ) -> pb.EmbedResponse:
        """A vector for each text or list of ids."""
        request = build.embed_request(
            inputs, model=model, dimensions=dimensions, priority=priority, cache_salt=cache_salt
        )
        return self._call(self._stub.Embed, request, timeout)

    def model_info(self, *, timeout: float | None = None) -> pb.GetModelInfoResponse:
        """What is served."""
        return self._call(self._stub.GetModelInfo, pb.GetModelInfoRequest(), timeout)

    def close(self) -> None:
        """Ends the connection, and cancels the calls that are under way."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """An asyncio client, for the event loop that first uses it. Cancelling a task cancels its request."""

    @functools.cached_property
    def _channel(self) -> grpc.aio.Channel:
        channel: grpc.aio.Channel = self._open(grpc.aio)
        return channel

    @functools.cached_property
    def _stub(self) -> "InferenceServiceAsyncStub":
        return InferenceServiceStub(self._channel)

    async def _call(
        self, method: "grpc.aio.UnaryUnaryMultiCallable[_In, _Out]", request: _In, timeout: float | None
    ) -> _Out:
        with self._translated():
            return await method(request, **self._settings(timeout))

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> pb.GenerateResponse:
        """A whole reply."""
        return await self._call(self._stub.Generate, build.generate_request(prompt, options), timeout)

    def stream(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> AsyncStream:
        """A reply, piece by piece. `timeout` covers all of it."""
        request = build.generate_request(prompt, options)
        return AsyncStream(self, self._stub.GenerateStream(request, **self._settings(timeout)))

    async def render(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> pb.RenderResponse:
        """The prompt and the settings that `generate` would use."""
        return await self._call(self._stub.Render, build.generate_request(prompt, options), timeout)

    async def tokenize(
        self,
        prompt: str | Messages,
        *,
        add_special_tokens: bool | None = None,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[int]:
        """The ids of a text, or of a rendered conversation."""
        request = build.tokenize_request(prompt, add_special_tokens, options)
        return list((await self._call(self._stub.Tokenize, request, timeout)).token_ids)

    async def detokenize(
        self, token_ids: Sequence[int], *, skip_special_tokens: bool = False, timeout: float | None = None
    ) -> str:
        """The text of some ids."""
        request = build.detokenize_request(token_ids, skip_special_tokens)
        return (await self._call(self._stub.Detokenize, request, timeout)).text

    async def embed(
        self,
        inputs: str | Sequence[str | Sequence[int]],
        *,
        model: str | None = None,
        dimensions: int | None = None,
        priority: int | None = None,
        cache_salt: str | None = None,
        timeout: float | None = None,
    ) -> pb.EmbedResponse:
        """A vector for each text or list of ids."""
        request = build.embed_request(
            inputs, model=model, dimensions=dimensions, priority=priority, cache_salt=cache_salt
        )
        return await self._call(self._stub.Embed, request, timeout)

    async def model_info(self, *, timeout: float | None = None) -> pb.GetModelInfoResponse:
        """What is served."""
        return await self._call(self._stub.GetModelInfo, pb.GetModelInfoRequest(), timeout)

    async def close(self) -> None:
        """Ends the connection, and cancels the calls that are under way."""
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
