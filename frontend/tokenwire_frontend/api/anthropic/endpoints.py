"""The Messages routes. Their query, such as `?beta=true`, and the `anthropic-*` headers change nothing."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenwire_frontend.api.agents import serving
from tokenwire_frontend.api.anthropic.replies import MessageWriter
from tokenwire_frontend.api.anthropic.requests import read_messages
from tokenwire_frontend.api.http_gate import body_of, context_of
from tokenwire_frontend.api.http_responses import json_response
from tokenwire_frontend.core.service import Service


def routes(service: Service) -> list[Route]:
    async def create(request: Request) -> Response:
        body = body_of(request)
        writer = MessageWriter(await service.offload(len(body), read_messages, body))
        return await serving.generate(service, writer, context_of(request))

    async def count_tokens(request: Request) -> Response:
        body = body_of(request)
        messages = await service.offload(len(body), read_messages, body)
        return json_response({"input_tokens": await serving.count_tokens(service, messages.agent, context_of(request))})

    return [
        Route("/v1/messages", create, methods=["POST"]),
        Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
    ]
