"""The Python client of `tokenwire.v1.InferenceService`.

    with Client("127.0.0.1:50051") as client:
        reply = client.generate([{"role": "user", "content": "Hi"}], max_tokens=20)
        print(reply.choices[0].text)

A prompt is a string, a list of OpenAI-style messages, a list of token ids, or a whole `GenerateRequest`.
Replies are the messages of `tokenwire.v1.inference_pb2`. Every failure is a `RequestError`, and nothing is
retried. `AsyncClient` is the same for asyncio, and `AdminClient` changes a server's adapters and weights.
"""

import asyncio
import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

import grpc

from tokenwire.client import _requests as build
from tokenwire.client._admin import AdminClient
from tokenwire.client._connection import BaseClient
from tokenwire.client._requests import (
    ChatOptions,
    ClassifyOptions,
    Inputs,
    Messages,
    Options,
    Prompt,
    ScoreOptions,
    Texts,
)
from tokenwire.errors import ErrorCode, RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire.v1.inference_pb2_grpc import InferenceServiceStub

if TYPE_CHECKING:
    from tokenwire.v1.inference_pb2_grpc import InferenceServiceAsyncStub

__all__ = ["AdminClient", "AsyncClient", "AsyncStream", "Client", "ErrorCode", "Options", "RequestError", "Stream"]

_In = TypeVar("_In")
_Out = TypeVar("_Out")


class Stream:
    """The chunks of a streamed reply. Closing it, or leaving its `with` block, cancels the request."""

    def __init__(self, connection: BaseClient, call: Any) -> None:
        self._connection = connection
        self._call = call
        self._closed = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pb.GenerateResponse:
        try:
            chunk: pb.GenerateResponse = next(self._call)
        except grpc.RpcError as error:
            raise (StopIteration if self._closed else self._connection._request_error(error)) from None
        return chunk

    def close(self) -> None:
        self._closed = True
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream:
    """The chunks of a streamed reply. Closing it, or leaving its `async with` block, cancels the request."""

    def __init__(self, connection: BaseClient, call: Any) -> None:
        self._connection = connection
        self._call = call
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> pb.GenerateResponse:
        try:
            with self._connection._translating_errors():
                chunk = await self._call.read()
        except asyncio.CancelledError:
            # After `close`, gRPC raises CancelledError. That ends the stream, unless the task itself was cancelled.
            task = asyncio.current_task()
            if not self._closed or (task and task.cancelling()):
                raise
            chunk = None
        if not isinstance(chunk, pb.GenerateResponse):
            raise StopAsyncIteration
        return chunk

    async def close(self) -> None:
        self._closed = True
        self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __del__(self) -> None:
        # gRPC cancels a blocking call that is garbage collected, as after a `break`, but not an asyncio call.
        with suppress(RuntimeError):  # the event loop has closed
            self._call.cancel()


