"""The OpenAI routes. Each reads a body, calls the service and writes its answer; the gate answers what they raise."""

import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenwire._common.json_reader import shown
from tokenwire.errors import ErrorCode, RequestError
from tokenwire_frontend.api.http_gate import STATUSES, body_of, context_of
from tokenwire_frontend.api.http_responses import event, event_stream, json_response
from tokenwire_frontend.api.openai import completions, prompts, replies, requests
from tokenwire_frontend.api.openai.chat_batch import read_chat_batch
from tokenwire_frontend.api.openai.requests import CompletionRequest
from tokenwire_frontend.core.context import RequestContext
from tokenwire_frontend.core.service import Service

T = TypeVar("T")
_ReadCompletion = Callable[[bytes], CompletionRequest]

ROOTS = ("", "/openai")  # KServe serves OpenAI's routes under /openai


def routes(service: Service) -> list[Route]:
    api = _OpenAIRoutes(service)
    read_batch = partial(read_chat_batch, max_messages=service.options.max_messages)
    table: list[tuple[str, str, Callable[..., Any]]] = [
        ("POST", "/v1/chat/completions", partial(api.complete, requests.read_chat_completion)),
        ("POST", "/v1/chat/completions/batch", partial(api.complete, read_batch)),
        ("POST", "/v1/completions", partial(api.complete, requests.read_completion)),
        ("POST", "/v1/embeddings", api.embeddings),
        ("POST", "/v1/chat/completions/render", partial(api.render_as_vllm, requests.read_chat_completion)),
        ("POST", "/v1/completions/render", partial(api.render_as_vllm, requests.read_completion)),
        ("POST", "/invocations", partial(api.complete, requests.read_chat_or_completion)),  # SageMaker's route
        ("GET", "/v1/models", api.models),
        ("GET", "/v1/models/{name:path}", api.model),
        ("POST", "/tokenize", api.tokenize),
        ("POST", "/detokenize", api.detokenize),
        ("GET", "/tokenizer_info", api.tokenizer_info),
    ]
    return [Route(root + path, handle, methods=[method]) for root in ROOTS for method, path, handle in table]


class _OpenAIRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._started = int(time.time())

    async def complete(self, read: _ReadCompletion, request: Request) -> Response:
        completion, ctx = await self._read(request, read), context_of(request)
        ctx.offer_id(completion.body.request_id)
        body, options = completion.body, self._service.options
        if options.enable_force_include_usage:
            body.stream_options = replace(body.stream_options, include_usage=True, continuous_usage_stats=True)
            for each in completion.requests:
                each.sampling.continuous_usage_stats = completion.stream
        if body.return_tokens_as_token_ids is None:
            body.return_tokens_as_token_ids = options.return_tokens_as_token_ids
        stream = await prompts.start(self._service, completion, ctx)
        if completion.stream:
            return event_stream(self._events(completion, stream, ctx))
        responses = await prompts.joined(stream)
        size = sum(response.ByteSize() for response in responses)
        return await self._write(size, lambda: completions.completion_reply(completion, responses))

    async def embeddings(self, request: Request) -> Response:
        embeddings, ctx = await self._read(request, requests.read_embeddings), context_of(request)
        ctx.offer_id(embeddings.body.request_id)
        response = await self._service.embed(embeddings.request, ctx)
        return await self._write(response.ByteSize(), lambda: replies.embeddings_reply(embeddings, response))

    async def render_as_vllm(self, read: _ReadCompletion, request: Request) -> Response:
        completion, ctx = await self._read(request, read), context_of(request)
        ctx.offer_id(completion.body.request_id)
        with requests.named_as_sent(completion.names):
            responses = [await self._service.render(request, ctx) for request in completion.requests]
        responses = [requests.notes_as_sent(response, completion.names) for response in responses]
        size = sum(response.ByteSize() for response in responses)
        return await self._write(size, lambda: replies.vllm_render_reply(completion, responses, ctx.request_id))

    async def tokenize(self, request: Request) -> Response:
        response = await self._service.tokenize(await self._read(request, requests.read_tokenize), context_of(request))
        return await self._write(response.ByteSize(), lambda: replies.tokenize_reply(response))

    async def detokenize(self, request: Request) -> Response:
        tokens = await self._read(request, requests.read_detokenize)
        with requests.named_as_sent({"token_ids": "tokens"}):
            response = await self._service.detokenize(tokens, context_of(request))
        return json_response({"prompt": response.text})

    async def tokenizer_info(self, request: Request) -> Response:
        return json_response(replies.tokenizer_info_reply(self._service.tokenizer_info()))

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": replies.model_cards(self._service.model_info(), self._started)})

    async def model(self, request: Request) -> Response:
        name = request.path_params["name"]
        for card in replies.model_cards(self._service.model_info(), self._started):
            if card["id"] == name:
                # KServe's v1 protocol has this path too, as the model's readiness.
                return json_response({**card, "name": name, "ready": self._service.ready})
        message = f"the model {shown(name)} is not served here; /v1/models lists those that are"
        raise RequestError(message, field="model", code=ErrorCode.NOT_FOUND)

    async def _read(self, request: Request, read: Callable[[bytes], T]) -> T:
        body = body_of(request)
        return await self._service.offload(len(body), read, body)

    async def _write(self, size: int, reply: Callable[[], object]) -> Response:
        return await self._service.offload(size, lambda: json_response(reply()))

    async def _events(
        self, completion: CompletionRequest, stream: AsyncIterator[prompts.IndexedResponse], ctx: RequestContext
    ) -> AsyncIterator[bytes]:
        encoder = completions.ChunkEncoder(completion)
        # Only logprobs make a chunk slow enough to need a thread. The encoder holds a prompt's logprobs until the
        # first choice arrives, so their size counts towards that chunk.
        sampling, held = completion.requests[0].sampling, 0
        may_be_large = (
            sampling.HasField("logprobs") or sampling.HasField("prompt_logprobs") or sampling.logprob_token_ids
        )
        try:
            async for index, response in stream:
                if may_be_large:
                    size = held + response.ByteSize()
                    events = await self._service.offload(size, encoder.feed, index, response)
                    held = 0 if events else size
                else:
                    events = encoder.feed(index, response)
                if events:
                    yield events
        except Exception as raised:
            # No [DONE] follows, so even a client that skips this event cannot mistake the reply for complete.
            error = ctx.explain(raised)
            yield event(replies.error_body(error, STATUSES[error.code]))
        else:
            yield encoder.end()
