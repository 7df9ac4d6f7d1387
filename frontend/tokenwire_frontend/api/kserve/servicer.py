"""The protocol's gRPC service, with Triton's ModelStreamInfer."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import grpc

from tokenwire._common.json_reader import JsonReader, shown
from tokenwire.errors import RequestError
from tokenwire.kserve import inference_pb2 as oip
from tokenwire.kserve import inference_pb2_grpc as oip_grpc
from tokenwire_frontend.api.grpc_gate import Context, answering, context_for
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

API = "kserve"

_EMPTY_FINAL = "triton_enable_empty_final_response"
_MOST_AT_ONCE = 1024  # in one stream; further requests wait in gRPC's flow control


def add_to_server(service: Service, server: grpc.aio.Server) -> None:
    oip_grpc.add_GRPCInferenceServiceServicer_to_server(_KServeServicer(service), server)


def read_request(request: oip.ModelInferRequest) -> InferRequest:
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise RequestError("raw_input_contents must have one entry for each input", field="raw_input_contents")
    reader = JsonReader()
    inputs: dict[str, Any] = {}
    for index, tensor in enumerate(request.inputs):
        typed = [*tensor.contents.bytes_contents, *tensor.contents.bool_contents]
        if raw and typed:
            raise RequestError("give inputs as raw_input_contents or as contents, not both", field="raw_input_contents")
        add_input(inputs, tensor.name, tensor.datatype, tensor.shape, raw[index] if raw else typed)
        reader.read(_values(tensor.parameters), TensorParameters, f"inputs[{index}].parameters")
    for index, output in enumerate(request.outputs):
        reader.read(_values(output.parameters), TensorParameters, f"outputs[{index}].parameters")
    parameters = _values(request.parameters)
    parameters.pop(_EMPTY_FINAL, None)
    parameters.pop("binary_data_output", None)  # outputs are always raw here
    outputs = [output.name for output in request.outputs]
    return read_inference(reader, request.model_name, request.model_version, inputs, parameters, outputs)


def _values(parameters: Mapping[str, oip.InferParameter]) -> dict[str, Any]:
    values = {key: value for key, parameter in parameters.items() for _, value in parameter.ListFields()}
    for key, value in values.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise RequestError(f"the parameter {shown(key)} must be a finite number; got {value}", field=key[:64])
    return values


def _response(request: oip.ModelInferRequest, outputs: Outputs) -> oip.ModelInferResponse:
    response = oip.ModelInferResponse(model_name=request.model_name, model_version=VERSION, id=request.id)
    for name, texts in outputs.items():
        response.outputs.add(name=name, datatype="BYTES", shape=[len(texts)])
        response.raw_output_contents.append(raw_bytes(texts))
    return response


class _KServeServicer(oip_grpc.GRPCInferenceServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def ServerLive(self, request: oip.ServerLiveRequest, context: Context) -> oip.ServerLiveResponse:
        return oip.ServerLiveResponse(live=self._service.live)

    async def ServerReady(self, request: oip.ServerReadyRequest, context: Context) -> oip.ServerReadyResponse:
        return oip.ServerReadyResponse(ready=self._service.ready)

    async def ModelReady(self, request: oip.ModelReadyRequest, context: Context) -> oip.ModelReadyResponse:
        ready = self._service.ready and is_served(self._service.model_info(), request.name, request.version)
        return oip.ModelReadyResponse(ready=ready)

    async def ServerMetadata(self, request: oip.ServerMetadataRequest, context: Context) -> oip.ServerMetadataResponse:
        return oip.ServerMetadataResponse(**SERVER_METADATA)

    async def ModelMetadata(self, request: oip.ModelMetadataRequest, context: Context) -> oip.ModelMetadataResponse:
        async with answering(self._service, context, API):
            metadata = model_metadata(self._service.model_info(), request.name, request.version)
            return oip.ModelMetadataResponse(**metadata)

    async def ModelInfer(self, request: oip.ModelInferRequest, context: Context) -> oip.ModelInferResponse:
        async with answering(self._service, context, API) as ctx:
            inference = await self._service.offload(request.ByteSize(), read_request, request)
            inference.refuse_stream("ModelStreamInfer")
            return _response(request, await inference.run(self._service, ctx))

    async def ModelStreamInfer(self, requests: AsyncIterator[oip.ModelInferRequest], context: Context) -> None:  # type: ignore[override]
        room, one_writer = asyncio.Semaphore(_MOST_AT_ONCE), asyncio.Lock()

        async def write(message: oip.ModelStreamInferResponse) -> None:
            async with one_writer:
                await context.write(message)

        async with asyncio.TaskGroup() as group:
            async for request in requests:
                await room.acquire()
                group.create_task(self._answer(request, context, write)).add_done_callback(lambda _: room.release())

    async def _answer(
        self,
        request: oip.ModelInferRequest,
        context: Context,
        write: Callable[[oip.ModelStreamInferResponse], Awaitable[None]],
    ) -> None:
        """One request of a stream. Its failure is a message, and leaves the others alone."""

        async def send(outputs: Outputs, final: bool, error: str = "") -> None:
            response = _response(request, outputs)
            response.parameters["triton_final_response"].bool_param = final
            await write(oip.ModelStreamInferResponse(error_message=error, infer_response=response))

        empty_final = _EMPTY_FINAL in request.parameters and request.parameters[_EMPTY_FINAL].bool_param
        with context_for(context, API) as ctx:
            try:
                self._service.accept(ctx)
                inference = await self._service.offload(request.ByteSize(), read_request, request)
                async for outputs, last in await inference.start(self._service, ctx):
                    await send(outputs, last and not empty_final)
            except Exception as raised:
                if context.done():
                    ctx.aborted = True  # a write failed because the client has gone
                else:
                    await send({}, True, ctx.explain(raised).message)
            else:
                if empty_final:
                    await send({}, True)
