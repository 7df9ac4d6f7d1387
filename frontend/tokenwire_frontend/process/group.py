"""The worker processes that share one pair of ports.

With --workers N the kernel spreads connections over N processes, so a probe or a scrape reaches only one of them. That
worker queries the others, and under `serve` the backends too, over Unix sockets in a private folder.

A worker saves each page of metrics that it reports in that folder too. Once it has ended, or while it hangs, its
last page stands in for it: a sum that fell would look to Prometheus like a restart, and be counted again.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenwire._common import network
from tokenwire_frontend.core import metrics
from tokenwire_frontend.process.replica import is_listening, public_folder

_TIMEOUT = 5.0


@dataclass(frozen=True)
class WorkerGroup:
    worker: int = 0
    workers: int = 1
    folder: str = ""
    backends: int = 0
    """How many `serve` has started."""

    def answer_others(self, is_ready: Callable[[], bool]) -> network.HttpServer:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["path"] == "/metrics":
                await Response(self.own_metrics())(scope, receive, send)
            else:
                await Response(status_code=200 if is_ready() else 503)(scope, receive, send)

        return network.HttpServer(app, network.listen_unix(self._socket(self.worker)))

    async def others_are_ready(self) -> bool:
        return None not in await self._ask_others("/health")

    async def until_backends_listen(self) -> None:
        """With several, the server turns ready with all of them, so that the first admin call misses none."""
        for index in range(self.backends if self.backends > 1 else 0):
            while not is_listening(public_folder(self.folder, index)):
                await asyncio.sleep(0.05)

    async def metrics_page(self) -> bytes:
        page = self.own_metrics()
        if self.workers > 1:
            answers = zip(self._others(), await self._ask_others("/metrics"), strict=True)
            others = [answer or self._saved_metrics(worker) for worker, answer in answers]
            page = await asyncio.to_thread(metrics.add_up, [page, *others])
        sockets = [public_folder(self.folder, index) / "http.sock" for index in range(self.backends)]
        pages = [answer or b"" for answer in await asyncio.gather(*(_get(each, "/metrics") for each in sockets))]
        return page + (metrics.label_by_engine(pages) if self.backends > 1 else b"".join(pages))

    def own_metrics(self) -> bytes:
        """This worker's page, which is also saved for the others."""
        page, path = metrics.page(), self._metrics_file(self.worker)
        if self.workers > 1:
            with contextlib.suppress(OSError):  # the disk is full, or the first worker has removed the folder
                path.with_suffix(".new").write_bytes(page)
                path.with_suffix(".new").replace(path)
        return page

    def _saved_metrics(self, worker: int) -> bytes:
        try:
            return self._metrics_file(worker).read_bytes()
        except OSError:
            return b""

    def _metrics_file(self, worker: int) -> Path:
        return Path(self.folder, f"worker-{worker}.metrics")

    def _others(self) -> list[int]:
        return [worker for worker in range(self.workers) if worker != self.worker]

    def _socket(self, worker: int) -> Path:
        return Path(self.folder, f"worker-{worker}.sock")

    async def _ask_others(self, path: str) -> list[bytes | None]:
        return await asyncio.gather(*(_get(self._socket(worker), path) for worker in self._others()))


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
