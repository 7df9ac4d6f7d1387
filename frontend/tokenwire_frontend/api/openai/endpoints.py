"""The OpenAI routes. Each reads a body, calls the service and writes its answer; the gate answers what they raise."""

import time
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from tokenwire.errors import ErrorCode, RequestError
from tokenwire_frontend.api.http_gate import call_of, error_body, read_body
from tokenwire_frontend.api.openai import prompts, replies, requests
from tokenwire_frontend.api.openai.fields import shown
from tokenwire_frontend.core.context import RequestContext
from tokenwire_frontend.core.service import Service

T = TypeVar("T")


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def event(content: Any) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


def event_stream(events: AsyncIterator[bytes]) -> Response:
    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}  # or nginx holds the events back
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")


def routes(service: Service) -> list[Route]:
    api = _OpenAIRoutes(service)
    table: list[tuple[str, str, Callable[..., Any]]] = [
        ("POST", "/v1/chat/completions", api.chat_completions),
        ("POST", "/v1/completions", api.completions),
        ("POST", "/v1/embeddings", api.embeddings),
        ("POST", "/v1/render", api.render),
        ("GET", "/v1/models", api.models),
        ("GET", "/v1/models/{name:path}", api.model),
        ("POST", "/tokenize", api.tokenize),
        ("POST", "/detokenize", api.detokenize),
    ]
    # KServe serves OpenAI's routes under /openai.
    return [Route(root + path, handle, methods=[method]) for root in ("", "/openai") for method, path, handle in table]


class _OpenAIRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._started = int(time.time())

    async def chat_completions(self, request: Request) -> Response:
        return await self._complete(await self._read(request, requests.read_chat_completion), call_of(request))

    async def completions(self, request: Request) -> Response:
        return await self._complete(await self._read(request, requests.read_completion), call_of(request))

    async def embeddings(self, request: Request) -> Response:
        embeddings = await self._read(request, requests.read_embeddings)
        response = await self._service.embed(embeddings.request, call_of(request))
        return await self._write(response.ByteSize(), lambda: replies.embeddings_reply(embeddings, response))

    async def render(self, request: Request) -> Response:
        completion = await self._read(request, requests.read_render)
        with requests.named_as_sent(completion.names):
            response = await self._service.render(completion.requests[0], call_of(request))
        return await self._write(response.ByteSize(), lambda: replies.render_reply(response))

    async def tokenize(self, request: Request) -> Response:
        response = await self._service.tokenize(await self._read(request, requests.read_tokenize), call_of(request))
        tokens = list(response.token_ids)
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": response.max_model_len})

    async def detokenize(self, request: Request) -> Response:
        tokens = await self._read(request, requests.read_detokenize)
        with requests.named_as_sent({"token_ids": "tokens"}):
            response = await self._service.detokenize(tokens, call_of(request))
        return json_response({"prompt": response.text})

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": replies.model_cards(self._service.model_info(), self._started)})

    async def model(self, request: Request) -> Response:
        name = request.path_params["name"]
        for card in replies.model_cards(self._service.model_info(), self._started):
            if card["id"] == name:
                return json_response(card)
        message = f"the model {shown(name)} is not served here; /v1/models lists those that are"
        raise RequestError(message, field="model", code=ErrorCode.NOT_FOUND)

    async def _read(self, request: Request, read: Callable[[bytes], T]) -> T:
        body = await read_body(request)
        return await self._service.offload(len(body), read, body)

    async def _write(self, size: int, reply: Callable[[], replies.Json]) -> Response:
        return await self._service.offload(size, lambda: json_response(reply()))

    async def _complete(self, completion: requests.CompletionCall, call: RequestContext) -> Response:
        pieces = await prompts.start(self._service, completion, call)
        if completion.stream:
            return event_stream(self._events(completion, pieces, call))
        responses = await prompts.joined(pieces)
        size = sum(response.ByteSize() for response in responses)
        return await self._write(size, lambda: replies.completion_reply(completion, responses))

    async def _events(
        self, completion: requests.CompletionCall, responses: AsyncIterator[prompts.Placed], call: RequestContext
    ) -> AsyncIterator[bytes]:
        chunks = replies.ChunkEncoder(completion)
        # Only logprobs make a chunk large enough to hold up other streams. A prompt's wait for a choice to carry them.
        sampling, held = completion.requests[0].sampling, 0
        may_be_large = sampling.HasField("logprobs") or sampling.HasField("prompt_logprobs")
        try:
            async for place, response in responses:
                if may_be_large:
                    size = held + response.ByteSize()
                    events = await self._service.offload(size, chunks.feed, place, response)
                    held = 0 if events else size
                else:
                    events = chunks.feed(place, response)
                if events:
                    yield events
        except Exception as raised:
            # No [DONE] follows, so that even a client that skips this event cannot take the reply for whole.
            yield event(error_body(call.explain(raised)))
        else:
            yield chunks.end()
