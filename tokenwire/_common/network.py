"""Networking for both servers: listening sockets, TLS, gRPC settings and statuses, and the HTTP server.

A port that is in use is always a SetupError. By default gRPC would share it silently, through SO_REUSEPORT.
"""

import asyncio
import contextlib
import dataclasses
import errno
import resource
import socket
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import grpc
import uvicorn
from starlette.types import ASGIApp

from tokenwire._common.certificates import RenewedCertificates
from tokenwire._common.http_protocol import HttpProtocol
from tokenwire.errors import ErrorCode, RequestError, SetupError

_BACKLOG = 4096
_STATUSES = {
    ErrorCode.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    ErrorCode.TOO_LARGE: grpc.StatusCode.INVALID_ARGUMENT,
    ErrorCode.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    ErrorCode.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    ErrorCode.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    ErrorCode.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    ErrorCode.DEADLINE: grpc.StatusCode.DEADLINE_EXCEEDED,
    ErrorCode.FAILED: grpc.StatusCode.INTERNAL,
}


@dataclasses.dataclass(frozen=True)
class Tls:
    """A certificate and its key. With `ca_certs`, TLS is mutual: the peer needs a certificate from those CAs."""

    certfile: str
    keyfile: str
    ca_certs: str | None
    renewed: RenewedCertificates | None = None
    """Set where a server follows changes to the files."""

    def following_renewals(self) -> "Tls":
        return dataclasses.replace(self, renewed=RenewedCertificates(self.certfile, self.keyfile, self.ca_certs))

    def server_credentials(self) -> grpc.ServerCredentials:
        if self.renewed:
            return self.renewed.grpc_credentials()
        key, chain, authority = self._contents()
        return grpc.ssl_server_credentials([(key, chain)], authority, require_client_auth=authority is not None)

    def channel_credentials(self) -> grpc.ChannelCredentials:
        key, chain, authority = self._contents()
        return grpc.ssl_channel_credentials(authority, key, chain)

    def _contents(self) -> tuple[bytes, bytes, bytes | None]:
        authority = Path(self.ca_certs).read_bytes() if self.ca_certs else None
        return Path(self.keyfile).read_bytes(), Path(self.certfile).read_bytes(), authority


def read_tls(prefix: str, certfile: str | None, keyfile: str | None, ca_certs: str | None) -> Tls | None:
    """Checks the flags that start with `prefix`: "--ssl", or "--link", where TLS is always mutual."""
    if not (certfile or keyfile or ca_certs):
        return None
    if prefix == "--link" and not (certfile and keyfile and ca_certs):
        raise SetupError("mutual TLS needs all of --link-certfile, --link-keyfile and --link-ca-certs")
    if not certfile:
        raise SetupError(f"TLS needs {prefix}-certfile as well")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # Without a password OpenSSL would ask for one on the terminal.
        context.load_cert_chain(certfile, keyfile, password="")
    except OSError as error:
        raise SetupError(
            f"{prefix}-certfile and {prefix}-keyfile must be a PEM certificate and its unencrypted key, "
            f"but {certfile} and {keyfile or certfile} gave: {error.strerror}"
        ) from None
    try:
        if ca_certs:
            context.load_verify_locations(ca_certs)
    except OSError as error:
        raise SetupError(f"{prefix}-ca-certs must be PEM certificates, but {ca_certs} gave: {error.strerror}") from None
    return Tls(certfile, keyfile or certfile, ca_certs)


def host_port(host: str, port: int) -> str:
    """As in a URL, with brackets around an IPv6 address."""
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, flag: str, *, shared: bool = False) -> socket.socket:
    """A listening TCP socket. `flag` is what an error tells the user to change. Port 0 takes a free one."""
    try:
        found = socket.getaddrinfo(host.strip("[]") or "0.0.0.0", port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise SetupError(f"--host {host} is not an address or a known name") from None
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    try:
        both = address[0] == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, backlog=_BACKLOG, reuse_port=shared, dualstack_ipv6=both)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = f"port {port} is already in use on {host}: stop what holds it, or choose another with {flag}"
        elif error.errno == errno.EACCES:
            problem = f"this user may not listen on port {port}: choose one above 1023 with {flag}"
        else:
            problem = f"cannot listen on {host_port(host, port)}: --host must be an address of this machine"
        raise SetupError(problem) from None


