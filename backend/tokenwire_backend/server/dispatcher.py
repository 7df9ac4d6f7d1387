"""Connects the frontends' streams to the one engine. Everything here runs on the event loop.

Each submit becomes a ticket, and each ticket is closed exactly once: by its last output, by a
refusal, or by a cancel. Outputs for a closed ticket are dropped.
"""

import asyncio
import itertools
import logging
from collections.abc import Sequence as Items
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tokenwire._common import tracing
from tokenwire.backend.v1 import engine_pb2 as pb
from tokenwire.errors import ErrorCode, RequestError
from tokenwire_backend.engine import Engine
from tokenwire_backend.options import BackendOptions
from tokenwire_backend.request import Output, Request
from tokenwire_backend.sequence import Sequence
from tokenwire_backend.server import wire
from tokenwire_backend.server.engine_thread import EngineThread
from tokenwire_backend.server.link import Link
from tokenwire_backend.server.metrics import Metrics

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Ticket:
    link: Link
    link_id: int
    request_id: str
    span: tracing.Span


class Dispatcher:
    def __init__(self, engine: Engine, options: BackendOptions, metrics: Metrics) -> None:
        self.links: set[Link] = set()
        self.draining = False
        self._engine = engine
        self._options = options
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()
        self.crashed: asyncio.Future[BaseException] = self._loop.create_future()
        self._tickets: dict[int, _Ticket] = {}  # by engine id
        self._engine_ids = itertools.count()
        self._compilers = ThreadPoolExecutor(4, thread_name_prefix="prepare")
        self._tasks: set[asyncio.Task[None]] = set()
        self.thread = EngineThread(engine, self._on_step, self._on_crash)

    @property
    def idle(self) -> bool:
        return not self._tickets and all(link.flushed for link in self.links)

    @property
    def live(self) -> bool:
        return not self.crashed.done() and self.thread.step_seconds < self._options.stall_timeout

    def load(self) -> pb.Load:
        scheduler = self._engine.scheduler
        state = pb.STATE_STALLED if not self.live else pb.STATE_DRAINING if self.draining else pb.STATE_SERVING
        running = len(scheduler.running)
        return pb.Load(
            state=state,
            running=running,
            waiting=max(0, len(self._tickets) - running),
            kv_cache_usage=scheduler.pool.usage,
        )

    def submit(self, link: Link, submits: Items[pb.Submit]) -> None:
        if refusal := self._refusal(len(submits)):
            for submit in submits:
                link.send(submit.id, wire.refusal(refusal))
            return
        requests = [wire.read_submit(submit, self._open(link, submit)) for submit in submits]
        slow = [request for request in requests if self._engine.intake.is_slow(request)]
        self._admit(
            [(request, self._prepare(request)) for request in requests if not self._engine.intake.is_slow(request)]
        )
        for request in slow:
            task = asyncio.create_task(self._admit_slowly(request))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def cancel(self, link: Link, link_id: int) -> None:
        if (engine_id := link.engine_ids.get(link_id)) is not None:
            self._close(engine_id, "cancelled")
            self.thread.abort(engine_id)

    def disconnect(self, link: Link) -> None:
        self.links.discard(link)
        for link_id in list(link.engine_ids):
            self.cancel(link, link_id)

    def drain(self) -> None:
        self.draining = True
        for link in self.links:
            link.wake.set()

    def hand_back(self, reason: str) -> None:
        """Ends every sequence in a way that makes its frontend resume it elsewhere."""
        for engine_id in list(self._tickets):
            self._deliver([Output(engine_id, [], error=RequestError(reason, code=ErrorCode.UNAVAILABLE))])
            self.thread.abort(engine_id)

    def _refusal(self, count: int) -> RequestError | None:
        if self.draining:
            return RequestError("the backend is shutting down", code=ErrorCode.UNAVAILABLE)
        limit = self._options.max_waiting_requests
        if len(self._tickets) + count > self._engine.runner.capacity.max_seqs + limit:
            return RequestError(f"the queue is full (--max-waiting-requests {limit})", code=ErrorCode.OVERLOADED)
        return None

    def _open(self, link: Link, submit: pb.Submit) -> int:
        self.cancel(link, submit.id)  # an id that is used twice must not leave a sequence that no one can cancel
        engine_id = link.engine_ids[submit.id] = next(self._engine_ids)
        sizes = {"prompt_tokens": len(submit.prompt_token_ids), "resumed_tokens": len(submit.output_token_ids)}
        span = tracing.Span("sequence", submit.traceparent, {"request_id": submit.request_id, **sizes})
        self._tickets[engine_id] = _Ticket(link, submit.id, submit.request_id, span)
        return engine_id

    def _close(self, engine_id: int, outcome: str, error: RequestError | None = None) -> None:
        ticket = self._tickets.pop(engine_id)
        del ticket.link.engine_ids[ticket.link_id]
        ticket.span.end({"outcome": outcome}, error=error.code.value if error else "")
        if error is not None and error.code == ErrorCode.FAILED:
            log.warning("A sequence failed: %s", error.message, extra={"request_id": ticket.request_id})

    def _prepare(self, request: Request) -> Sequence | RequestError | None:
        if request.id not in self._tickets:
            return None  # cancelled while it waited for a thread
        try:
            return self._engine.intake.prepare(request)
        except RequestError as error:
            return error
        except BaseException as error:  # a panic in the grammar compiler is no Exception
            log.exception("A request could not be prepared")
            return RequestError(f"the request could not be prepared: {type(error).__name__}", code=ErrorCode.FAILED)

    async def _admit_slowly(self, request: Request) -> None:
        self._admit([(request, await self._loop.run_in_executor(self._compilers, self._prepare, request))])

    def _admit(self, prepared: list[tuple[Request, Sequence | RequestError | None]]) -> None:
        sequences = []
        for request, result in prepared:
            if isinstance(result, RequestError):
                self._deliver([Output(request.id, [], error=result)])
            elif result is not None and (ticket := self._tickets.get(request.id)):
                ticket.link.admit(ticket.link_id)
                sequences.append(result)
        self.thread.add(sequences)

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            ticket = self._tickets.get(output.id)
            if ticket is None:
                continue
            if output.cached_tokens is not None:
                self._metrics.queue_time.observe(output.queue_seconds)
                ticket.span.event(
                    "first_output", {"queue_seconds": output.queue_seconds, "cached": output.cached_tokens}
                )
            ticket.link.send(ticket.link_id, output)
            if output.finish or output.error:
                self._close(output.id, output.finish or "error", output.error)
        for link in [link for link in self.links if link.overflowing]:
            log.warning("A frontend has stopped reading, so its sequences are cancelled")
            self.disconnect(link)

    def _on_step(self, outputs: list[Output], seconds: float) -> None:
        self._metrics.step_time.observe(seconds)
        if outputs:
            self._loop.call_soon_threadsafe(self._deliver, outputs)

    def _on_crash(self, error: BaseException) -> None:
        self._loop.call_soon_threadsafe(self.crashed.set_result, error)
