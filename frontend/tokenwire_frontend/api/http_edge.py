"""What a browser or a proxy needs from the HTTP app: CORS, and a prefix before every path."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenwire_frontend.options import FrontendOptions

_EXPOSED_HEADERS = ("x-request-id", "x-tokenwire-notes", "retry-after")


def with_edge(app: ASGIApp, options: FrontendOptions) -> ASGIApp:
    """Wraps the whole app, so that a preflight needs no key and a browser can read every error."""
    if prefix := options.root_path.strip("/"):
        app = _without_prefix(app, f"/{prefix}")
    if options.allowed_origins:
        app = CORSMiddleware(
            app,
            allow_origins=[origin.rstrip("/").lower() for origin in options.allowed_origins],  # as browsers send them
            allow_methods=[method.upper() for method in options.allowed_methods or ["*"]],
            allow_headers=options.allowed_headers or ["*"],
            allow_credentials=options.allow_credentials,
            expose_headers=_EXPOSED_HEADERS,
        )
    return app


def _without_prefix(app: ASGIApp, prefix: str) -> ASGIApp:
    """A path without the prefix still works: some proxies strip it, and probes never have it."""

    async def strip(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].startswith(f"{prefix}/"):
            scope = {**scope, "path": scope["path"].removeprefix(prefix)}
        await app(scope, receive, send)

    return strip
