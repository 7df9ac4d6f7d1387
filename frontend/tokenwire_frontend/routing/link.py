"""The one stream to one backend, reopened whenever it breaks.

Each output is handed to its request at once, with no queue between, so a slow client cannot hold up the stream. A
sequence's id is forgotten when it ends or is cancelled, and later outputs for it are dropped. A request that has moved
to another backend therefore never gets a stale token from this one.
"""

import asyncio
import itertools
import logging
import re
import time
from collections import Counter, deque
from collections.abc import Collection, Iterable
from typing import Protocol

from tokenwire.backend.v1 import engine_pb2
from tokenwire.errors import ErrorCode, RequestError, SetupError
from tokenwire_frontend.routing.catalog import CatalogEntry, ModelCatalog
from tokenwire_frontend.routing.probation import ProbationQueue
from tokenwire_frontend.routing.transport import LinkBroken, LinkStream, LinkTransport

log = logging.getLogger(__name__)

_TICK = 0.5
# A backend sends a message at least once a second.
_QUIET_TICKS = 5
_SUBMITS_IN_A_MESSAGE = 64


class SequenceOwner(Protocol):
    """A request with sequences on a link."""

    def on_admitted(self) -> None: ...
    def on_output(self, index: int, output: engine_pb2.Output) -> None: ...
    def on_backend_failed(self, reason: str) -> None: ...


class LinkObserver(Protocol):
    catalog: ModelCatalog

    def on_link_changed(self) -> None: ...
    def on_delivered(self) -> None: ...
    def on_unusable_model(self, link: "BackendLink", error: SetupError) -> None: ...


def request_error(error: engine_pb2.Error) -> RequestError:
    """For an error that no other backend would spare the client."""
    code = ErrorCode.INVALID if error.code == engine_pb2.ERROR_CODE_INVALID else ErrorCode.FAILED
    return RequestError(error.message, field=error.field, code=code)


def _lost_with_command() -> RequestError:
    return RequestError("the backend was lost before it answered", code=ErrorCode.UNAVAILABLE)


