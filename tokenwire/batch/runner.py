"""Sends rows to the server and saves each as it finishes.

An error line is for a fault of the row's own. Whatever would fail any row (no server, a full queue, a wrong
key, a model that fails on everything) writes nothing: the run waits, or stops so that it can be resumed.
"""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tokenwire.batch.check import DatasetScan
from tokenwire.batch.lines import answer_line, error_line
from tokenwire.batch.output import OutputFile
from tokenwire.batch.progress import BatchProgress
from tokenwire.batch.rows import Row, RowFailure, RowRequest, RowResponse
from tokenwire.batch.state import changed_model, model_identity
from tokenwire.client import AsyncClient
from tokenwire.errors import ErrorCode, RequestError, SetupError
from tokenwire.v1 import inference_pb2 as pb

TRANSIENT_ERRORS = (ErrorCode.OVERLOADED, ErrorCode.UNAVAILABLE, ErrorCode.DEADLINE)
INFO_TIMEOUT = 20.0
_TICK = 0.25
_VERIFY_SECONDS = 5.0


@dataclass(frozen=True)
class ServerClients:
    clients: Sequence[AsyncClient]  # each has its own connection, and so perhaps its own frontend worker
    info: pb.GetModelInfoResponse  # as it was when the run began
    max_wait: float


