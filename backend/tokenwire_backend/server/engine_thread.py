"""Runs the engine on a thread of its own, which never waits for the network."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from tokenwire_backend.engine.loop import Engine
from tokenwire_backend.engine.request import EngineOutput
from tokenwire_backend.engine.sequence import Sequence

T = TypeVar("T")

_MIN_COMMAND_SECONDS = 0.01


class EngineThread:
    """`on_step` gets each step's outputs and seconds, and `on_crash` what ended the thread. Both run on it.

    So does `between`, after each step and each command.
    """

    def __init__(
        self,
        engine: Engine,
        on_step: Callable[[list[EngineOutput], float], None],
        on_crash: Callable[[BaseException], None],
        between: Callable[[], None] = lambda: None,
    ) -> None:
        self._engine = engine
        self._on_step = on_step
        self._on_crash = on_crash
        self._between = between
        # Sequences to add, an id to abort, a function to call, or None to stop.
        self._inbox: queue.SimpleQueue[list[Sequence] | int | Callable[[], None] | None] = queue.SimpleQueue()
        self._step_started: float | None = None
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def add(self, sequences: list[Sequence]) -> None:
        self._inbox.put(sequences)

    def abort(self, request_id: int) -> None:
        self._inbox.put(request_id)

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Runs `function` between two steps. If it raises, the engine has crashed."""
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()  # it cannot be taken back
        self._inbox.put(lambda: result.set_result(function()))
        return result

    def stop(self, timeout: float) -> bool:
        """False if the thread is stuck in a step."""
        self._inbox.put(None)
        self._thread.join(timeout)
        return not self._thread.is_alive()

    @property
    def step_seconds(self) -> float:
        """How long the current step has run; 0 when idle."""
        started = self._step_started
        return 0.0 if started is None else time.monotonic() - started

    def _run(self) -> None:
        try:
            self._engine.runner.device.bind()
            seconds = 0.0
            while self._read_inbox(max(seconds, _MIN_COMMAND_SECONDS)):
                started = self._step_started = time.monotonic()
                outputs = self._engine.step()
                self._step_started = None
                self._between()
                self._on_step(outputs, seconds := time.monotonic() - started)
        except BaseException as error:
            self._on_crash(error)

    def _read_inbox(self, seconds: float) -> bool:
        """Handles commands, and waits for more until there is work. False means stop.

        Once the functions that it calls have taken `seconds`, the next step goes first.
        """
        engine = self._engine
        while not (engine.busy and (self._inbox.empty() or seconds <= 0)):
            command = self._inbox.get()
            if command is None:
                return False
            if isinstance(command, int):
                engine.abort(command)
            elif callable(command):
                started, was_busy = time.monotonic(), engine.busy
                command()
                seconds -= (time.monotonic() - started) * was_busy
            else:
                for sequence in command:
                    engine.add(sequence)
            self._between()
        return True
