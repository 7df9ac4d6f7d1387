"""One frontend process, from binding its ports to its exit code.

The first worker is also the parent of the others, and under `serve` of the backends. If a worker or the last backend
dies, all end and the exit code is non-zero. Otherwise the order of a shutdown is: turn unready and refuse new requests;
let those in flight finish, for --shutdown-grace at most; end the rest in an error; close.
"""

import asyncio
import contextlib
import dataclasses
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from tokenwire._common import children, logs, network, tracing
from tokenwire._common.reflection import add_reflection
from tokenwire_frontend.api.grpc_gate import GrpcGate
from tokenwire_frontend.api.http_app import build_app
from tokenwire_frontend.api.http_edge import with_edge
from tokenwire_frontend.api.keys import ApiKeys
from tokenwire_frontend.api.registry import enabled_protocols
from tokenwire_frontend.core import metrics
from tokenwire_frontend.core.service import Service
from tokenwire_frontend.options import FrontendOptions
from tokenwire_frontend.process.catch_up import ReplicaAdmin
from tokenwire_frontend.process.group import WorkerGroup
from tokenwire_frontend.process.replica import Replica
from tokenwire_frontend.process.supervisor import Supervisor, describe_exit
from tokenwire_frontend.routing.pool import BackendPool

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 1.0


def run(
    options: FrontendOptions,
    group: WorkerGroup,
    replicas: Sequence[Replica] = (),
    *,
    is_child: bool = False,
    announce: Callable[[str], None] | None = None,
) -> int:
    """`announce` is given the gRPC address once requests can be served."""
    logs.configure(options, "frontend")
    if options.disable_log_requests:
        for name in ("core.context", "api.http_gate"):
            logging.getLogger(f"tokenwire_frontend.{name}").setLevel(logging.WARNING)
    if group.worker:
        # Only the first worker logs about models and backends, since the others would repeat it.
        for name in ("catalog", "pool", "link"):
            logging.getLogger(f"tokenwire_frontend.routing.{name}").setLevel(logging.ERROR)
    for protocol in enabled_protocols(options):
        metrics.add_api(protocol.name)
    tracing.configure(options.otlp_traces_endpoint, "frontend")
    network.allow_many_connections()
    # While a thread prepares a large prompt, the event loop waits this long each time that it needs the GIL.
    sys.setswitchinterval(0.0005)
    # Collections would otherwise walk through every module's objects, in the middle of streams.
    gc.freeze()
    gc.set_threshold(20_000)

    async def main() -> int:
        return await _Worker(options, group, replicas, announce).run(is_child)

    try:
        return uvloop.run(main())
    finally:
        tracing.shutdown()


