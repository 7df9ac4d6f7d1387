"""The RPCs of `tokenwire.v1.AdminService`."""

import grpc

from tokenwire.v1 import admin_pb2 as pb
from tokenwire.v1 import admin_pb2_grpc
from tokenwire_frontend.api.grpc_gate import Context, answering
from tokenwire_frontend.core.service import Service

API = "admin"


def add_to_server(service: Service, server: grpc.aio.Server) -> None:
    admin_pb2_grpc.add_AdminServiceServicer_to_server(AdminServicer(service), server)


class AdminServicer(admin_pb2_grpc.AdminServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: Context) -> pb.AdminResponse:
        async with answering(self._service, context, API):
            return await self._service.admin.load_adapter(request)

    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: Context) -> pb.AdminResponse:
        async with answering(self._service, context, API):
            return await self._service.admin.unload_adapter(request)

    async def UpdateWeights(self, request: pb.UpdateWeightsRequest, context: Context) -> pb.AdminResponse:
        async with answering(self._service, context, API):
            return await self._service.admin.update_weights(request)

    async def ResetPrefixCache(self, request: pb.ResetPrefixCacheRequest, context: Context) -> pb.AdminResponse:
        async with answering(self._service, context, API):
            return await self._service.admin.reset_prefix_cache()
