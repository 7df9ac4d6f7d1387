"""The client of `tokenwire.v1.AdminService`, which a server has with --enable-admin-api."""

import functools
from os import PathLike, fspath
from typing import Any, Self

import grpc

from tokenwire.client._connection import BaseClient
from tokenwire.errors import ErrorCode, RequestError
from tokenwire.v1 import admin_pb2 as pb
from tokenwire.v1.admin_pb2_grpc import AdminServiceStub

ServerPath = str | PathLike[str]
"""A folder on the backends' machines, or a hub name."""


class AdminClient(BaseClient):
    """Changes a running server's adapters and weights. Each call returns once every backend has made the change."""

    @functools.cached_property
    def _channel(self) -> grpc.Channel:
        channel: grpc.Channel = self._open_channel(grpc)
        return channel

    def _call(self, method: str, request: object, timeout: float | None) -> pb.AdminResponse:
        with self._translating_errors():
            response: pb.AdminResponse = getattr(AdminServiceStub(self._channel), method)(
                request, **self._call_options(timeout)
            )
        return response

    def _request_error(self, error: Any) -> RequestError:
        if error.code() is grpc.StatusCode.UNIMPLEMENTED:
            return RequestError(f"{self._address} was started without --enable-admin-api", code=ErrorCode.NOT_FOUND)
        return super()._request_error(error)

    def load_adapter(
        self, name: str, path: ServerPath, *, replace: bool = False, timeout: float | None = None
    ) -> pb.AdminResponse:
        """Requests can then give `name` as their model."""
        request = pb.LoadAdapterRequest(lora_name=name, lora_path=fspath(path), load_inplace=replace)
        return self._call("LoadAdapter", request, timeout)

    def unload_adapter(self, name: str, *, timeout: float | None = None) -> pb.AdminResponse:
        """Requests that are using it finish with it."""
        return self._call("UnloadAdapter", pb.UnloadAdapterRequest(lora_name=name), timeout)

    def update_weights(self, path: ServerPath, *, timeout: float | None = None) -> pb.AdminResponse:
        """Replies from the new weights carry the response's `digest`."""
        return self._call("UpdateWeights", pb.UpdateWeightsRequest(model_path=fspath(path)), timeout)

    def reset_prefix_cache(self, *, timeout: float | None = None) -> pb.AdminResponse:
        return self._call("ResetPrefixCache", pb.ResetPrefixCacheRequest(), timeout)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
