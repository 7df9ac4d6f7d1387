"""From --backend to addresses."""

import asyncio
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from tokenwire._common.network import host_port
from tokenwire.errors import SetupError
from tokenwire_frontend.options import RoutingOptions


@dataclass(frozen=True)
class BackendTarget:
    """A name or address with a port, or `unix:PATH` with none."""

    host: str
    port: int | None

    def __str__(self) -> str:
        return self.host if self.port is None else host_port(self.host, self.port)

    async def resolve(self) -> set[str]:
        """Raises OSError if the name has no address now."""
        if self.port is None:
            return {self.host}
        found = await asyncio.to_thread(socket.getaddrinfo, self.host, self.port, type=socket.SOCK_STREAM)
        # A name with both kinds of address would make each of its backends count twice.
        preferred = [entry for entry in found if entry[0] == socket.AF_INET] or found
        return {host_port(str(entry[4][0]), self.port) for entry in preferred}


def read_targets(options: RoutingOptions) -> list[BackendTarget]:
    targets = [_parse("--backend", each, 50052) for given in options.backend for each in given.split(",")]
    if options.predictor_host:
        targets.append(_parse("--predictor_host", options.predictor_host, 80))
    if not targets:
        raise SetupError("no backend was given: add --backend HOST:PORT, or run both sides with `tokenwire serve`")
    return list(dict.fromkeys(targets))


def _parse(flag: str, text: str, default_port: int) -> BackendTarget:
    if text.startswith("unix:"):
        return BackendTarget(text, None)
    try:
        parts = urlsplit(f"//{text}")
        if parts.netloc == text and parts.hostname and parts.port != 0 and parts.username is None:
            return BackendTarget(parts.hostname.encode("idna").decode(), parts.port or default_port)
    except ValueError:
        pass
    raise SetupError(f"{flag} must be HOST:PORT, such as 10.0.0.5:50052, backends:50052 or [::1]:50052, not {text!r}")
