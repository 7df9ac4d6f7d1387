"""The one stream to one backend, opened again whenever it breaks.

Everything that a backend says is handed to its riders at once, with no queue between, so nothing that
one client does can hold up the stream. A sequence's id is forgotten when it ends or is cancelled, and
later outputs for it are dropped: a request that has moved never hears from the backend that it left.
"""

import asyncio
import itertools
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import Protocol

import grpc

from tokenwire._common import network
from tokenwire.backend.v1 import engine_pb2, engine_pb2_grpc
from tokenwire.errors import SetupError
from tokenwire_frontend.routing.catalog import Model, ModelCatalog

log = logging.getLogger(__name__)

Stream = grpc.aio.StreamStreamCall[engine_pb2.ExchangeRequest, engine_pb2.ExchangeResponse]

_TICK = 0.5
# Backends speak at least once a second.
_QUIET_TICKS = 5
_SUBMITS_IN_A_MESSAGE = 64


class SequenceOwner(Protocol):
    """A request with sequences on a link."""

    def admitted(self) -> None: ...
    def received(self, index: int, output: engine_pb2.Output) -> None: ...
    def stranded(self, reason: str) -> None: ...


class LinkObserver(Protocol):
    catalog: ModelCatalog

    def changed(self) -> None: ...
    def delivered(self) -> None: ...
    def rejected(self, link: "BackendLink", error: SetupError) -> None: ...


class _Broken(Exception):
    """The stream is of no more use. The message says why."""