class BackendLink:
    def __init__(
        self, address: str, transport: LinkTransport, observer: LinkObserver, timeout: float, tls_name: str = ""
    ) -> None:
        """The backend counts as lost after `timeout` seconds of silence."""
        self.address = address
        self.peer = engine_pb2.Peer(address=address, tls_name=tls_name)
        """How another backend reaches it."""
        self.model: CatalogEntry | None = None
        self.engine = engine_pb2.EngineInfo()
        self.keys: Counter[bytes] = Counter()
        """This process's requests here, by affinity key."""
        self.ready_since = 0.0
        self.updating = False
        """It is about to change its weights, and takes only requests that need the old ones."""
        self.resident_adapters: Collection[str] = ()
        """The digests of the adapters that it has on its device."""
        self.num_waiting, self.kv_cache_usage = 0, 0.0
        """As it last reported them."""
        self.probation = ProbationQueue()
        self._problem = ""
        self._transport, self._observer, self._timeout = transport, observer, timeout
        self._state = engine_pb2.STATE_UNSPECIFIED
        self._ids = itertools.count(1)
        self._sequences: dict[int, tuple[SequenceOwner, int]] = {}
        self._unadmitted: set[int] = set()
        self._commands: dict[int, asyncio.Future[RequestError | str]] = {}
        self._other_frontends_load = 0
        self._silent_ticks = 0
        self._reading = False
        self._outbox: deque[engine_pb2.ExchangeRequest] = deque()
        self._room_in_message = 0
        self._outbox_filled = asyncio.Event()
        self._task = asyncio.create_task(self._keep_open())

    @property
    def ready(self) -> bool:
        return self._state == engine_pb2.STATE_SERVING

    @property
    def draining(self) -> bool:
        return self._state == engine_pb2.STATE_DRAINING

    @property
    def quiet(self) -> bool:
        """It has missed heartbeats, but does not count as lost yet."""
        return self._silent_ticks >= _QUIET_TICKS

    @property
    def is_local(self) -> bool:
        return self.address.startswith(("unix:", "memory:"))

    @property
    def idle(self) -> bool:
        return not self._sequences

    @property
    def load(self) -> int:
        """The backend's sequences. Ours are counted locally, because its reports lag behind a burst."""
        return self._other_frontends_load + len(self._sequences) + self.probation.num_waiting

    def submit(self, owner: SequenceOwner, submits: dict[int, engine_pb2.Submit], *, alone: bool) -> dict[int, int]:
        """Takes submits by the owner's own index, and returns their ids by the same.

        In a burst, requests share a message, which the backend admits or refuses as a whole. A refusal therefore
        proves that a request does not fit only if it was sent `alone`.
        """
        for index, submit in submits.items():
            submit.id = next(self._ids)
            self._sequences[submit.id] = owner, index
            self._unadmitted.add(submit.id)
        if alone or not self._outbox or len(submits) > self._room_in_message:
            self._outbox.append(engine_pb2.ExchangeRequest())
            self._room_in_message = 0 if alone else _SUBMITS_IN_A_MESSAGE
        self._outbox[-1].submits.extend(submits.values())
        self._room_in_message -= len(submits)
        self._outbox_filled.set()
        return {index: submit.id for index, submit in submits.items()}

    def cancel(self, ids: Iterable[int]) -> None:
        live = [each for each in ids if self._sequences.pop(each, None)]
        if live:
            self._unadmitted.difference_update(live)
            if not self._outbox:
                self._outbox.append(engine_pb2.ExchangeRequest())
            self._outbox[-1].cancels.extend(live)
            self._outbox_filled.set()

    def enter_key(self, key: bytes) -> None:
        self.keys[key] += 1

    def leave_key(self, key: bytes) -> None:
        self.keys[key] -= 1
        if not self.keys[key]:
            del self.keys[key]

    async def run(self, command: engine_pb2.Command) -> RequestError | str:
        """Returns why the command failed, or its answer. By then, `engine` and `model` show any change."""
        if self.model is None:
            return _lost_with_command()
        request = engine_pb2.ExchangeRequest(commands=[command])
        number = request.commands[0].id = next(self._ids)
        result = self._commands[number] = asyncio.Future[RequestError | str]()
        self._outbox.append(request)
        self._room_in_message = 0
        self._outbox_filled.set()
        return await asyncio.shield(result)

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _keep_open(self) -> None:
        while True:
            pause = 0.5
            try:
                async with self._transport.open() as stream:
                    await self._exchange(stream)
            except* LinkBroken as errors:
                self._report(str(errors.exceptions[0]))
            except* SetupError as errors:
                self._observer.on_unusable_model(self, SetupError(str(errors.exceptions[0])))
                pause = 10.0
            except* Exception as errors:
                log.error("Internal error on the link to %s", self.address, exc_info=errors)
                pause = 10.0
            finally:
                self.model = None
                self._enter(engine_pb2.STATE_UNSPECIFIED)
                self._fail_over("lost")
                self._outbox.clear()
                while self._commands:
                    self._commands.popitem()[1].set_result(_lost_with_command())
            await asyncio.sleep(pause)

    async def _exchange(self, stream: LinkStream) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch())
            first = await self._read(stream)
            await self._learn(first.info, stream)
            self._problem = ""
            tasks.create_task(self._write(stream))
            self._deliver(first)
            while True:
                response = await self._read(stream)
                if response.HasField("info"):
                    await self._learn(response.info, stream)
                    self._observer.on_link_changed()
                self._deliver(response)

    async def _learn(self, info: engine_pb2.EngineInfo, stream: LinkStream) -> None:
        self.model = await self._observer.catalog.load(info, stream.fetch_files)
        self.engine = info

    async def _read(self, stream: LinkStream) -> engine_pb2.ExchangeResponse:
        self._silent_ticks, self._reading = 0, True
        response = await stream.read()
        self._reading = False
        return response

    async def _write(self, stream: LinkStream) -> None:
        while True:
            await self._outbox_filled.wait()
            self._outbox_filled.clear()
            while self._outbox:
                try:
                    await stream.write(self._outbox.popleft())
                except LinkBroken:
                    return  # The reader first delivers what is still on its way, and then reports the break.

    async def _watch(self) -> None:
        # Counts ticks, not elapsed time, so that a pause of this process is not blamed on the backend.
        while self._silent_ticks * _TICK <= self._timeout:
            await asyncio.sleep(_TICK)
            self._silent_ticks += self._reading
        raise LinkBroken(f"it has been silent for {self._timeout:g} s")

    def _deliver(self, response: engine_pb2.ExchangeResponse) -> None:
        sequences, load = self._sequences, response.load
        if load.state != self._state:
            self._enter(load.state)
        self.resident_adapters = load.resident_adapters
        self.num_waiting, self.kv_cache_usage = load.waiting, load.kv_cache_usage
        if load.updating != self.updating:
            self.updating = load.updating
            self._observer.on_link_changed()
        for result in response.results:
            self._commands.pop(result.id).set_result(
                request_error(result.error) if result.HasField("error") else result.text
            )
        for admitted in response.admitted:
            if admitted in self._unadmitted:
                self._unadmitted.remove(admitted)
                sequences[admitted][0].on_admitted()
        for output in response.outputs:
            if entry := sequences.get(output.id):
                if output.finish or output.HasField("error"):
                    del sequences[output.id]
                    self._unadmitted.discard(output.id)
                entry[0].on_output(entry[1], output)
        self._other_frontends_load = max(0, load.running + load.waiting - len(sequences) + len(self._unadmitted))
        if load.state == engine_pb2.STATE_STALLED:
            self._fail_over("stalled")
        self._observer.on_delivered()

    def _enter(self, state: engine_pb2.State.ValueType) -> None:
        self._state = state
        if state == engine_pb2.STATE_SERVING:
            self.ready_since = time.monotonic()
            log.info("Backend %s is ready", self._label)
        elif state == engine_pb2.STATE_DRAINING:
            log.info("Backend %s is shutting down", self._label)
        elif state == engine_pb2.STATE_STALLED:
            log.warning("Backend %s has stalled", self._label)
        self._observer.on_link_changed()

    def _fail_over(self, reason: str) -> None:
        for owner in dict.fromkeys(owner for owner, _ in self._sequences.values()):
            owner.on_backend_failed(reason)

    def _report(self, problem: str) -> None:
        if self.draining and self.idle:
            log.info("Backend %s has left", self._label)
        elif self.model is not None:
            log.warning("Backend %s is lost: %s", self._label, problem)
        elif problem != self._problem:
            log.warning("Waiting for backend %s: %s", self._label, problem)
        self._problem = problem

    @property
    def _label(self) -> str:
        if replica := re.search(r"/backend-(\d+)/[^/]+$", self.address):
            return f"process {replica[1]}"
        return "process" if self.is_local else self.address
