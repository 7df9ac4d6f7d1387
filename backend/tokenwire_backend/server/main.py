"""The backend process: binds its ports, loads the model, serves, drains and exits."""

import asyncio
import contextlib
import logging
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from prometheus_client import CONTENT_TYPE_LATEST, disable_created_metrics, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from tokenwire._common import network
from tokenwire._common.reflection import add_reflection
from tokenwire._common.vllm_metrics import with_vllm_series
from tokenwire.backend.v1 import engine_pb2, engine_pb2_grpc
from tokenwire.errors import RequestError
from tokenwire_backend.build import Backend, build_backend, freeze_heap
from tokenwire_backend.options import BackendOptions
from tokenwire_backend.server.blocks.peers import join_peers
from tokenwire_backend.server.blocks.settings import check_block_flags
from tokenwire_backend.server.dispatcher import Dispatcher
from tokenwire_backend.server.grpc_transport import EngineServicer
from tokenwire_backend.server.link_service import LinkService
from tokenwire_backend.server.metrics import BackendMetrics

log = logging.getLogger(__name__)

_SERVICE = engine_pb2.DESCRIPTOR.services_by_name["EngineService"].full_name


def run(options: BackendOptions) -> int:
    """Returns the exit code."""
    tls = network.read_tls("--link", options.link_certfile, options.link_keyfile, options.link_ca_certs)
    check_block_flags(options)
    backend = build_backend(options)
    try:
        backend.engine.input_processor.sampling.grammars.load()
    except RequestError as error:
        log.warning("Requests with a grammar will be refused: %s", error.message)
    log.info("EOS token ids: %s; digest %s", sorted(backend.engine.input_processor.eos_token_ids), backend.digest[:16])
    freeze_heap()
    sys.setswitchinterval(0.001)  # how long the engine may wait for the GIL while the event loop has it
    disable_created_metrics()  # type: ignore[no-untyped-call]
    return uvloop.run(_serve(backend, options, tls))


async def _serve(backend: Backend, options: BackendOptions, tls: network.Tls | None) -> int:
    service = LinkService(backend, options)
    dispatcher = service.dispatcher
    dispatcher.grammar_trials.warm_up()
    server, checks = network.grpc_server(), health.aio.HealthServicer()
    engine_pb2_grpc.add_EngineServiceServicer_to_server(EngineServicer(service), server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    add_reflection(server, [_SERVICE, health.SERVICE_NAME])
    transfers = join_peers(service.mover, server, dispatcher.info, options, tls) if service.mover else None
    listener, addresses = _bind(server, options, tls)
    http = network.HttpServer(_app(dispatcher, service.metrics, options), listener)

    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    dispatcher.crashed.add_done_callback(lambda _: stop.set())
    servers = [transfers, server] if transfers else [server]
    for each in servers:
        await each.start()
    await http.start()
    log.info("The engine is ready: %s", addresses)
    await _report_health(checks, dispatcher, stop)

    dispatcher.drain()
    await checks.enter_graceful_shutdown()
    if not dispatcher.crashed.done():
        log.info("Shutting down: running sequences have %g s to finish", options.shutdown_grace)
        await _until(lambda: dispatcher.idle or not dispatcher.live, options.shutdown_grace)
    if crashed := dispatcher.crashed.done():
        # The streams break with no message. A frontend then suspects each request of having caused the crash.
        log.error("The engine failed", exc_info=dispatcher.crashed.result())
    else:
        dispatcher.abort_for_failover("the backend shut down")
        await _until(lambda: dispatcher.idle, 1.0)
    await asyncio.gather(*(each.stop(0.2) for each in servers))
    await http.stop()
    if dispatcher.close(timeout=2.0) and not crashed:
        backend.worker.runner.group.close()
    return int(crashed)


def _bind(server: grpc.aio.Server, options: BackendOptions, tls: network.Tls | None) -> tuple[socket.socket, str]:
    if options.socket_dir is not None:
        server.add_insecure_port(f"unix:{Path(options.socket_dir, 'grpc.sock')}")
        return network.listen_unix(Path(options.socket_dir, "http.sock")), "on a private socket"
    listener = network.listen(options.host, options.port, "--port")
    grpc_at = network.host_port(
        options.host, network.bind_grpc(server, options.host, options.grpc_port, "--grpc-port", tls)
    )
    http_at = network.host_port(options.host, listener.getsockname()[1])
    return listener, f"gRPC on {grpc_at}{' with mutual TLS' * bool(tls)}, HTTP on {http_at}"


def _app(dispatcher: Dispatcher, metrics: BackendMetrics, options: BackendOptions) -> Starlette:
    def probe(*, ready: bool) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            if not dispatcher.live:
                return PlainTextResponse("the engine makes no progress\n", 503)
            if ready and dispatcher.draining:
                return PlainTextResponse("shutting down\n", 503)
            return PlainTextResponse("ok\n")

        return answer

    async def scrape(request: Request) -> Response:
        page = with_vllm_series(generate_latest(metrics.registry), options, options.model)
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    return Starlette(
        routes=[Route("/health", probe(ready=True)), Route("/live", probe(ready=False)), Route("/metrics", scrape)]
    )


async def _report_health(checks: health.aio.HealthServicer, dispatcher: Dispatcher, stop: asyncio.Event) -> None:
    """Keeps gRPC's health service in step with the engine's progress, until `stop`."""
    statuses, was_live = health_pb2.HealthCheckResponse, None
    while not stop.is_set():
        if (live := dispatcher.live) != was_live:
            if not live:
                log.error("A step has run for %.0f s, so the engine counts as stalled", dispatcher.thread.step_seconds)
            for name in ("", _SERVICE):
                await checks.set(name, statuses.SERVING if live else statuses.NOT_SERVING)
            was_live = live
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), 1.0)


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = asyncio.get_running_loop().time() + seconds
    while not condition() and asyncio.get_running_loop().time() < deadline:
        await asyncio.sleep(0.02)
