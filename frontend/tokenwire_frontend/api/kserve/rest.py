"""The protocol's REST routes under /v2, with its binary tensor and generate extensions."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenwire._common.json_reader import Harmless, JsonObject, JsonReader, refuse
from tokenwire.errors import RequestError
from tokenwire_frontend.api.http_gate import body_of, context_of
from tokenwire_frontend.api.http_responses import event, event_stream, json_response
from tokenwire_frontend.api.kserve.inference import (
    SERVER_METADATA,
    VERSION,
    InferRequest,
    Outputs,
    is_served,
    model_metadata,
    read_inference,
)
from tokenwire_frontend.api.kserve.tensors import TensorParameters, add_input, raw_bytes
from tokenwire_frontend.core.service import Service

_JSON_LENGTH = "inference-header-content-length"  # where the JSON ends and raw tensors begin


class _InputTensor(JsonObject):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any] | None = None
    parameters: TensorParameters = msgspec.field(default_factory=TensorParameters)


class _OutputTensor(JsonObject):
    name: str
    parameters: TensorParameters = msgspec.field(default_factory=TensorParameters)


class _InferBody(JsonObject):
    id: str = ""
    inputs: list[_InputTensor] = []
    outputs: list[_OutputTensor] = []
    parameters: dict[str, Any] = {}

    other_fields = {"model_name": Harmless()}  # the kserve client repeats what the path says


class _GenerateBody(JsonObject):
    """Every other key of the body is an input."""

    id: str = ""
    parameters: dict[str, Any] = {}


@dataclass(frozen=True)
class RestRequest:
    inference: InferRequest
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


def read_infer(model: str, version: str, body: bytes, json_length: str | None) -> RestRequest:
    if json_length is None:
        position = len(body)
    elif json_length.isdecimal() and len(json_length) < 12 and int(json_length) <= len(body):
        position = int(json_length)
    else:
        raise RequestError(f"the header {_JSON_LENGTH} must be the length of the body's JSON part")
    reader = JsonReader()
    given = reader.read(reader.parse(body[:position]), _InferBody)
    inputs: dict[str, Any] = {}
    for at, tensor in enumerate(given.inputs):
        if (size := tensor.parameters.binary_data_size) is None:
            if tensor.data is None:
                refuse(f"inputs[{at}].data", "is required: a list")
            data = _flat(tensor.data, len(tensor.shape))
        elif 0 <= size <= len(body) - position:
            data, position = body[position : position + size], position + size
        else:
            why = f"must fit the body after the {_JSON_LENGTH} bytes of JSON"
            refuse(f"inputs[{at}].parameters.binary_data_size", why)
        add_input(inputs, tensor.name, tensor.datatype, tensor.shape, data)
    if position < len(body):
        raise RequestError(f"the body has {len(body) - position} bytes that no input's binary_data_size accounts for")

    all_binary = given.parameters.pop("binary_data_output", None)
    if not isinstance(all_binary, bool | None):
        refuse("parameters.binary_data_output", "must be true or false")
    wanted = {tensor.name: tensor.parameters.binary_data for tensor in given.outputs}
    inference = read_inference(reader, model, version, inputs, given.parameters, list(wanted))
    inference.refuse_stream("/generate_stream")
    binary = (name for name in inference.outputs if (all_binary if wanted.get(name) is None else wanted[name]))
    return RestRequest(inference, _head(model, given.id), frozenset(binary))


def read_generate(model: str, version: str, body: bytes, streams: bool) -> RestRequest:
    reader = JsonReader()
    inputs = reader.parse_object(body)
    given = reader.read({key: inputs.pop(key, None) for key in _GenerateBody.__struct_fields__}, _GenerateBody)
    inference = read_inference(reader, model, version, inputs, given.parameters, stream_by_default=streams)
    if not streams:
        inference.refuse_stream("/generate_stream")
    return RestRequest(inference, _head(model, given.id))


def _flat(data: list[Any], dimensions: int) -> Any:
    """Elements may be nested as the shape is, or flat."""
    for _ in range(min(dimensions, 8) - 1):
        if all(isinstance(row, list) for row in data):
            data = [element for row in data for element in row]
    return data


def _head(model: str, request_id: str) -> dict[str, str]:
    return {"model_name": model, "model_version": VERSION} | ({"id": request_id} if request_id else {})


def _generated(parsed: RestRequest, outputs: Outputs) -> dict[str, Any]:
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
        live = self._service.live
        return json_response({"live": live}, 200 if live else 503)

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
        for name, texts in (await parsed.inference.run(self._service, context_of(request))).items():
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
        return json_response(_generated(parsed, await parsed.inference.run(self._service, context_of(request))))

    async def generate_stream(self, request: Request) -> Response:
        parsed, ctx = await self._read(request, read_generate, True), context_of(request)
        pieces = await parsed.inference.start(self._service, ctx)

        async def events() -> AsyncIterator[bytes]:
            try:
                async for outputs, last in pieces:
                    yield event(_generated(parsed, outputs) | {"done": last})
            except Exception as raised:
                yield event({"error": ctx.explain(raised).message})

        return event_stream(events())

    async def _read(self, request: Request, read: Callable[..., RestRequest], detail: object) -> RestRequest:
        body = body_of(request)
        return await self._service.offload(len(body), read, *_model_of(request), body, detail)
