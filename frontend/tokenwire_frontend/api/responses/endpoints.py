"""The Responses routes."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenwire_frontend.api.agents import serving
from tokenwire_frontend.api.http_gate import body_of, context_of
from tokenwire_frontend.api.http_responses import json_response
from tokenwire_frontend.api.openai.endpoints import ROOTS
from tokenwire_frontend.api.responses.replies import ResponseWriter
from tokenwire_frontend.api.responses.requests import read_responses
from tokenwire_frontend.core.service import Service


def routes(service: Service) -> list[Route]:
    async def create(request: Request) -> Response:
        body = body_of(request)
        writer = ResponseWriter(await service.offload(len(body), read_responses, body))
        return await serving.generate(service, writer, context_of(request))

    async def input_tokens(request: Request) -> Response:
        body = body_of(request)
        responses = await service.offload(len(body), read_responses, body)
        count = await serving.count_tokens(service, responses.agent, context_of(request))
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    table = (("/v1/responses", create), ("/v1/responses/input_tokens", input_tokens))
    return [Route(root + path, handle, methods=["POST"]) for root in ROOTS for path, handle in table]
