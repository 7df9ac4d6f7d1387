"""/v1/render, which takes the body of any route that generates text and shows what the model would be given."""

import re

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenwire._common.json_reader import JsonReader, refuse, shown
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.agents import serving
from tokenwire_frontend.api.anthropic import ANTHROPIC
from tokenwire_frontend.api.anthropic.requests import has_messages_shape, read_messages
from tokenwire_frontend.api.http_gate import body_of, context_of
from tokenwire_frontend.api.http_responses import json_response
from tokenwire_frontend.api.openai import OPENAI, replies, requests
from tokenwire_frontend.api.openai.endpoints import ROOTS
from tokenwire_frontend.api.protocol import ApiProtocol, HttpApi
from tokenwire_frontend.api.responses import RESPONSES
from tokenwire_frontend.api.responses.requests import read_responses
from tokenwire_frontend.core.service import Service


def _routes(service: Service) -> list[Route]:
    async def rendered(request: Request) -> pb.RenderResponse:
        body, ctx = body_of(request), context_of(request)
        named = request.query_params.get("api", ANTHROPIC.name if "anthropic-version" in request.headers else "")
        api = named or await service.offload(len(body), _api_of, body)
        if api == ANTHROPIC.name:
            return await serving.render(service, (await service.offload(len(body), read_messages, body)).agent, ctx)
        if api == RESPONSES.name:
            return await serving.render(service, (await service.offload(len(body), read_responses, body)).agent, ctx)
        if api != OPENAI.name:
            refuse("api", f"must be {OPENAI.name}, {RESPONSES.name} or {ANTHROPIC.name}; got {shown(api)}")
        completion = await service.offload(len(body), requests.read_render, body)
        ctx.offer_id(completion.body.request_id)
        with requests.named_as_sent(completion.names):
            return requests.notes_as_sent(await service.render(completion.requests[0], ctx), completion.names)

    async def render(request: Request) -> Response:
        response = await rendered(request)
        return await service.offload(response.ByteSize(), lambda: json_response(replies.render_reply(response)))

    return [Route(f"{root}/v1/render", render, methods=["POST"]) for root in ROOTS]


def _api_of(body: bytes) -> str:
    value = JsonReader().parse_object(body)
    if value.get("messages") is not None:
        return ANTHROPIC.name if has_messages_shape(value) else OPENAI.name
    return RESPONSES.name if "input" in value or "instructions" in value else OPENAI.name


RENDER = ApiProtocol(
    OPENAI.name,
    HttpApi(_routes, paths=re.compile(r"(/openai)?/v1/render"), error_body=replies.error_body, key_header="x-api-key"),
)
