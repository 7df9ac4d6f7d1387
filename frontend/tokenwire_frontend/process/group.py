"""The worker processes that share one pair of ports.

With --workers N the kernel spreads connections over N processes, so a probe or a scrape reaches only one of them. That
worker queries the others, and under `serve` the backend too, over Unix sockets in a private folder.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenwire._common import network
from tokenwire_frontend.core import metrics

_TIMEOUT = 5.0


@dataclass(frozen=True)
class WorkerGroup:
    worker: int = 0
    workers: int = 1
    folder: str = ""
    has_backend: bool = False

    def answer_others(self, is_ready: Callable[[], bool]) -> network.HttpServer:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["path"] == "/metrics":
                await Response(metrics.page())(scope, receive, send)
            else:
                await Response(status_code=200 if is_ready() else 503)(scope, receive, send)

        return network.HttpServer(app, network.listen_unix(self._socket(self.worker)))

    async def others_are_ready(self) -> bool:
        return None not in await self._ask_others("/health")

    async def metrics_page(self) -> bytes:
        page = metrics.page()
        if self.workers > 1:
            others = [each for each in await self._ask_others("/metrics") if each]
            page = await asyncio.to_thread(metrics.add_up, [page, *others])
        if self.has_backend:
            page += await _get(Path(self.folder, "http.sock"), "/metrics") or b""
        return page

    def _socket(self, worker: int) -> Path:
        return Path(self.folder, f"worker-{worker}.sock")

    async def _ask_others(self, path: str) -> list[bytes | None]:
        others = (worker for worker in range(self.workers) if worker != self.worker)
        return await asyncio.gather(*(_get(self._socket(worker), path) for worker in others))


async def _get(socket: Path, path: str) -> bytes | None:
    """The body of a 200 reply, or None. With HTTP/1.0 the reply ends when the peer closes, so no client is needed."""
    try:
        async with asyncio.timeout(_TIMEOUT):
            reader, writer = await asyncio.open_unix_connection(str(socket))
            try:
                writer.write(f"GET {path} HTTP/1.0\r\n\r\n".encode())
                head, _, body = (await reader.read()).partition(b"\r\n\r\n")
            finally:
                writer.close()
    except OSError:
        return None
    return body if head.startswith(b"HTTP/1.1 200") else None
