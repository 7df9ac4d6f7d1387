"""Sends a change of adapters or weights to every ready backend. The backends hold the state, and announce it.

Every change can be repeated safely. That is how it reaches a backend that failed, or that joined later.
"""

import asyncio
from collections.abc import Sequence

from tokenwire._common.json_reader import shown
from tokenwire.backend.v1 import engine_pb2
from tokenwire.errors import ErrorCode, RequestError
from tokenwire.v1 import admin_pb2 as pb
from tokenwire_frontend.prompt import limits
from tokenwire_frontend.routing.link import BackendLink
from tokenwire_frontend.routing.pool import BackendPool

_MAX_NAME_LENGTH = 256
_MAX_PATH_LENGTH = 4096


class FleetAdmin:
    def __init__(self, pool: BackendPool) -> None:
        self._pool = pool
        self._updating_weights = asyncio.Lock()

    async def load_adapter(self, request: pb.LoadAdapterRequest) -> pb.AdminResponse:
        name, links = request.lora_name, self._links()
        _check_text(name, "lora_name", _MAX_NAME_LENGTH)
        _check_text(request.lora_path, "lora_path", _MAX_PATH_LENGTH)
        if any(link.model and name in link.model.served.names for link in links):
            raise RequestError(f"{shown(name)} is the model's own name: choose another", field="lora_name")
        if not request.load_inplace and all(name in link.engine.adapters for link in links):
            message = f"the adapter {shown(name)} has already been loaded: unload it, or set load_inplace"
            raise RequestError(message, field="lora_name")
        load = engine_pb2.LoadAdapter(name=name, path=request.lora_path, replace=request.load_inplace)
        return await self._on_all(links, engine_pb2.Command(load_adapter=load), "lora_path")

    async def unload_adapter(self, request: pb.UnloadAdapterRequest) -> pb.AdminResponse:
        name = request.lora_name
        if not (holders := [link for link in self._links() if name in link.engine.adapters]):
            raise RequestError(f"no adapter {shown(name)} is loaded", field="lora_name", code=ErrorCode.NOT_FOUND)
        return await self._on_all(holders, engine_pb2.Command(unload_adapter=name), "lora_name")

    async def reset_prefix_cache(self) -> pb.AdminResponse:
        return await self._on_all(self._links(), engine_pb2.Command(reset_prefix_cache=True), "")

    async def update_weights(self, request: pb.UpdateWeightsRequest) -> pb.AdminResponse:
        """It goes on if the client leaves, since stopping would leave the fleet with two versions."""
        _check_text(request.model_path, "model_path", _MAX_PATH_LENGTH)
        return await asyncio.shield(self._update_in_turn(engine_pb2.Command(update_weights=request.model_path)))

    async def _update_in_turn(self, command: engine_pb2.Command) -> pb.AdminResponse:
        """The others keep serving while one backend changes, and a bad checkpoint stops at the first."""
        async with self._updating_weights:
            links = self._links()
            for done, link in enumerate(links):
                if isinstance(error := await link.run(command), RequestError):
                    raise _fleet_error({link: error}, done, len(links), "model_path")
            return pb.AdminResponse(backends=len(links), digest=links[-1].engine.digest)

    async def _on_all(self, links: Sequence[BackendLink], command: engine_pb2.Command, field: str) -> pb.AdminResponse:
        results = await asyncio.gather(*(link.run(command) for link in links))
        if errors := {
            link: error for link, error in zip(links, results, strict=True) if isinstance(error, RequestError)
        }:
            raise _fleet_error(errors, len(links) - len(errors), len(links), field)
        return pb.AdminResponse(backends=len(links), digest=links[-1].engine.digest)

    def _links(self) -> list[BackendLink]:
        links = list(self._pool.ready)
        if not links:
            raise RequestError("no backend is ready: try again shortly", code=ErrorCode.UNAVAILABLE)
        if closed := [link.address for link in links if not link.engine.takes_commands]:
            raise RequestError(
                f"the backend {closed[0]} was started without --enable-admin-api, so nothing was changed"
            )
        return links


def _check_text(text: str, field: str, max_length: int) -> None:
    limits.at_most(len(text), max_length, "characters", field)
    if not text.strip() or not text.isprintable():
        raise RequestError(f"{field} must be printable text, and not empty", field=field)


def _fleet_error(errors: dict[BackendLink, RequestError], num_changed: int, total: int, field: str) -> RequestError:
    first = next(iter(errors.values()))
    message = first.message
    if num_changed:
        failed = ", ".join(link.address for link in errors)
        message = f"{num_changed} of {total} backends made the change, but not {failed}: {message}"
    return RequestError(message, field=field if first.code == ErrorCode.INVALID else "", code=first.code)
