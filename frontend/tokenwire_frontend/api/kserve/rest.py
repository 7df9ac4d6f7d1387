"""The protocol's REST routes under /v2, with its binary tensor and generate extensions."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenwire.errors import RequestError
from tokenwire_frontend.api.http_gate import call_of, read_body
from tokenwire_frontend.api.kserve.inference import (
    SERVER_METADATA,
    VERSION,
    InferCall,
    Outputs,
    is_served,
    model_metadata,
    read_inference,
)
from tokenwire_frontend.api.kserve.tensors import add_input, raw_bytes
from tokenwire_frontend.api.openai.endpoints import event, event_stream, json_response
from tokenwire_frontend.api.openai.fields import BOOL, INT32, LIST, OBJECT, TEXT, Fields, Kind, checked, parse_json
from tokenwire_frontend.core.service import Service

_JSON_LENGTH = "inference-header-content-length"  # where the JSON ends and raw tensors begin


@dataclass(frozen=True)
class RestCall:
    inference: InferCall
    head: dict[str, str]  # what each reply starts with
    binary_outputs: frozenset[str] = frozenset()


def routes(service: Service) -> list[Route]:
    api = _KServeRoutes(service)
    # A model's name may hold slashes, so the longer patterns come first.
    actions: list[tuple[str, str, Callable[..., Any]]] = [
        ("POST", "/infer", api.infer),
        ("POST", "/generate", api.generate),
        ("POST", "/generate_stream", api.generate_stream),
        ("GET", "/ready", api.model_ready),
        ("GET", "", api.model_metadata),
    ]
    return [
        Route("/v2", api.server_metadata),
        Route("/v2/health/live", api.live),
        Route("/v2/health/ready", api.ready),
        *(
            Route(f"/v2/models/{{name:path}}{version}{action}", handle, methods=[method])
            for method, action, handle in actions
            for version in ("/versions/{version}", "")
        ),
    ]


def read_infer(model: str, version: str, body: bytes, json_length: str | None) -> RestCall:
    if json_length is None:
        position = len(body)
    elif json_length.isdecimal() and len(json_length) < 12 and int(json_length) <= len(body):
        position = int(json_length)
    else:
        raise RequestError(f"the header {_JSON_LENGTH} must be the length of the body's JSON part")
    fields = Fields(parse_json(body[:position]))
    inputs: dict[str, Any] = {}
    for tensor in fields.children("inputs"):
        name, datatype = tensor.need("name", TEXT), tensor.need("datatype", TEXT)
        shape = tensor.need("shape", Kind(list[int], "a list of sizes"))
        parameters = tensor.child("parameters")
        if (size := parameters.take("binary_data_size", INT32)) is None:
            data = _flat(tensor.need("data", LIST), len(shape))
        elif 0 <= size <= len(body) - position:
            data, position = body[position : position + size], position + size
        else:
            parameters.refuse("binary_data_size", f"must fit the body after the {_JSON_LENGTH} bytes of JSON")
        parameters.skip("content_type")
        parameters.finish()
        tensor.finish()
        add_input(inputs, name, datatype, shape, data)
    if position < len(body):
        raise RequestError(f"the body has {len(body) - position} bytes that no input's binary_data_size accounts for")

    settings = fields.take("parameters", OBJECT) or {}
    all_binary = checked(settings.pop("binary_data_output", None) or False, BOOL, "parameters.binary_data_output")
    wanted: dict[str, bool | None] = {}
    for tensor in fields.children("outputs"):
        parameters = tensor.child("parameters")
        wanted[tensor.need("name", TEXT)] = parameters.take("binary_data", BOOL)
        parameters.finish()
        tensor.finish()
    fields.skip("model_name")  # the kserve client repeats what the path says
    head = _head(model, fields.take("id", TEXT))
    fields.finish()
    inference = read_inference(model, version, inputs, settings, list(wanted))
    inference.refuse_stream("/generate_stream")
    binary = (name for name in inference.outputs if (all_binary if wanted.get(name) is None else wanted[name]))
    return RestCall(inference, head, frozenset(binary))


def read_generate(model: str, version: str, body: bytes, streams: bool) -> RestCall:
    fields = Fields(parse_json(body))
    head, parameters = _head(model, fields.take("id", TEXT)), fields.take("parameters", OBJECT) or {}
    inference = read_inference(model, version, fields.rest(), parameters, stream_by_default=streams)
    if not streams:
        inference.refuse_stream("/generate_stream")
    return RestCall(inference, head)


def _flat(data: list[Any], dimensions: int) -> Any:
    """Elements may be nested as the shape is, or flat."""
    for _ in range(min(dimensions, 8) - 1):
        if all(isinstance(row, list) for row in data):
            data = [element for row in data for element in row]
    return data


def _head(model: str, request_id: str | None) -> dict[str, str]:
    return {"model_name": model, "model_version": VERSION} | ({"id": request_id} if request_id else {})


def _generated(parsed: RestCall, outputs: Outputs) -> dict[str, Any]:
    """The generate routes write a tensor of one element as that element."""
    return parsed.head | {name: texts[0] if len(texts) == 1 else texts for name, texts in outputs.items()}


def _model_of(request: Request) -> tuple[str, str]:
    return request.path_params["name"], request.path_params.get("version", "")


class _KServeRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def server_metadata(self, request: Request) -> Response:
        return json_response(SERVER_METADATA)

    async def live(self, request: Request) -> Response:
        return json_response({"live": True})

    async def ready(self, request: Request) -> Response:
        ready = self._service.ready
        return json_response({"ready": ready}, 200 if ready else 503)

    async def model_ready(self, request: Request) -> Response:
        name, version = _model_of(request)
        if not self._service.ready:
            return json_response({"name": name, "ready": False}, 503)
        ready = is_served(self._service.model_info(), name, version)
        return json_response({"name": name, "ready": ready}, 200 if ready else 404)

    async def model_metadata(self, request: Request) -> Response:
        return json_response(model_metadata(self._service.model_info(), *_model_of(request)))

    async def infer(self, request: Request) -> Response:
        parsed = await self._read(request, read_infer, request.headers.get(_JSON_LENGTH))
        tensors, raw = [], []
        for name, texts in (await parsed.inference.run(self._service, call_of(request))).items():
            tensor: dict[str, Any] = {"name": name, "datatype": "BYTES", "shape": [len(texts)]}
            if name in parsed.binary_outputs:
                raw.append(raw_bytes(texts))
                tensor["parameters"] = {"binary_data_size": len(raw[-1])}
            else:
                tensor["data"] = texts
            tensors.append(tensor)
        reply = {**parsed.head, "outputs": tensors}
        if not raw:
            return json_response(reply)
        text = msgspec.json.encode(reply)
        return Response(b"".join([text, *raw]), 200, {_JSON_LENGTH: str(len(text))}, "application/octet-stream")

    async def generate(self, request: Request) -> Response:
        parsed = await self._read(request, read_generate, False)
        return json_response(_generated(parsed, await parsed.inference.run(self._service, call_of(request))))

    async def generate_stream(self, request: Request) -> Response:
        parsed, call = await self._read(request, read_generate, True), call_of(request)
        pieces = await parsed.inference.start(self._service, call)

        async def events() -> AsyncIterator[bytes]:
            try:
                async for outputs, _ in pieces:
                    yield event(_generated(parsed, outputs))
            except Exception as raised:
                yield event({"error": call.explain(raised).message})

        return event_stream(events())

    async def _read(self, request: Request, read: Callable[..., RestCall], detail: object) -> RestCall:
        body = await read_body(request)
        return await self._service.offload(len(body), read, *_model_of(request), body, detail)
