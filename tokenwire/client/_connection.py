"""The gRPC channel's settings, and the translation of gRPC errors, for both clients."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from tokenwire.errors import ErrorCode, RequestError

_LOOPBACK = re.compile(r"(localhost|127\.[\d.]+|\[::1\]):")
# Any other status means UNAVAILABLE: it comes from the network, a proxy or a server that is stopping.
_ERROR_CODES = {
    grpc.StatusCode.INVALID_ARGUMENT: ErrorCode.INVALID,
    grpc.StatusCode.NOT_FOUND: ErrorCode.NOT_FOUND,
    grpc.StatusCode.UNAUTHENTICATED: ErrorCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED: ErrorCode.UNAUTHENTICATED,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ErrorCode.OVERLOADED,
    grpc.StatusCode.DEADLINE_EXCEEDED: ErrorCode.DEADLINE,
    grpc.StatusCode.INTERNAL: ErrorCode.FAILED,
    grpc.StatusCode.UNKNOWN: ErrorCode.FAILED,
}


class NoAnswer(RequestError):
    """No frontend was reached. A frontend that has no backend raises a plain RequestError with the same code."""


class BaseClient:
    """The base class of `Client` and `AsyncClient`."""

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        tls: bool | grpc.ChannelCredentials = False,
        timeout: float | None = None,
        max_message_bytes: int = 256 << 20,
    ) -> None:
        """Connects on first use, and again after a failure.

        `address` is HOST:PORT or any gRPC target; calls go round-robin over a name's addresses. `tls=True` trusts the
        public CAs; pass `grpc.ssl_channel_credentials(...)` for your own. `timeout` is the default deadline of a
        call, in seconds. `max_message_bytes` bounds requests and replies.
        """
        if not address or address.startswith(("http://", "https://", "grpc://")):
            raise ValueError(f"the address must be HOST:PORT, with the gRPC port, not {address!r}")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ValueError("the API key must be printable ASCII: look for a line break at its end")
        self._address = address
        self._timeout = timeout
        self._metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        self._credentials = grpc.ssl_channel_credentials() if tls is True else tls or None
        self._options = [
            ("grpc.max_send_message_length", max_message_bytes),
            ("grpc.max_receive_message_length", max_message_bytes),
            ("grpc.lb_policy_name", "round_robin"),
            # Clients share no connection, so several clients can reach several workers behind one port.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", int(not _LOOPBACK.match(address))),
            # gRPC's defaults take up to two minutes to reconnect, and never detect a dead peer.
            ("grpc.max_reconnect_backoff_ms", 2_000),
            ("grpc.keepalive_time_ms", 30_000),
            ("grpc.http2.max_pings_without_data", 0),
        ]

    def _open_channel(self, api: Any) -> Any:
        if self._credentials:
            return api.secure_channel(self._address, self._credentials, self._options)
        return api.insecure_channel(self._address, self._options)

    def _call_options(self, timeout: float | None) -> dict[str, Any]:
        return {"timeout": self._timeout if timeout is None else timeout, "metadata": self._metadata}

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise self._request_error(error) from None

    def _request_error(self, error: Any) -> RequestError:
        status, message = error.code(), error.details() or error.code().name
        trailers = dict(tuple(error.trailing_metadata() or ()))
        code = _ERROR_CODES.get(status, ErrorCode.UNAVAILABLE)
        if trailers.get("tokenwire-code") in list(ErrorCode):
            code = ErrorCode(trailers["tokenwire-code"])
        elif code is ErrorCode.OVERLOADED and "larger than max" in message:
            code = ErrorCode.TOO_LARGE  # gRPC reports an oversized message as RESOURCE_EXHAUSTED
        elif status is grpc.StatusCode.UNIMPLEMENTED:
            return NoAnswer(f"{self._address} is not a tokenwire frontend: a backend, perhaps", code=code)
        elif code is ErrorCode.UNAVAILABLE:
            return NoAnswer(f"no answer from {self._address}: {message}", code=code)
        return RequestError(message, field=trailers.get("tokenwire-field", ""), code=code)