class Client(BaseClient):
    """A blocking client. Threads may share one."""

    @functools.cached_property
    def _channel(self) -> grpc.Channel:
        channel: grpc.Channel = self._open_channel(grpc)
        return channel

    @functools.cached_property
    def _stub(self) -> InferenceServiceStub:
        return InferenceServiceStub(self._channel)

    def _call(self, method: "grpc.UnaryUnaryMultiCallable[_In, _Out]", request: _In, timeout: float | None) -> _Out:
        with self._translating_errors():
            return method(request, **self._call_options(timeout))

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> pb.GenerateResponse:
        """Generates the whole reply."""
        return self._call(self._stub.Generate, build.generate_request(prompt, options), timeout)

    def stream(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> Stream:
        """Streams the reply in chunks. `timeout` is the deadline of the whole stream."""
        request = build.generate_request(prompt, options)
        return Stream(self, self._stub.GenerateStream(request, **self._call_options(timeout)))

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
        """The text of the token ids."""
        return self._call(self._stub.Detokenize, build.detokenize_request(token_ids, skip_special_tokens), timeout).text

    def embed(
        self,
        inputs: Inputs | pb.EmbedRequest,
        *,
        model: str | None = None,
        dimensions: int | None = None,
        priority: int | None = None,
        cache_salt: str | None = None,
        user: str | None = None,
        add_special_tokens: bool | None = None,
        truncate_prompt_tokens: int | None = None,
        truncation_side: str | None = None,
        prompt_name: str | None = None,
        normalize: bool | None = None,
        return_token_ids: bool | None = None,
        timeout: float | None = None,
    ) -> pb.EmbedResponse:
        """A vector for each text or list of ids."""
        request = build.embed_request(
            inputs,
            model=model,
            dimensions=dimensions,
            priority=priority,
            cache_salt=cache_salt,
            user=user,
            add_special_tokens=add_special_tokens,
            truncate_prompt_tokens=truncate_prompt_tokens,
            truncation_side=truncation_side,
            prompt_name=prompt_name,
            normalize=normalize,
            return_token_ids=return_token_ids,
        )
        return self._call(self._stub.Embed, request, timeout)

    def score(
        self,
        queries: Texts | pb.ScoreRequest,
        documents: Texts = (),
        *,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> pb.ScoreResponse:
        """How well each document matches the one query, or its own."""
        return self._call(self._stub.Score, build.score_request(queries, documents, options), timeout)

    def rerank(
        self,
        query: str,
        documents: Texts,
        *,
        top_n: int | None = None,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> pb.ScoreResponse:
        """The documents' scores, best first."""
        return self._call(
            self._stub.Rerank, build.score_request(query, documents, {**options, "top_n": top_n}), timeout
        )

    def classify(
        self, inputs: Inputs | pb.ClassifyRequest, *, timeout: float | None = None, **options: Unpack[ClassifyOptions]
    ) -> pb.ClassifyResponse:
        """A label and the probabilities of all labels, for each text or list of ids."""
        return self._call(self._stub.Classify, build.classify_request(inputs, options), timeout)

    def model_info(self, *, timeout: float | None = None) -> pb.GetModelInfoResponse:
        """The served model's names, limits and chat template."""
        return self._call(self._stub.GetModelInfo, pb.GetModelInfoRequest(), timeout)

    def tokenizer_info(self, *, timeout: float | None = None) -> pb.GetTokenizerInfoResponse:
        """Returns the special tokens and the chat template."""
        return self._call(self._stub.GetTokenizerInfo, pb.GetTokenizerInfoRequest(), timeout)

    def close(self) -> None:
        """Closes the connection and cancels the calls in flight."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(BaseClient):
    """An asyncio client, bound to the event loop that first uses it. Cancelling a task cancels its request."""

    @functools.cached_property
    def _channel(self) -> grpc.aio.Channel:
        channel: grpc.aio.Channel = self._open_channel(grpc.aio)
        return channel

    @functools.cached_property
    def _stub(self) -> "InferenceServiceAsyncStub":
        return InferenceServiceStub(self._channel)

    async def _call(
        self, method: "grpc.aio.UnaryUnaryMultiCallable[_In, _Out]", request: _In, timeout: float | None
    ) -> _Out:
        with self._translating_errors():
            return await method(request, **self._call_options(timeout))

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> pb.GenerateResponse:
        """Generates the whole reply."""
        return await self._call(self._stub.Generate, build.generate_request(prompt, options), timeout)

    def stream(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> AsyncStream:
        """Streams the reply in chunks. `timeout` is the deadline of the whole stream."""
        request = build.generate_request(prompt, options)
        return AsyncStream(self, self._stub.GenerateStream(request, **self._call_options(timeout)))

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
        """The text of the token ids."""
        request = build.detokenize_request(token_ids, skip_special_tokens)
        return (await self._call(self._stub.Detokenize, request, timeout)).text

    async def embed(
        self,
        inputs: Inputs | pb.EmbedRequest,
        *,
        model: str | None = None,
        dimensions: int | None = None,
        priority: int | None = None,
        cache_salt: str | None = None,
        user: str | None = None,
        add_special_tokens: bool | None = None,
        truncate_prompt_tokens: int | None = None,
        truncation_side: str | None = None,
        prompt_name: str | None = None,
        normalize: bool | None = None,
        return_token_ids: bool | None = None,
        timeout: float | None = None,
    ) -> pb.EmbedResponse:
        """A vector for each text or list of ids."""
        request = build.embed_request(
            inputs,
            model=model,
            dimensions=dimensions,
            priority=priority,
            cache_salt=cache_salt,
            user=user,
            add_special_tokens=add_special_tokens,
            truncate_prompt_tokens=truncate_prompt_tokens,
            truncation_side=truncation_side,
            prompt_name=prompt_name,
            normalize=normalize,
            return_token_ids=return_token_ids,
        )
        return await self._call(self._stub.Embed, request, timeout)

    async def score(
        self,
        queries: Texts | pb.ScoreRequest,
        documents: Texts = (),
        *,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> pb.ScoreResponse:
        """How well each document matches the one query, or its own."""
        return await self._call(self._stub.Score, build.score_request(queries, documents, options), timeout)

    async def rerank(
        self,
        query: str,
        documents: Texts,
        *,
        top_n: int | None = None,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> pb.ScoreResponse:
        """The documents' scores, best first."""
        return await self._call(
            self._stub.Rerank, build.score_request(query, documents, {**options, "top_n": top_n}), timeout
        )

    async def classify(
        self, inputs: Inputs | pb.ClassifyRequest, *, timeout: float | None = None, **options: Unpack[ClassifyOptions]
    ) -> pb.ClassifyResponse:
        """A label and the probabilities of all labels, for each text or list of ids."""
        return await self._call(self._stub.Classify, build.classify_request(inputs, options), timeout)

    async def model_info(self, *, timeout: float | None = None) -> pb.GetModelInfoResponse:
        """The served model's names, limits and chat template."""
        return await self._call(self._stub.GetModelInfo, pb.GetModelInfoRequest(), timeout)

    async def tokenizer_info(self, *, timeout: float | None = None) -> pb.GetTokenizerInfoResponse:
        """Returns the special tokens and the chat template."""
        return await self._call(self._stub.GetTokenizerInfo, pb.GetTokenizerInfoRequest(), timeout)

    async def close(self) -> None:
        """Closes the connection and cancels the calls in flight."""
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
