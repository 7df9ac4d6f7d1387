"""Connects the frontends' streams to the one engine. Everything here runs on the event loop.

Each submit opens a request, and each request is closed exactly once: by its last output, by a
refusal, or by a cancel. Outputs for a closed request are dropped.
"""

import asyncio
import copy
import itertools
import logging
import time
from collections.abc import Callable, Coroutine
from collections.abc import Sequence as Items
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from tokenwire._common import tracing
from tokenwire._common.fair_places import FairPlaces
from tokenwire.backend.v1 import engine_pb2 as pb
from tokenwire.errors import ErrorCode, RequestError
from tokenwire_backend.engine.loop import Engine
from tokenwire_backend.engine.prompt_images import EncodedImage
from tokenwire_backend.engine.request import EngineOutput, EngineRequest, Tenant
from tokenwire_backend.engine.sequence import Sequence
from tokenwire_backend.options import BackendOptions
from tokenwire_backend.server import messages
from tokenwire_backend.server.blocks.mover import BlockMover
from tokenwire_backend.server.blocks.setup import CacheServices
from tokenwire_backend.server.connection import FrontendConnection
from tokenwire_backend.server.engine_thread import EngineThread
from tokenwire_backend.server.grammar_trials import GrammarTrials
from tokenwire_backend.server.image_encoder import ImageEncoder
from tokenwire_backend.server.metrics import BackendMetrics

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _OpenRequest:
    connection: FrontendConnection
    frontend_id: int
    request_id: str
    tenant: Tenant
    span: tracing.Span
    check_only: bool
    blocks_from: pb.Peer | None
    on_close: Callable[[], None] | None = None
    prefill_since: float | None = None  # until the first token


