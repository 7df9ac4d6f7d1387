"""The RPCs of `tokenwire.v1.InferenceService`. Their messages are the service's own, so nothing is translated."""

import grpc

from tokenwire._common import network
from tokenwire._common.replies import join
from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire.v1 import inference_pb2_grpc
from tokenwire_frontend.api.grpc_gate import Context, answering
from tokenwire_frontend.core.service import Service

API = "grpc"


def add_to_server(service: Service, server: grpc.aio.Server) -> None:
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(InferenceServicer(service), server)


class InferenceServicer(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with answering(self._service, context, API) as ctx:
            return join([response async for response in await self._service.generate(request, ctx)])

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with answering(self._service, context, API) as ctx:
            responses = await self._service.generate(request, ctx)
            await context.send_initial_metadata((("x-request-id", ctx.request_id),))
            async for response in responses:
                await context.write(response)

    async def Render(self, request: pb.GenerateRequest, context: Context) -> pb.RenderResponse:
        async with answering(self._service, context, API) as ctx:
            return await self._service.render(request, ctx)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with answering(self._service, context, API) as ctx:
            return await self._service.tokenize(request, ctx)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with answering(self._service, context, API) as ctx:
            return await self._service.detokenize(request, ctx)

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        async with answering(self._service, context, API) as ctx:
            return await self._service.embed(request, ctx)

    async def Score(self, request: pb.ScoreRequest, context: Context) -> pb.ScoreResponse:
        async with answering(self._service, context, API) as ctx:
            return await self._service.score(request, ctx)

    async def Rerank(self, request: pb.ScoreRequest, context: Context) -> pb.ScoreResponse:
        async with answering(self._service, context, API) as ctx:
            return await self._service.rerank(request, ctx)

    async def Classify(self, request: pb.ClassifyRequest, context: Context) -> pb.ClassifyResponse:
        async with answering(self._service, context, API) as ctx:
            return await self._service.classify(request, ctx)

    async def GetModelInfo(self, request: pb.GetModelInfoRequest, context: Context) -> pb.GetModelInfoResponse:
        try:
            return self._service.model_info()
        except RequestError as error:
            await network.abort(context, error)

    async def GetTokenizerInfo(
        self, request: pb.GetTokenizerInfoRequest, context: Context
    ) -> pb.GetTokenizerInfoResponse:
        try:
            return self._service.tokenizer_info()
        except RequestError as error:
            await network.abort(context, error)
