"""KServe's v1 protocol, which an InferenceService speaks unless it names another.

Its readiness route, `GET /v1/models/NAME`, is also OpenAI's and is answered there.
"""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenwire._common.json_reader import JsonObject, JsonReader
from tokenwire_frontend.api.http_gate import body_of, context_of
from tokenwire_frontend.api.http_responses import json_response
from tokenwire_frontend.api.kserve.inference import InferRequest, read_inference
from tokenwire_frontend.api.openai.requests import named_as_sent
from tokenwire_frontend.core.service import Service


class _PredictBody(JsonObject):
    instances: list[str]
    parameters: dict[str, Any] = {}


def read_predict(model: str, body: bytes) -> InferRequest:
    reader = JsonReader()
    given = reader.read(reader.parse(body), _PredictBody)
    parameters = {"exclude_input_in_output": True, **given.parameters}
    with named_as_sent({"text_input": "instances"}):
        inference = read_inference(reader, model, "", {"text_input": given.instances}, parameters)
    inference.refuse_stream("/v2/models/NAME/generate_stream")
    return inference


def routes(service: Service) -> list[Route]:
    async def live(request: Request) -> Response:
        return json_response({"status": "alive" if service.live else "stalled"}, 200 if service.live else 503)

    async def predict(request: Request) -> Response:
        body = body_of(request)
        inference = await service.offload(len(body), read_predict, request.path_params["name"], body)
        texts = (await inference.run(service, context_of(request)))["text_output"]
        n = len(texts) // len(inference.completion.requests)
        predictions = texts if n == 1 else [texts[start : start + n] for start in range(0, len(texts), n)]
        return json_response({"predictions": predictions})

    return [Route("/", live), Route("/v1/models/{name:path}:predict", predict, methods=["POST"])]