class Dispatcher:
    def __init__(
        self,
        engine: Engine,
        info: pb.EngineInfo,
        options: BackendOptions,
        metrics: BackendMetrics,
        cache_services: CacheServices,
        image_encoder: ImageEncoder | None = None,
    ) -> None:
        self.cache_services = cache_services
        self.info = info
        self.image_encoder = image_encoder
        self.connections: set[FrontendConnection] = set()
        self.draining = False
        self.updating = False  # new weights are waiting for the open requests to end
        self._engine = engine
        self._options = options
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()
        self.crashed: asyncio.Future[BaseException] = self._loop.create_future()
        self._open_requests: dict[int, _OpenRequest] = {}  # by engine id
        self._places = FairPlaces(engine.runner.limits.max_seqs + options.max_waiting_requests)
        self._engine_ids = itertools.count()
        self._compilers = ThreadPoolExecutor(4, thread_name_prefix="prepare")
        self._slow_compiler = ThreadPoolExecutor(1, thread_name_prefix="prepare-slow")
        self.grammar_trials = GrammarTrials(engine.input_processor.sampling.grammars)
        self._tasks: set[asyncio.Task[None]] = set()
        self.thread = EngineThread(engine, self._on_step, self._on_crash, cache_services.between_steps)
        if cache_services.mover:
            cache_services.mover.thread = self.thread

    @property
    def idle(self) -> bool:
        return not self._open_requests and all(connection.flushed for connection in self.connections)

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
            waiting=max(0, len(self._open_requests) - running),
            kv_cache_usage=scheduler.cache.usage,
            updating=self.updating,
            resident_adapters=scheduler.adapter_slots.resident(),
        )

    def submit(self, connection: FrontendConnection, submits: Items[pb.Submit]) -> None:
        groups = messages.group_choices(submits)
        if refusal := self._refusal({messages.tenant_of(group[0]) for group in groups}, len(submits)):
            for submit in submits:
                connection.send(submit.id, messages.refusal(refusal))
            return
        ready = []
        for group in groups:
            if self._is_stale(group[0]):
                for submit in group:
                    connection.send(submit.id, messages.refusal(messages.StaleSubmit("the model has changed")))
                continue
            choices = messages.read_choices(group, [self._open(connection, submit, group[0]) for submit in group])
            if group[0].images or self._engine.input_processor.is_slow(choices):
                self._start(self._admit_slowly(choices, group[0]), [request.id for request in choices])
            else:
                ready.append((choices, self._prepare(choices)))
        self._admit(ready)

    def cancel(self, connection: FrontendConnection, frontend_id: int) -> None:
        if (engine_id := connection.engine_ids.get(frontend_id)) is not None:
            self._close(engine_id, "cancelled")
            self.thread.abort(engine_id)

    def disconnect(self, connection: FrontendConnection) -> None:
        self.connections.discard(connection)
        for frontend_id in list(connection.engine_ids):
            self.cancel(connection, frontend_id)

    def drain(self) -> None:
        self.draining = True
        self.send_load()

    def send_load(self) -> None:
        for connection in self.connections:
            connection.wake.set()

    def announce(self, info: pb.EngineInfo) -> None:
        self.info = info
        for connection in self.connections:
            connection.announce(info)

    def close(self, timeout: float) -> bool:
        """Ends its threads and processes. False if the engine is stuck in a step."""
        self.grammar_trials.close()
        if self.image_encoder:
            self.image_encoder.close()
        for threads in (self._compilers, self._slow_compiler):
            threads.shutdown(wait=False, cancel_futures=True)
        if stopped := self.thread.stop(timeout):
            self.cache_services.close()
        return stopped

    def abort_for_failover(self, reason: str) -> None:
        """Ends every sequence with the error that makes its frontend resume it on another backend."""
        for engine_id in list(self._open_requests):
            self._deliver([EngineOutput(engine_id, [], error=RequestError(reason, code=ErrorCode.UNAVAILABLE))])
            self.thread.abort(engine_id)

    def _is_stale(self, submit: pb.Submit) -> bool:
        if submit.digest not in ("", self.info.digest) or (self.updating and not submit.continues):
            return True
        adapters = self._engine.input_processor.adapters
        return bool(submit.adapter_digest) and adapters.find(submit.adapter, submit.adapter_digest) is None

    def _refusal(self, tenants: set[Tenant], count: int) -> RequestError | None:
        if self.draining:
            return RequestError("the backend is shutting down", code=ErrorCode.UNAVAILABLE)
        limit = self._options.max_waiting_requests
        # A request with more sequences than the queue holds needs only an empty queue, or it could never run.
        count = min(count, max(limit, 1)) if count > self._places.capacity else count
        # A message of several tenants is refused if the queue is full. Its frontend then sends each request alone.
        if self._places.has_room(count) or (len(tenants) == 1 and self._places.is_owed(min(tenants), count)):
            return None
        return RequestError(f"the queue is full (--max-waiting-requests {limit})", code=ErrorCode.OVERLOADED)

    def _open(self, connection: FrontendConnection, submit: pb.Submit, first: pb.Submit) -> int:
        """`first` is the first submit of the same request, which has all that its choices share."""
        self.cancel(connection, submit.id)  # an id that is used twice must not leave a sequence that no one can cancel
        engine_id = connection.engine_ids[submit.id] = next(self._engine_ids)
        sizes = {"prompt_tokens": len(first.prompt_token_ids), "resumed_tokens": len(submit.output_token_ids)}
        span = tracing.Span("sequence", first.traceparent, {"request_id": first.request_id, **sizes})
        tenant = messages.tenant_of(first)
        peer = copy.copy(first.blocks_from) if first.HasField("blocks_from") else None  # a part keeps its message alive
        self._open_requests[engine_id] = _OpenRequest(
            connection, submit.id, first.request_id, tenant, span, first.check_only, peer
        )
        self._places.take(tenant)
        return engine_id

    def _close(self, engine_id: int, outcome: str, error: RequestError | None = None) -> None:
        entry = self._open_requests.pop(engine_id)
        self._places.give_back(entry.tenant)
        del entry.connection.engine_ids[entry.frontend_id]
        if entry.on_close:
            entry.on_close()
        entry.span.end({"outcome": outcome}, error=error.code.value if error else "")
        if error is not None and error.code == ErrorCode.FAILED:
            log.warning("A sequence failed: %s", error.message, extra={"request_id": entry.request_id})

    def _prepare(self, choices: list[EngineRequest]) -> list[Sequence] | RequestError:
        if not any(request.id in self._open_requests for request in choices):
            return []  # cancelled while it waited for a thread
        try:
            return self._engine.input_processor.prepare_choices(choices)
        except RequestError as error:
            return error
        except BaseException as error:  # a panic in the grammar compiler is not an Exception
            log.exception("A request could not be prepared")
            return RequestError(f"the request could not be prepared: {type(error).__name__}", code=ErrorCode.FAILED)

    def _start(self, work: Coroutine[None, None, None], ids: list[int]) -> None:
        """The work is cancelled when the last of these choices closes."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

        def cancel_if_last() -> None:
            if not task.done() and not any(each in self._open_requests for each in reversed(ids)):
                task.cancel()

        for each in ids:
            if entry := self._open_requests.get(each):
                entry.on_close = cancel_if_last

    async def _admit_slowly(self, choices: list[EngineRequest], first: pb.Submit) -> None:
        grammar = choices[0].params.grammar
        try:
            is_costly = grammar is not None and await self.grammar_trials.judge(grammar, choices[0].tenant)
            if first.images:
                images = await self._encode_images(first)
                choices = [replace(request, images=images) for request in choices]
        except RequestError as error:
            self._admit([(choices, error)])
            return
        threads = self._slow_compiler if is_costly else self._compilers
        self._admit([(choices, await self._loop.run_in_executor(threads, self._prepare, choices))])

    async def _encode_images(self, submit: pb.Submit) -> tuple[EncodedImage, ...]:
        if self.image_encoder is None:
            raise RequestError("this model reads only text", field=submit.images[0].field)
        if submit.check_only:
            await self.image_encoder.check(submit.images)
            return ()
        return tuple(await self.image_encoder.encode(submit.images, messages.tenant_of(submit), submit.cache_salt))

    def _admit(self, prepared: list[tuple[list[EngineRequest], list[Sequence] | RequestError]]) -> None:
        sequences, mover = [], self.cache_services.mover
        for choices, result in prepared:
            if isinstance(result, RequestError):
                self._deliver([EngineOutput(request.id, [], error=result) for request in choices])
                continue
            if not (admitted := [sequence for sequence in result if self._confirm(sequence)]):
                continue
            peer = self._open_requests[admitted[0].id].blocks_from
            if mover and mover.may_restore(admitted[0], peer):
                self._start(self._restore_and_add(mover, admitted, peer), [sequence.id for sequence in admitted])
            else:
                sequences += admitted
        self.thread.add(sequences)

    def _confirm(self, sequence: Sequence) -> bool:
        """Tells the frontend that the sequence is admitted, and returns whether it is to run."""
        if not (entry := self._open_requests.get(sequence.id)):
            return False
        entry.connection.admit(entry.frontend_id)
        if entry.check_only:
            self._deliver([EngineOutput(sequence.id, [], finish="stop")])
        else:
            entry.prefill_since = sequence.created
        return not entry.check_only

    async def _restore_and_add(self, mover: BlockMover, choices: list[Sequence], peer: pb.Peer | None) -> None:
        try:
            await mover.restore(choices[0], peer)
        except Exception:
            log.exception("A prefix could not be restored, so it is computed")
        self.thread.add([sequence for sequence in choices if sequence.id in self._open_requests])

    def _deliver(self, outputs: list[EngineOutput]) -> None:
        for output in outputs:
            entry = self._open_requests.get(output.id)
            if entry is None:
                continue
            if output.cached_tokens is not None:
                self._metrics.queue_time.observe(output.queue_seconds)
                entry.span.event(
                    "first_output", {"queue_seconds": output.queue_seconds, "cached": output.cached_tokens}
                )
            if entry.prefill_since is not None:
                entry.prefill_since += output.queue_seconds  # waiting is not prefill
                if output.token_ids or output.finish:
                    self._metrics.prefill_time.observe(time.monotonic() - entry.prefill_since)
                    entry.prefill_since = None
            entry.connection.send(entry.frontend_id, output)
            if output.finish or output.error:
                self._close(output.id, output.finish or "error", output.error)
        for connection in [connection for connection in self.connections if connection.overflowing]:
            log.warning("A frontend has stopped reading, so its sequences are cancelled")
            self.disconnect(connection)

    def _on_step(self, outputs: list[EngineOutput], seconds: float) -> None:
        self._metrics.observe_step(seconds)
        if outputs:
            self._loop.call_soon_threadsafe(self._deliver, outputs)

    def _on_crash(self, error: BaseException) -> None:
        self._loop.call_soon_threadsafe(self.crashed.set_result, error)