class _Worker:
    def __init__(
        self,
        options: FrontendOptions,
        group: WorkerGroup,
        replicas: Sequence[Replica],
        announce: Callable[[str], None] | None,
    ) -> None:
        self._options, self._group, self._replicas, self._announce = options, group, replicas, announce
        self._loop = asyncio.get_running_loop()
        self._pool = BackendPool(options)
        self._service = Service(options, self._pool, group.worker, owns_backend=group.backends > 0)
        if group.backends > 1:
            self._service.admin = ReplicaAdmin(self._pool, group.folder)
        self._keys = ApiKeys(options.api_key, options.admin_api_key)
        self._tls = network.read_tls("--ssl", options.ssl_certfile, options.ssl_keyfile, options.ssl_ca_certs)
        if self._tls and options.enable_ssl_refresh:
            self._tls = self._tls.following_renewals()
        self._health = health.aio.HealthServicer()
        self._other_workers: dict[children.Child, asyncio.Event] = {}
        self._changed = asyncio.Event()
        self._stopping = asyncio.Event()
        self._halted = asyncio.Event()
        self._exit_code = 0

    async def run(self, is_child: bool) -> int:
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, self._on_signal)
        if is_child:
            children.on_parent_exit(partial(self._from_thread, self._halt, "this server is shutting down"))

        options, shared = self._options, self._group.workers > 1
        listener = network.listen(options.host, options.port, "--port", shared=shared)
        rpc, names = self._grpc_server()
        grpc_port = network.bind_grpc(rpc, options.host, options.grpc_port, "--grpc-port", self._tls, shared=shared)
        app = build_app(self._service, self._group, self._keys, options)
        servers = [network.HttpServer(with_edge(app, options), listener, self._tls)]
        if shared:
            servers.append(self._group.answer_others(lambda: self._service.ready))
        await self._update_health(names)
        await asyncio.gather(rpc.start(), *(server.start() for server in servers))

        self._pool.listeners.append(self._changed.set)
        routing = asyncio.create_task(self._route())
        routing.add_done_callback(lambda _: self._halt("this server cannot go on"))
        tasks = [routing, asyncio.create_task(self._follow_readiness(names))]
        if self._group.worker == 0:
            tasks.append(asyncio.create_task(self._log_addresses(listener, grpc_port)))
        try:
            self._start_other_workers()
            await self._stopping.wait()
            await self._drain()
        finally:
            await asyncio.gather(rpc.stop(_FLUSH_SECONDS), *(server.stop(_FLUSH_SECONDS) for server in servers))
            self._group.own_metrics()  # saves the final counts
            await _any_of([self._others_ended()], timeout=_FLUSH_SECONDS)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            for worker in self._other_workers:
                worker.stop(timeout=0.5)
        if not routing.cancelled():
            routing.result()
        return self._exit_code

    async def _route(self) -> None:
        """Follows the backends until cancelled."""

        async def connect() -> None:
            await self._group.until_backends_listen()
            await self._pool.run()

        give_up = partial(self._on_death, "backend")
        supervisor = Supervisor(self._replicas, self._pool, self._group.folder, self._stopping, give_up)
        tasks = [asyncio.create_task(connect()), asyncio.create_task(supervisor.run())]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _grpc_server(self) -> tuple[grpc.aio.Server, list[str]]:
        protocols = enabled_protocols(self._options)
        server = network.grpc_server(
            max_message_bytes=self._options.max_request_bytes,
            shared=self._group.workers > 1,
            interceptors=[GrpcGate(self._keys, protocols)],
        )
        apis = [each.grpc for each in protocols if each.grpc]
        for api in apis:
            api.add_to_server(self._service, server)
        names = [api.service_name for api in apis]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        add_reflection(server, [*names, health.SERVICE_NAME])
        return server, names

    def _start_other_workers(self) -> None:
        for number in range(1, self._group.workers if self._group.worker == 0 else 0):
            group = dataclasses.replace(self._group, worker=number)
            settings = {"options": dataclasses.asdict(self._options), "group": dataclasses.asdict(group)}
            worker, ended = children.Child("tokenwire.cli.frontend", settings), asyncio.Event()
            self._other_workers[worker] = ended
            worker.on_exit(partial(self._from_thread, self._on_worker_end, ended))

    async def _log_addresses(self, listener: socket.socket, grpc_port: int) -> None:
        host, port = listener.getsockname()[:2]
        http, rpc = network.host_port(host, port), network.host_port(host, grpc_port)
        features = (
            (self._tls, "TLS"),
            (self._options.ssl_ca_certs, "client certificates"),
            (self._keys, "API key required"),
            (self._options.enable_admin_api, "admin API" + " with no key" * (not self._keys.for_admin)),
            (self._group.workers > 1, f"{self._group.workers} workers"),
            (self._group.backends > 1, f"{self._group.backends} backends"),
        )
        log.info("Starting: HTTP on %s, gRPC on %s%s", http, rpc, "".join(f", {name}" for on, name in features if on))
        while not (self._service.ready and await self._group.others_are_ready()):
            await self._pool.wait_for_change(0.1 if self._service.ready else 60)
        log.info("Ready at %s://%s (OpenAI API under /v1) and %s (gRPC)", "https" if self._tls else "http", http, rpc)
        if self._announce:
            self._announce(rpc)

    async def _follow_readiness(self, names: Sequence[str]) -> None:
        while await self._changed.wait():
            self._changed.clear()
            await self._update_health(names)

    async def _update_health(self, names: Sequence[str]) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", *names):
            await self._health.set(name, statuses.SERVING if self._service.ready else statuses.NOT_SERVING)

    async def _drain(self) -> None:
        async def all_done() -> None:
            await self._service.wait_until_idle()
            await self._others_ended()

        await _any_of([all_done(), self._halted.wait()], timeout=self._options.shutdown_grace)
        self._halt("this server shut down before the request could finish")

    async def _others_ended(self) -> None:
        for ended in self._other_workers.values():
            await ended.wait()

    def _on_signal(self) -> None:
        if self._stopping.is_set():
            self._halt("this server was told to stop at once")
            return
        if self._group.worker == 0:
            log.info("Shutting down: requests in flight have %g s to finish", self._options.shutdown_grace)
        self._stop_accepting()
        for worker in self._other_workers:
            worker.process.terminate()

    def _stop_accepting(self) -> None:
        self._service.draining = True
        self._changed.set()
        self._stopping.set()

    def _halt(self, why: str) -> None:
        if not self._halted.is_set():
            self._stop_accepting()
            self._service.halt(why)
            self._halted.set()
            for worker in self._other_workers:
                worker.request_exit()

    def _on_worker_end(self, ended: asyncio.Event, code: int) -> None:
        ended.set()
        if not self._stopping.is_set():
            self._on_death("worker", code)

    def _on_death(self, name: str, code: int) -> None:
        # A service manager may signal the whole group, and then the backend drains and leaves by itself.
        if self._halted.is_set() or (self._stopping.is_set() and code in (0, -signal.SIGTERM)):
            return
        # A process that exits with code 2 has already printed what is wrong with the flags or the model.
        if code != 2:
            log.error("The %s process %s. Stopping.", name, describe_exit(code))
        self._exit_code = 2 if code == 2 else 1
        self._halt(f"this server's {name} process ended")

    def _from_thread(self, callback: Callable[..., None], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback, *arguments)


async def _any_of(waits: Sequence[Coroutine[Any, Any, object]], timeout: float) -> None:
    tasks = [asyncio.create_task(wait) for wait in waits]
    await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
