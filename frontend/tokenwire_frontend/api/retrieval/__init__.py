"""Rerank, score and classify, in the shapes of vLLM, Jina and Cohere."""

import re
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenwire_frontend.api.http_gate import body_of, context_of
from tokenwire_frontend.api.http_responses import json_response
from tokenwire_frontend.api.openai import OPENAI
from tokenwire_frontend.api.openai.endpoints import ROOTS
from tokenwire_frontend.api.openai.replies import error_body
from tokenwire_frontend.api.openai.requests import named_as_sent
from tokenwire_frontend.api.protocol import ApiProtocol, HttpApi
from tokenwire_frontend.api.retrieval.calls import READERS, ReadCall
from tokenwire_frontend.core.service import Service

_ROUTES = {root + path: read for root in ROOTS for path, read in READERS.items()}


def _routes(service: Service) -> list[Route]:
    async def answer(read: ReadCall, request: Request) -> Response:
        body, ctx = body_of(request), context_of(request)
        call = await service.offload(len(body), read, body)
        ctx.offer_id(call.request_id)
        with named_as_sent(call.names):
            response = await service.run_pooling(call.request, ctx)
        return await service.offload(len(body), lambda: json_response(call.reply(response, ctx.request_id)))

    return [Route(path, partial(answer, read), methods=["POST"]) for path, read in _ROUTES.items()]


RETRIEVAL = ApiProtocol(
    OPENAI.name, HttpApi(_routes, re.compile("|".join(_ROUTES)), error_body, key_header="x-api-key")
)
