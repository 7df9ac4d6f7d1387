"""The link between a frontend and a backend, apart from the transport that carries it.

engine.proto defines its messages. Between processes they travel over gRPC. Within one process, a frontend calls the
backend's LinkEndpoint directly.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Protocol

from tokenwire.backend.v1 import engine_pb2

WriteResponse = Callable[[engine_pb2.ExchangeResponse], Awaitable[None]]


class LinkEndpoint(Protocol):
    """The backend's side of the link."""

    async def exchange(self, requests: AsyncIterator[engine_pb2.ExchangeRequest], write: WriteResponse) -> None:
        """Serves one frontend until either direction ends, and then cancels its sequences."""

    def fetch_files(self, digest: str) -> bytes:
        """The model's ModelFiles. Raises RequestError if the backend's digest is another."""