def listen_unix(path: str | Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen(_BACKLOG)
    return listener


def allow_many_connections() -> None:
    """Raises the soft limit on open files, usually 1024, since each waiting HTTP request holds a socket."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1 << 16 if hard == resource.RLIM_INFINITY else min(hard, 1 << 16)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def channel_options(max_message_bytes: int = -1) -> list[tuple[str, Any]]:
    """gRPC options for a client or a server. Keepalive pings detect a dead peer. A size of -1 means no limit."""
    return [
        ("grpc.max_receive_message_length", max_message_bytes),
        ("grpc.max_send_message_length", -1),
        ("grpc.keepalive_time_ms", 60_000),
        ("grpc.keepalive_timeout_ms", 60_000),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def open_channel(
    address: str, options: list[tuple[str, Any]], credentials: grpc.ChannelCredentials | None, tls_name: str
) -> grpc.aio.Channel:
    """Straight to one backend. `tls_name` is the name that its certificate must be for."""
    options = [
        *options,
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
        # Otherwise a new channel would be given the old one's dead connection.
        ("grpc.use_local_subchannel_pool", 1),
    ]
    if credentials is None:
        return grpc.aio.insecure_channel(address, options)
    return grpc.aio.secure_channel(address, credentials, [*options, ("grpc.ssl_target_name_override", tls_name)])


def grpc_server(
    *, max_message_bytes: int = -1, shared: bool = False, interceptors: Sequence[Any] = ()
) -> grpc.aio.Server:
    """Call it in the event loop that will run it. `shared` lets several workers bind one port."""
    options = [
        *channel_options(max_message_bytes),
        ("grpc.so_reuseport", int(shared)),
        # By default gRPC disconnects a client that sends keepalive pings during a long call with no output.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 100),
        ("grpc.http2.max_ping_strikes", 0),
        # By default gRPC cancels calls that queue beyond 1,000 or for 30 s. Our own limits give a clearer error.
        ("grpc.server_max_unrequested_time_in_server", 3600),
        ("grpc.server.max_pending_requests", 1 << 16),
        ("grpc.server.max_pending_requests_hard_limit", 1 << 16),
    ]
    return grpc.aio.server(options=options, interceptors=interceptors)


def bind_grpc(
    server: grpc.aio.Server, host: str, port: int, flag: str, tls: Tls | None = None, *, shared: bool = False
) -> int:
    """Returns the port. A Unix socket needs only `server.add_insecure_port("unix:PATH")`."""
    # Binding a plain socket first gives the reason for a failure, which gRPC would only log.
    with listen(host, port, flag, shared=shared) as probe:
        address = host_port(probe.getsockname()[0], port)
    try:
        return server.add_secure_port(address, tls.server_credentials()) if tls else server.add_insecure_port(address)
    except RuntimeError:
        raise SetupError(f"cannot listen on {address}: choose another port with {flag}") from None


async def abort(context: grpc.aio.ServicerContext[Any, Any], error: RequestError) -> NoReturn:
    """Ends a call with the error's status."""
    # Clients drop trailers above 8 KiB, and percent-encoding triples each byte outside ASCII.
    message = error.message.encode(errors="replace")[:2000].decode(errors="ignore")
    trailers = [("tokenwire-code", error.code.value)]
    if error.field:
        trailers.append(("tokenwire-field", error.field[:200].encode("unicode_escape").decode()))
    if error.retry_after is not None:
        trailers.append(("retry-after", str(error.retry_after)))
    await context.abort(_STATUSES[error.code], message, tuple(trailers))


class HttpServer:
    """Runs an ASGI app in the current event loop.

    It calls uvicorn's `startup` and `shutdown` itself, because `Server.serve` would install signal handlers and wake
    ten times a second when idle.
    """

    def __init__(self, app: ASGIApp, listener: socket.socket, tls: Tls | None = None) -> None:
        config = uvicorn.Config(
            app,
            http=HttpProtocol,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            # Longer than clients and proxies keep an idle connection, so that none is closed as they reuse it.
            timeout_keep_alive=620,
            ssl_certfile=tls.certfile if tls else None,
            ssl_keyfile=tls.keyfile if tls else None,
            ssl_ca_certs=tls.ca_certs if tls else None,
            ssl_cert_reqs=ssl.CERT_REQUIRED if tls and tls.ca_certs else ssl.CERT_NONE,
        )
        config.load()
        if config.ssl and tls and tls.renewed:
            config.ssl.sni_callback = tls.renewed.on_http_handshake
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)
        self._listener = listener

    async def start(self) -> None:
        await self._server.startup([self._listener])

    async def stop(self, grace: float = 1.0) -> None:
        """Gives replies `grace` seconds to reach their clients, and then cuts the connections."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace):
                await self._server.shutdown()
        # uvicorn's own timeout would cancel the handlers and log each as an error. This way they see a disconnect.
        state = self._server.server_state
        for connection in list(state.connections):
            connection.transport.abort()
        if state.tasks:
            await asyncio.wait(state.tasks, timeout=0.2)
