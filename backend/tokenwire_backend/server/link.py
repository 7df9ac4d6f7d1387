"""One frontend's stream: its live sequences, and the news that has yet to be written to it."""

import asyncio
from collections import deque

from tokenwire.backend.v1 import engine_pb2 as pb
from tokenwire_backend.request import Output
from tokenwire_backend.server import wire

_MESSAGE_WEIGHT = 100_000  # in numbers: under 1 MiB
_BACKLOG_WEIGHT = 50_000_000


class Link:
    def __init__(self) -> None:
        self.engine_ids: dict[int, int] = {}  # by the frontend's id
        self.wake = asyncio.Event()
        self._admitted: list[int] = []
        self._outputs: deque[tuple[int, Output, int]] = deque()
        self._weight = 0

    @property
    def flushed(self) -> bool:
        return not self._outputs and not self._admitted

    @property
    def overflowing(self) -> bool:
        """The frontend has stopped reading."""
        return self._weight > _BACKLOG_WEIGHT

    def admit(self, link_id: int) -> None:
        self._admitted.append(link_id)
        self.wake.set()

    def send(self, link_id: int, output: Output) -> None:
        if not self._outputs:
            self.wake.set()
        for piece in wire.pieces(output) if output.prompt_logprobs else (output,):
            weight = wire.weight(piece)
            self._outputs.append((link_id, piece, weight))
            self._weight += weight

    def take(self, load: pb.Load) -> pb.ExchangeResponse:
        """The next message. It holds several steps' news if the last write was slow."""
        response = pb.ExchangeResponse(load=load, admitted=self._admitted)
        self._admitted.clear()
        floor = self._weight - _MESSAGE_WEIGHT
        while self._outputs and self._weight > floor:
            link_id, output, weight = self._outputs.popleft()
            wire.write_output(response, link_id, output)
            self._weight -= weight
        if not self._outputs:
            self.wake.clear()
        return response
