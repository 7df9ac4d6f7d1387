"""One frontend's stream: its live sequences, and the outputs that wait to be written to it."""

import asyncio
from collections import deque

from tokenwire.backend.v1 import engine_pb2 as pb
from tokenwire_backend.engine.request import EngineOutput
from tokenwire_backend.server import messages

_MAX_MESSAGE_SIZE = 100_000  # in numbers, which comes to under 1 MiB
_MAX_BACKLOG_SIZE = 50_000_000


class FrontendConnection:
    def __init__(self) -> None:
        self.engine_ids: dict[int, int] = {}  # by the frontend's id
        self.wake = asyncio.Event()
        self._info: pb.EngineInfo | None = None
        self._results: list[pb.CommandResult] = []
        self._admitted: list[int] = []
        self._outputs: deque[tuple[int, EngineOutput, int]] = deque()
        self._backlog_size = 0

    @property
    def flushed(self) -> bool:
        return not self._outputs and not self._admitted

    @property
    def overflowing(self) -> bool:
        """The frontend has stopped reading."""
        return self._backlog_size > _MAX_BACKLOG_SIZE

    def announce(self, info: pb.EngineInfo) -> None:
        self._info = info
        self.wake.set()

    def answer(self, result: pb.CommandResult) -> None:
        self._results.append(result)
        self.wake.set()

    def admit(self, frontend_id: int) -> None:
        self._admitted.append(frontend_id)
        self.wake.set()

    def send(self, frontend_id: int, output: EngineOutput) -> None:
        if not self._outputs:
            self.wake.set()
        for part in messages.split_output(output) if output.prompt_logprobs else (output,):
            size = messages.output_size(part)
            self._outputs.append((frontend_id, part, size))
            self._backlog_size += size

    def next_message(self, load: pb.Load) -> pb.ExchangeResponse:
        """The next message. It holds several steps' outputs if the last write was slow."""
        response = pb.ExchangeResponse(info=self._info, load=load, admitted=self._admitted, results=self._results)
        self._info = None
        self._results.clear()
        self._admitted.clear()
        floor = self._backlog_size - _MAX_MESSAGE_SIZE
        while self._outputs and self._backlog_size > floor:
            frontend_id, output, size = self._outputs.popleft()
            messages.write_output(response, frontend_id, output)
            self._backlog_size -= size
        if not self._outputs:
            self.wake.clear()
        return response
