"""The HTTP app: every API's routes, and those for probes and scrapers."""

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tokenwire import __version__
from tokenwire._common.vllm_metrics import with_vllm_series
from tokenwire_frontend.api.http_gate import HttpGate, no_route
from tokenwire_frontend.api.keys import ApiKeys
from tokenwire_frontend.api.load_report import server_load
from tokenwire_frontend.api.registry import enabled_protocols
from tokenwire_frontend.core.service import Service
from tokenwire_frontend.options import FrontendOptions
from tokenwire_frontend.process.group import WorkerGroup


def build_app(service: Service, group: WorkerGroup, keys: ApiKeys, options: FrontendOptions) -> Starlette:
    async def health(request: Request) -> Response:
        if service.ready and await group.others_are_ready():
            return JSONResponse({"status": "ready"})
        return JSONResponse({"status": "shutting down" if service.draining else "no backend is ready"}, 503)

    async def live(request: Request) -> Response:
        if not service.live:
            return JSONResponse({"status": "the backend does not respond"}, 503)
        return JSONResponse({"status": "live"})

    async def version(request: Request) -> Response:
        return JSONResponse({"version": __version__})

    async def load(request: Request) -> Response:
        return JSONResponse(server_load(service.ready_backends))

    async def scrape(request: Request) -> Response:
        page = with_vllm_series(await group.metrics_page(), options, service.model_name)
        return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    protocols = enabled_protocols(options)
    app = Starlette(
        routes=[
            *(route for each in protocols if each.http for route in each.http.routes(service)),
            Route("/health", health),
            Route("/live", live),
            Route("/version", version),
            Route("/load", load),
            Route("/metrics", scrape),
        ],
        middleware=[Middleware(HttpGate, service, protocols, keys, options.max_request_bytes)],
        exception_handlers={HTTPException: no_route},
    )
    app.router.redirect_slashes = False
    return app
