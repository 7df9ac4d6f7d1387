"""The servers that a request's kv_transfer_params may point a backend to: this frontend's backends, and --kv-peers.

The request's own host is only compared. It is never looked up, and never dialled unless it is found here.
"""

import contextlib
import ipaddress
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass

from tokenwire._common.network import host_port
from tokenwire._common.service_options import DEFAULT_TRANSFER_PORT
from tokenwire.backend.v1 import engine_pb2
from tokenwire.errors import SetupError
from tokenwire_frontend.options import FrontendOptions
from tokenwire_frontend.routing.discovery import BackendTarget
from tokenwire_frontend.routing.link import BackendLink

_Network = ipaddress.IPv4Network | ipaddress.IPv6Network
_THIS_MACHINE = ("127.0.0.1", "[::1]")
_ENTRY = re.compile(r"(?:\[(?P<v6>[\da-f:./]+)\]|(?P<host>[\w./-]+))(?::(?P<low>\d{1,5})(?:-(?P<high>\d{1,5}))?)?")


@dataclass
class _Entry:
    name: str  # empty for an address or a network
    ports: range
    networks: list[_Network]
    resolved_at: float = -float("inf")


class KnownPeers:
    def __init__(self, options: FrontendOptions, links: Mapping[str, BackendLink]) -> None:
        port = options.kv_transfer_port or DEFAULT_TRANSFER_PORT
        given = [each for words in options.kv_peers for each in words.split(",") if each]
        self._entries = [_parse(text, port) for text in given or _THIS_MACHINE]
        self._links, self._interval = links, options.discovery_interval

    async def find(self, host: str, port: int) -> engine_pb2.Peer | None:
        host = host.strip("[]").lower()
        if link := self._links.get(host_port(host, port)):
            return link.peer
        for entry in self._entries:
            if port in entry.ports and host and (host == entry.name or await self._covers(entry, host)):
                return engine_pb2.Peer(address=host_port(host, port), tls_name=entry.name or host)
        return None

    async def _covers(self, entry: _Entry, host: str) -> bool:
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return False
        if entry.name and time.monotonic() - entry.resolved_at > self._interval:
            with contextlib.suppress(OSError):  # the last answer stays
                found = await BackendTarget(entry.name, 0).resolve()
                entry.networks = [ipaddress.ip_network(each.rpartition(":")[0].strip("[]")) for each in found]
            entry.resolved_at = time.monotonic()
        return "%" not in host and any(address in network for network in entry.networks)


def _parse(text: str, default_port: int) -> _Entry:
    is_bare_v6 = text.count(":") > 1 and not text.startswith("[")
    if found := _ENTRY.fullmatch(f"[{text.lower()}]" if is_bare_v6 else text.lower()):
        host, low = found["v6"] or found["host"], int(found["low"] or default_port)
        ports = range(low, int(found["high"] or low) + 1)
        if ports and ports.start > 0 and ports.stop <= 65536:
            with contextlib.suppress(ValueError):
                return _Entry("", ports, [ipaddress.ip_network(host, strict=False)])
            if re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", host, re.ASCII):
                return _Entry(host, ports, [])
    raise SetupError(
        "--kv-peers takes names, addresses or networks, each with any port or ports, such as prefill, 10.0.0.5:50053 "
        f"or 10.0.0.0/16:50053-50060, not {text!r}"
    )
