"""The admin routes. Their paths and bodies are vLLM's, and for new weights SGLang's."""

from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenwire._common.json_reader import Harmless, JsonObject, JsonReader, LeftOut, Refused
from tokenwire.errors import ErrorCode, RequestError
from tokenwire.v1 import admin_pb2 as pb
from tokenwire_frontend.api.http_gate import body_of, context_of
from tokenwire_frontend.api.http_responses import json_response
from tokenwire_frontend.core.service import Service

PATHS = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/update_weights_from_disk", "/reset_prefix_cache")

B = TypeVar("B", bound=JsonObject)


class LoadAdapterBody(JsonObject, kw_only=True):
    lora_name: str
    lora_path: str
    load_inplace: bool = False

    other_fields = {"is_3d_lora_weight": Harmless()}  # the tensors show it


class UnloadAdapterBody(JsonObject, kw_only=True):
    lora_name: str

    other_fields = dict.fromkeys(("lora_path", "lora_int_id"), Harmless())


class UpdateWeightsBody(JsonObject, kw_only=True):
    model_path: str

    other_fields = {
        "load_format": Refused("is not supported: the files show their format", off=("auto", "safetensors", "gguf")),
        "abort_all_requests": LeftOut("requests that have begun finish on the old weights"),
        "weight_version": LeftOut("a version is known by its digest"),
        "flush_cache": LeftOut("the cache is always emptied", off=(True,)),
    }


def routes(service: Service) -> list[Route]:
    admin = service.admin

    async def read(request: Request, body: type[B]) -> B:
        if "origin" in request.headers and "authorization" not in request.headers:
            # Without this, any web page could post to a server that runs with no key on its visitor's machine.
            raise RequestError("a web page needs an API key for this route", code=ErrorCode.UNAUTHENTICATED)
        reader, text = JsonReader(), body_of(request) or b"{}"
        fields = await service.offload(len(text), lambda: reader.read(reader.parse(text), body))
        context_of(request).notes.extend(reader.notes)
        if service.options.strict_requests:
            reader.notes.refuse_any()
        return fields

    async def load_adapter(request: Request) -> Response:
        body = await read(request, LoadAdapterBody)
        wanted = pb.LoadAdapterRequest(
            lora_name=body.lora_name, lora_path=body.lora_path, load_inplace=body.load_inplace
        )
        return _reply(f"LoRA adapter '{body.lora_name}' added successfully.", await admin.load_adapter(wanted))

    async def unload_adapter(request: Request) -> Response:
        name = (await read(request, UnloadAdapterBody)).lora_name
        response = await admin.unload_adapter(pb.UnloadAdapterRequest(lora_name=name))
        return _reply(f"LoRA adapter '{name}' removed successfully.", response)

    async def update_weights(request: Request) -> Response:
        wanted = pb.UpdateWeightsRequest(model_path=(await read(request, UpdateWeightsBody)).model_path)
        return _reply("The new weights are being served.", await admin.update_weights(wanted))

    async def reset_prefix_cache(request: Request) -> Response:
        await read(request, JsonObject)
        return _reply("The prefix cache is empty.", await admin.reset_prefix_cache())

    handlers = (load_adapter, unload_adapter, update_weights, reset_prefix_cache)
    return [Route(path, handler, methods=["POST"]) for path, handler in zip(PATHS, handlers, strict=True)]


def _reply(message: str, response: pb.AdminResponse) -> Response:
    return json_response(
        {"success": True, "message": f"Success: {message}", "backends": response.backends, "digest": response.digest}
    )