class BackendLink:
    def __init__(self, address: str, name: str, owner: LinkObserver, tls: network.Tls | None, timeout: float) -> None:
        """`name` is the host that the backend's certificate must be for."""
        self.address = address
        self.model: Model | None = None
        self.engine = engine_pb2.EngineInfo()
        self.keys: Counter[bytes] = Counter()
        """This process's requests here, by affinity key."""
        self.ready_since = 0.0
        self._problem = ""
        self._name, self._owner, self._timeout = name, owner, timeout
        self._credentials = tls.channel_credentials() if tls else None
        self._state = engine_pb2.STATE_UNSPECIFIED
        self._ids = itertools.count(1)
        self._sequences: dict[int, tuple[SequenceOwner, int]] = {}
        self._unadmitted: set[int] = set()
        self._others = 0
        self._silent_ticks = 0
        self._listening = False
        self._outbox: deque[engine_pb2.ExchangeRequest] = deque()
        self._room_in_message = 0
        self._has_mail = asyncio.Event()
        self._task = asyncio.create_task(self._keep_open())

    @property
    def ready(self) -> bool:
        return self._state == engine_pb2.STATE_SERVING

    @property
    def draining(self) -> bool:
        return self._state == engine_pb2.STATE_DRAINING

    @property
    def quiet(self) -> bool:
        """It has missed heartbeats, but is not given up yet."""
        return self._silent_ticks >= _QUIET_TICKS

    @property
    def idle(self) -> bool:
        return not self._sequences

    @property
    def load(self) -> int:
        """Sequences there. Ours are counted here, since a burst is routed before any report can show it."""
        return self._others + len(self._sequences)

    def submit(self, rider: SequenceOwner, submits: dict[int, engine_pb2.Submit], *, alone: bool) -> dict[int, int]:
        """Takes submits by the rider's own index, and returns their ids by the same.

        In a burst, requests share messages. A backend admits a message whole or not at all, so only a request
        that was sent `alone` knows from a refusal that there is no room for it.
        """
        for index, submit in submits.items():
            submit.id = next(self._ids)
            self._sequences[submit.id] = rider, index
            self._unadmitted.add(submit.id)
        if alone or not self._outbox or len(submits) > self._room_in_message:
            self._outbox.append(engine_pb2.ExchangeRequest())
            self._room_in_message = 0 if alone else _SUBMITS_IN_A_MESSAGE
        self._outbox[-1].submits.extend(submits.values())
        self._room_in_message -= len(submits)
        self._has_mail.set()
        return {index: submit.id for index, submit in submits.items()}

    def cancel(self, ids: Iterable[int]) -> None:
        live = [each for each in ids if self._sequences.pop(each, None)]
        if live:
            self._unadmitted.difference_update(live)
            if not self._outbox:
                self._outbox.append(engine_pb2.ExchangeRequest())
            self._outbox[-1].cancels.extend(live)
            self._has_mail.set()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _keep_open(self) -> None:
        while True:
            pause = 0.5
            async with self._channel() as channel:
                try:
                    await self._wait_for(channel)
                    await self._exchange(engine_pb2_grpc.EngineServiceStub(channel))
                except* grpc.aio.AioRpcError as errors:
                    self._report(_first(errors, lambda error: error.details() or error.code().name))
                except* _Broken as errors:
                    self._report(_first(errors, str))
                except* SetupError as errors:
                    self._owner.rejected(self, SetupError(_first(errors, str)))
                    pause = 10.0
                except* Exception as errors:
                    log.error("Internal error on the link to %s", self.address, exc_info=errors)
                    pause = 10.0
                finally:
                    self.model = None
                    self._enter(engine_pb2.STATE_UNSPECIFIED)
                    self._strand("lost")
                    self._outbox.clear()
            await asyncio.sleep(pause)

    def _channel(self) -> grpc.aio.Channel:
        options = [
            *network.channel_options(),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 100 if self.address.startswith("unix:") else 500),
            # A read takes a turn of the event loop however small it is. With this small a window, a backend
            # that gets ahead must wait, and then sends its steps together; otherwise they would queue up here.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", 8192),
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
            # Otherwise a new channel would be given the old one's dead connection.
            ("grpc.use_local_subchannel_pool", 1),
        ]
        if self._credentials is None:
            return grpc.aio.insecure_channel(self.address, options)
        options.append(("grpc.ssl_target_name_override", self._name))
        return grpc.aio.secure_channel(self.address, self._credentials, options)

    async def _wait_for(self, channel: grpc.aio.Channel) -> None:
        """Returns once connected, or after some seconds, so that the call that follows gives the reason."""
        try:
            async with asyncio.timeout(None if self.address.startswith("unix:") else 3):
                await channel.channel_ready()
        except TimeoutError:
            pass

    async def _exchange(self, stub: "engine_pb2_grpc.EngineServiceAsyncStub") -> None:
        stream = stub.Exchange()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch())
            first = await self._read(stream)
            self.engine = first.info
            self.model = await self._owner.catalog.load(first.info, lambda: self._fetch(stub))
            self._problem = ""
            tasks.create_task(self._write(stream))
            self._deliver(first)
            while True:
                self._deliver(await self._read(stream))

    async def _fetch(self, stub: "engine_pb2_grpc.EngineServiceAsyncStub") -> bytes:
        parts = stub.FetchFiles(engine_pb2.FetchFilesRequest(digest=self.engine.digest), timeout=6 * self._timeout)
        return b"".join([part.chunk async for part in parts])

    async def _read(self, stream: Stream) -> engine_pb2.ExchangeResponse:
        self._silent_ticks, self._listening = 0, True
        response = await stream.read()
        self._listening = False
        if not isinstance(response, engine_pb2.ExchangeResponse):
            raise _Broken("it closed the stream")
        return response

    async def _write(self, stream: Stream) -> None:
        while True:
            await self._has_mail.wait()
            self._has_mail.clear()
            while self._outbox:
                try:
                    await stream.write(self._outbox.popleft())
                except (asyncio.InvalidStateError, grpc.RpcError):
                    return  # The stream has ended. The reader delivers what came before that, and reports it.

    async def _watch(self) -> None:
        # Ticks are counted, not seconds: time in which this process could not run is not the backend's silence.
        while self._silent_ticks * _TICK <= self._timeout:
            await asyncio.sleep(_TICK)
            self._silent_ticks += self._listening
        raise _Broken(f"it has been silent for {self._timeout:g} s")

    def _deliver(self, response: engine_pb2.ExchangeResponse) -> None:
        sequences, load = self._sequences, response.load
        if load.state != self._state:
            self._enter(load.state)
        for admitted in response.admitted:
            if admitted in self._unadmitted:
                self._unadmitted.remove(admitted)
                sequences[admitted][0].admitted()
        for output in response.outputs:
            if entry := sequences.get(output.id):
                if output.finish or output.HasField("error"):
                    del sequences[output.id]
                    self._unadmitted.discard(output.id)
                entry[0].received(entry[1], output)
        self._others = max(0, load.running + load.waiting - len(sequences) + len(self._unadmitted))
        if load.state == engine_pb2.STATE_STALLED:
            self._strand("stalled")
        self._owner.delivered()

    def _enter(self, state: engine_pb2.State.ValueType) -> None:
        self._state = state
        if state == engine_pb2.STATE_SERVING:
            self.ready_since = time.monotonic()
            log.info("Backend %s is ready", self._label)
        elif state == engine_pb2.STATE_DRAINING:
            log.info("Backend %s is shutting down", self._label)
        elif state == engine_pb2.STATE_STALLED:
            log.warning("Backend %s has stalled", self._label)
        self._owner.changed()

    def _strand(self, reason: str) -> None:
        for rider in dict.fromkeys(rider for rider, _ in self._sequences.values()):
            rider.stranded(reason)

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
        return "process" if self.address.startswith("unix:") else self.address


def _first(errors: ExceptionGroup[Exception], describe: Callable[..., str]) -> str:
    return describe(errors.exceptions[0])