class BatchRunner:
    """Keeps a window of rows in flight. A refusal shrinks it to what the server holds, and a calm tick doubles it."""

    def __init__(
        self, scan: DatasetScan, output: OutputFile, server: ServerClients, progress: BatchProgress, concurrency: int
    ) -> None:
        self._scan = scan
        self._output = output
        self._server = server
        self._model = model_identity(server.info, chats=scan.has_chats)
        self._progress = progress
        self._concurrency = self._window = concurrency
        self._fresh = scan.rows.where(output.lacks)
        self._again: deque[Row] = deque()
        self._flying: dict[asyncio.Task[Sequence[RowResponse] | RowFailure], Row] = {}
        self._note_kinds: set[str] = set()
        self._landed: list[asyncio.Task[Sequence[RowResponse] | RowFailure]] = []
        self._wake = asyncio.Event()
        self._refused = False  # since the last tick
        self._stuck_since: float | None = None  # the first refusal since the last answer
        self._complained = False
        self._verify_at = time.monotonic() + _VERIFY_SECONDS

    async def run(self) -> None:
        next_tick = time.monotonic() + _TICK
        try:
            while self._output.done < len(self._scan):
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + _TICK
                    self._tick()
                if self._window and await self._may_send():
                    self._send_more(until=next_tick)
                with suppress(TimeoutError):
                    async with asyncio.timeout(next_tick - time.monotonic()):
                        await self._wake.wait()
                self._settle_landed()
        finally:
            for task in self._flying:
                task.cancel()
            await asyncio.gather(*self._flying, return_exceptions=True)

    def _tick(self) -> None:
        if not self._refused:
            self._window = min(self._concurrency, max(1, 2 * self._window))
        self._refused = False
        self._progress.show(len(self._flying))

    async def _may_send(self) -> bool:
        """A server that comes back, or that is rolled out, may have another model or template."""
        if time.monotonic() >= self._verify_at:
            try:
                await self._verify(self._server.clients[0])
            except RequestError as error:
                self._back_off(error)
                return False
            self._verify_at = time.monotonic() + _VERIFY_SECONDS
        return True

    def _send_more(self, until: float) -> None:
        while len(self._flying) < self._window and time.monotonic() < until:
            row = self._again.popleft() if self._again else next(self._fresh, None)
            if row is None:
                if not self._flying and self._output.done < len(self._scan):
                    raise self._scan.changed()
                return
            self._scan.confirm(row)
            if row.failure:
                self._save(row, row.failure)
                self._wake.set()
            else:
                task = asyncio.create_task(self._outcome(row))
                task.add_done_callback(self._land)
                self._flying[task] = row

    def _land(self, task: asyncio.Task[Sequence[RowResponse] | RowFailure]) -> None:
        self._landed.append(task)
        self._wake.set()

    def _settle_landed(self) -> None:
        self._wake.clear()
        landed, self._landed = self._landed, []
        # Results come first, so that none is lost to an error that ends the run.
        for task in sorted(landed, key=lambda task: task.cancelled() or task.exception() is not None):
            row = self._flying.pop(task)
            try:
                self._save(row, task.result())
                self._stuck_since, self._complained = None, False
            except RequestError as error:
                self._again.append(row)
                self._back_off(error)

    def _save(self, row: Row, outcome: Sequence[RowResponse] | RowFailure) -> None:
        if isinstance(outcome, RowFailure):
            self._output.append(row.index, error_line(row, outcome, openai=self._scan.rows.is_openai), outcome)
            self._progress.add(0, failed=True)
        else:
            self._output.append(row.index, answer_line(row, outcome), None)
            for note in (note for response in outcome for note in response.notes):
                if note.kind not in self._note_kinds:
                    self._note_kinds.add(note.kind)
                    self._progress.note(f"Note on {row.place}, the first of its kind: {note.message}")
            self._progress.add(sum(response.usage.completion_tokens for response in outcome), failed=False)

    def _back_off(self, error: RequestError) -> None:
        if error.code is ErrorCode.UNAUTHENTICATED:
            raise SetupError(f"the server refused the key: {error}")
        now = time.monotonic()
        self._window, self._refused = min(self._window, len(self._flying)), True
        if error.code is not ErrorCode.OVERLOADED:
            self._verify_at = now
        elif self._flying:
            return  # the server is full of our own rows, which is the aim
        if self._stuck_since is None:
            self._stuck_since = now
        if now - self._stuck_since >= self._server.max_wait:
            raise SetupError(f"gave up after waiting {now - self._stuck_since:.0f} s (see --max-wait): {error}")
        if not self._complained:
            self._complained = True
            self._progress.note(f"Waiting for the server, for up to {self._server.max_wait:g} s: {error}")

    async def _outcome(self, row: Row) -> Sequence[RowResponse] | RowFailure:
        """Raises RequestError where the row is to be sent again."""
        client = self._server.clients[row.index % len(self._server.clients)]
        try:
            responses = [await self._ask(client, request) for request in row.requests]
        except RequestError as error:
            if error.code in (*TRANSIENT_ERRORS, ErrorCode.UNAUTHENTICATED):
                raise
            await self._verify_limits(client, error.message)
            return row.refusal(error)
        for note in (note for response in responses for note in response.notes if note.field == "max_tokens"):
            await self._verify_limits(client, note.message)
        return responses

    async def _verify_limits(self, client: AsyncClient, symptom: str) -> None:
        """Ends the run if a row was refused or cut short only because the server has changed."""
        before, now = self._server.info, await self._verify(client)
        if now.max_model_len < before.max_model_len or not _names(before) <= _names(now):
            raise SetupError(f"the server has come back with a shorter context or other names: {symptom}") from None

    async def _ask(self, client: AsyncClient, request: RowRequest) -> RowResponse:
        try:
            return await self._call(client, request)
        except RequestError as error:
            if error.code is not ErrorCode.FAILED:
                raise
        # A failure is the row's own only if it repeats while the model can serve the simplest request.
        await self._probe(client, request)
        try:
            return await self._call(client, request)
        except RequestError as error:
            if error.code is ErrorCode.FAILED:
                await self._probe(client, request)
            raise

    async def _probe(self, client: AsyncClient, failed: RowRequest) -> None:
        """Sends the simplest request of the same task: an embedding model refuses to generate."""
        try:
            if isinstance(failed, pb.EmbedRequest):
                await client.embed([[0]], model=failed.model)
            elif isinstance(failed, pb.ScoreRequest):
                await client.score("a", "a", model=failed.model)
            elif isinstance(failed, pb.ClassifyRequest):
                await client.classify([[0]], model=failed.model)
            else:
                await client.generate([0], model=failed.model, max_tokens=1, min_tokens=0)
        except RequestError as error:
            if error.code in TRANSIENT_ERRORS:
                raise
            raise RequestError(f"the model fails on any prompt: {error}", code=ErrorCode.UNAVAILABLE) from None

    async def _call(self, client: AsyncClient, request: RowRequest) -> RowResponse:
        response = await _send(client, request)
        self._insist_on({**self._model, "digest": response.digest})
        return response

    async def _verify(self, client: AsyncClient) -> pb.GetModelInfoResponse:
        info = await client.model_info(timeout=INFO_TIMEOUT)
        self._insist_on(model_identity(info, chats=self._scan.has_chats))
        return info

    def _insist_on(self, model: dict[str, Any]) -> None:
        if change := changed_model(self._model, model):
            raise SetupError(f"the server now has {change}. Bring the first one back to resume")


def _names(info: pb.GetModelInfoResponse) -> set[str]:
    return {info.model, *info.aliases, *info.adapters}


async def _send(client: AsyncClient, request: RowRequest) -> RowResponse:
    if isinstance(request, pb.GenerateRequest):
        return await client.generate(request)
    if isinstance(request, pb.EmbedRequest):
        return await client.embed(request)
    return await (client.score(request) if isinstance(request, pb.ScoreRequest) else client.classify(request))
