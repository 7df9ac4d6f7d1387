"""A frontend and a backend in this process. Their event loop has its own thread, so a notebook's is no obstacle."""

import asyncio
import gc
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import TypeVar

import torch

from tokenwire.errors import ErrorCode, RequestError
from tokenwire_backend.build import build_backend
from tokenwire_backend.options import BackendOptions
from tokenwire_backend.server.link_service import LinkService
from tokenwire_backend.weights.staging import release_freed_memory
from tokenwire_frontend.core.service import Service
from tokenwire_frontend.options import FrontendOptions
from tokenwire_frontend.routing.pool import BackendPool

T = TypeVar("T")

_SWITCH_SECONDS = 0.0005  # how long the engine waits for the GIL while the event loop has it


class InProcessServer:
    def __init__(self, frontend: FrontendOptions, backend: BackendOptions) -> None:
        """Loads the model on the calling thread, where Ctrl-C can stop it."""
        threads = torch.get_num_threads()
        try:
            built = build_backend(backend)
        finally:
            torch.set_num_threads(threads)  # the program may use torch too
        self.files = built.files
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="tokenwire", daemon=True)
        self._thread.start()
        self._state: _Running | None = None

        async def start() -> None:
            self._state = _Running(frontend, LinkService(built, backend), built.worker.runner.group.close)
            await self._state.until_ready()

        try:
            self._wait_for(start)
        except BaseException:
            self.close()
            raise

    def run(self, work: Callable[[Service], Awaitable[T]]) -> T:
        """Runs `work` on the event loop and waits for it. Ctrl-C cancels it."""
        if (state := self._state) is None:
            raise RuntimeError("this LLM is closed")
        interval = sys.getswitchinterval()
        sys.setswitchinterval(min(interval, _SWITCH_SECONDS))
        try:
            return self._wait_for(lambda: state.run(work))
        finally:
            sys.setswitchinterval(interval)

    def close(self) -> None:
        if self._loop.is_closed():
            return
        if threading.current_thread() is self._thread:  # the garbage collector may close it from any thread
            threading.Thread(target=self.close).start()
            return
        if state := self._state:
            self._state = None
            self._wait_for(state.close)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        del state
        gc.collect()
        torch.cuda.empty_cache()
        release_freed_memory()

    def _wait_for(self, work: Callable[[], Awaitable[T]]) -> T:
        async def run() -> T:
            return await work()

        future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()


class _Running:
    """All of it belongs to the event loop."""

    def __init__(self, options: FrontendOptions, backend: LinkService, close_ranks: Callable[[], None]) -> None:
        self._dispatcher, self._close_ranks = backend.dispatcher, close_ranks
        self._pool = BackendPool(options, backend)
        self._service = Service(options, self._pool)
        self._routing = asyncio.create_task(self._pool.run())
        self._dispatcher.crashed.add_done_callback(lambda _: self._service.halt("the engine has failed"))

    async def until_ready(self) -> None:
        while not self._service.ready:
            if self._routing.done():
                self._routing.result()  # raises why the model's files cannot be used
            await self._pool.wait_for_change(0.05)

    async def run(self, work: Callable[[Service], Awaitable[T]]) -> T:
        try:
            return await work(self._service)
        except RequestError:
            if self._dispatcher.crashed.done():
                raise RequestError(
                    "the engine has failed", code=ErrorCode.FAILED
                ) from self._dispatcher.crashed.result()
            raise

    async def close(self) -> None:
        self._service.halt("this LLM was closed")
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        self._service.close()
        if self._dispatcher.close(timeout=60):
            self._close_ranks()
