"""Child processes that cannot outlive their parent.

A child gets its settings as one line of JSON on stdin, where `ps` doesn't show them. The pipe then stays
open, and the child ends when it closes, which the kernel sees to even if the parent is killed.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any


class Child:
    def __init__(self, module: str, settings: Mapping[str, Any], *, answers: bool = False) -> None:
        """Runs `python -m module`. If it `answers`, its stdout is a pipe; otherwise that goes to stderr."""
        # A session of its own keeps Ctrl-C from it: the parent decides who stops when.
        # -P keeps files in the working folder from standing in for modules.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if answers else 2,
            start_new_session=True,
        )
        assert self.process.stdin is not None
        self._lifeline = self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._lifeline.write(json.dumps(settings).encode() + b"\n")
            self._lifeline.flush()

    def when_ended(self, tell: Callable[[int], None]) -> None:
        """Calls `tell(exit code)` on another thread."""
        threading.Thread(target=lambda: tell(self.process.wait()), daemon=True).start()

    def let_go(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._lifeline.close()

    def stop(self, patience: float = 1.0) -> None:
        self.let_go()
        try:
            self.process.wait(patience)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


def read_settings() -> dict[str, Any]:
    """In a child: what its parent sent."""
    line = sys.stdin.buffer.readline()
    if not line:
        sys.exit(1)
    settings: dict[str, Any] = json.loads(line, object_hook=_with_tuples)
    return settings


def when_orphaned(tell: Callable[[], None]) -> None:
    """In a child: calls `tell` on another thread once the parent has let go or died."""

    def wait() -> None:
        while os.read(0, 4096):
            pass
        tell()

    threading.Thread(target=wait, daemon=True).start()


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
