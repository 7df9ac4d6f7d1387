"""Carries out the frontends' commands, which change the adapters or the weights of a running backend.

A command that is refused changes nothing. One that has begun runs to its end, even if its frontend goes away.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from tokenwire._common import hub
from tokenwire.backend.v1 import engine_pb2 as pb
from tokenwire.errors import ErrorCode, RequestError, SetupError
from tokenwire_backend.build import Backend
from tokenwire_backend.options import EngineOptions
from tokenwire_backend.runtime import weight_update
from tokenwire_backend.runtime.sizing import require_host_memory
from tokenwire_backend.server import messages
from tokenwire_backend.server.blocks.mover import cache_identity
from tokenwire_backend.server.connection import FrontendConnection
from tokenwire_backend.server.dispatcher import Dispatcher
from tokenwire_backend.weights.adapters import read_adapter
from tokenwire_backend.weights.loaded_adapter import LoadedAdapter, load_adapter
from tokenwire_backend.weights.served_files import own_chat_templates

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_ADAPTERS = 4096
_RETIREMENT_SECONDS = 60  # a paused request can come back to an unloaded adapter for this long
_IDLE_SECONDS = 0.05  # beam search is idle for a moment between two rounds


class Administrator:
    def __init__(self, backend: Backend, dispatcher: Dispatcher, options: EngineOptions) -> None:
        self._backend = backend
        self._dispatcher = dispatcher
        self._mover = dispatcher.cache_services.mover
        self._options = options
        self._adapters = backend.engine.input_processor.adapters
        self._changing_adapters, self._changing_weights = asyncio.Lock(), asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, connection: FrontendConnection, command: pb.Command) -> None:
        task = asyncio.create_task(self._answer(connection, command))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, connection: FrontendConnection, command: pb.Command) -> None:
        error, text = None, ""
        try:
            if command.HasField("image_text") and (images := self._dispatcher.image_encoder):
                text = await images.text_for(command.image_text)
            else:
                await self._run(command)
        except RequestError as refusal:
            error = refusal
        except SetupError as refusal:
            error = RequestError(str(refusal))
        except Exception as raised:
            log.exception("A command failed")
            error = RequestError(f"the command failed with {type(raised).__name__}", code=ErrorCode.FAILED)
        connection.answer(
            pb.CommandResult(id=command.id, text=text, error=messages.error_message(error) if error else None)
        )

    async def _run(self, command: pb.Command) -> None:
        if not self._options.enable_admin_api:
            raise RequestError("the backend was started without --enable-admin-api")
        hub.download.cache_clear()  # a repository may have a new commit
        match command.WhichOneof("kind"):
            case "load_adapter":
                async with self._changing_adapters:
                    await self._load_adapter(command.load_adapter)
            case "unload_adapter":
                async with self._changing_adapters:
                    self._unload_adapter(command.unload_adapter)
            case "update_weights":
                self._check_replaceable()
                async with self._changing_weights:
                    await self._update_weights(command.update_weights)
            case "reset_prefix_cache":
                await self._between_steps(self._backend.engine.forget_prefixes)
                if self._mover:
                    await self._mover.clear_store()
            case _:
                raise RequestError("this backend's release does not have that command")

    def _check_replaceable(self) -> None:
        """An update replaces only what the kernels hold."""
        model = self._backend.worker.runner.model
        if self._backend.vision:
            raise RequestError("a vision tower's weights cannot be replaced: serve with --language-model-only")
        if model.is_encoder or model.classifier or self._backend.engine.input_processor.pooling.dense:
            raise RequestError("the weights of an encoder, a classifier or a Dense module cannot be replaced")

    async def _load_adapter(self, wanted: pb.LoadAdapter) -> None:
        name = wanted.name
        if name not in self._adapters.by_name and len(self._adapters.by_name) >= MAX_ADAPTERS:
            raise RequestError(f"{MAX_ADAPTERS} adapters are loaded, which is the limit: unload one")
        adapter, templates = await asyncio.to_thread(self._read_adapter, name, wanted.path)
        known = self._adapters.find(name)
        if known and known.digest != adapter.digest and not wanted.replace:
            raise RequestError(f"another adapter is loaded as {name!r}: unload it, or set load_inplace")
        self._retire(self._adapters.add(adapter))
        info = self._info_without(name)
        info.adapters.append(name)
        info.adapter_paths[name], info.adapter_digests[name] = adapter.path, adapter.digest
        info.adapter_templates[name].by_name.update(templates)
        self._dispatcher.announce(info)
        log.info("Loaded the adapter %r from %r", name, wanted.path)

    def _read_adapter(self, name: str, path: str) -> tuple[LoadedAdapter, dict[str, str]]:
        worker = self._backend.worker
        if not worker.lora.max_rank:
            raise RequestError("this server keeps no room for adapters: start it with --enable-lora")
        adapter = read_adapter(name, path, worker.runner.model.weight_map)
        if adapter.rank > worker.lora.max_rank:
            raise RequestError(
                f"the adapter {name!r} has rank {adapter.rank}, and the slots have room for {worker.lora.max_rank}: "
                "start the server with a higher --max-lora-rank"
            )
        files = {stored.path for stored in adapter.files.tensors.values()}
        require_host_memory(sum(file.stat().st_size for file in files), f"the adapter {name!r}")
        return load_adapter(adapter), own_chat_templates(adapter.folder, self._backend.files)

    def _unload_adapter(self, name: str) -> None:
        if removed := self._adapters.remove(name):
            self._retire(removed)
            self._dispatcher.announce(self._info_without(name))
            log.info("Unloaded the adapter %r", name)

    def _retire(self, adapter: LoadedAdapter | None) -> None:
        asyncio.get_running_loop().call_later(_RETIREMENT_SECONDS, lambda: adapter)  # the timer keeps it alive

    def _info_without(self, adapter: str) -> pb.EngineInfo:
        info = self._copy_of_info()
        info.adapters[:] = [name for name in info.adapters if name != adapter]
        for table in (info.adapter_paths, info.adapter_digests, info.adapter_templates):
            if adapter in table:
                del table[adapter]
        return info

    async def _update_weights(self, path: str) -> None:
        dispatcher = self._dispatcher
        try:
            digest = await self._stage_weights(path)
            dispatcher.updating = True
            dispatcher.send_load()
            await self._until_idle()
            info = self._copy_of_info()
            info.digest = digest
            info.cache_identity = cache_identity(digest, self._backend) if self._mover else ""
            dispatcher.announce(info)  # from here on, a submit for the old weights is stale
            await self._between_steps(partial(self._replace_weights, info.cache_identity))
            log.info("Now serving the weights of %r, with the digest %.16s", path, digest)
        finally:
            dispatcher.updating = False
            dispatcher.send_load()
            await self._on_every_rank(weight_update.drop_staged)

    async def _stage_weights(self, path: str) -> str:
        """Returns the digest that the model will have."""
        staging = await self._on_every_rank(weight_update.start_staging, path, self._options)
        try:
            staged = await asyncio.wrap_future(staging)
        finally:
            every_rank_has_them = await self._on_every_rank(weight_update.finish_staging)
        if not every_rank_has_them:
            raise RequestError(f"another rank could not read {path}: its log has the cause")
        return await asyncio.to_thread(self._backend.digest_with, staged.folder)

    def _replace_weights(self, identity: str) -> None:
        self._backend.worker.runner.on_every_rank(weight_update.apply_staged)
        self._backend.engine.on_weights_replaced()
        if self._mover:
            self._mover.on_weights_replaced(identity)

    async def _until_idle(self) -> None:
        idle_checks = 0
        while idle_checks < 2:
            await asyncio.sleep(_IDLE_SECONDS)
            idle_checks = idle_checks + 1 if self._dispatcher.idle else 0

    def _copy_of_info(self) -> pb.EngineInfo:
        info = pb.EngineInfo()
        info.CopyFrom(self._dispatcher.info)
        return info

    async def _on_every_rank(self, function: Callable[..., T], *arguments: object) -> T:
        return await self._between_steps(partial(self._backend.worker.runner.on_every_rank, function, *arguments))

    async def _between_steps(self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._dispatcher.thread.call(function))
