"""What an API declares. The gates then give it keys, limits, cancellation, notes, metrics, logs and traces."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import grpc
from starlette.routing import Route

from tokenwire.errors import RequestError
from tokenwire_frontend.core.service import Service


@dataclass(frozen=True)
class HttpApi:
    routes: Callable[[Service], list[Route]]
    paths: re.Pattern[str]
    """The paths that are this API's, even where it has no route, so that every error there has its shape."""
    error_body: Callable[[RequestError, int], object]
    """The JSON for an error with a given status."""
    open_paths: re.Pattern[str] | None = None
    """Probes, which need no key."""
    key_header: str | None = None
    """A header that may hold the key, beside `authorization`."""
    request_id_header: str | None = None
    """A header that gets the request's id, beside `x-request-id`."""


@dataclass(frozen=True)
class GrpcApi:
    service_name: str
    add_to_server: Callable[[Service, grpc.aio.Server], None]
    open_methods: tuple[str, ...] = ()
    """Probes, which need no key."""


@dataclass(frozen=True)
class ApiProtocol:
    name: str
    """The `api` label of its requests in metrics, logs and traces."""
    http: HttpApi | None = None
    grpc: GrpcApi | None = None
    is_admin: bool = False
    """It exists only with --enable-admin-api, and takes the admin keys."""
