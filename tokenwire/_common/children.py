"""Child processes that cannot outlive their parent.

A child gets its settings as one line of JSON on stdin, where `ps` doesn't show them. The parent keeps that
pipe open, and the child exits when it closes. The kernel closes it even if the parent is killed.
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
    def __init__(
        self,
        module: str,
        settings: Mapping[str, Any],
        *,
        capture_stdout: bool = False,
        env: Mapping[str, str] | None = None,
    ) -> None:
        """Runs `python -m module`, with `env` added to this process's variables.

        Its stdout is a pipe with `capture_stdout`, and otherwise this process's stderr.
        """
        # In a new session the child gets no Ctrl-C from the terminal, so the parent controls the order of shutdown.
        # -P keeps the working directory off sys.path.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if capture_stdout else 2,
            env={**os.environ, **env} if env else None,
            start_new_session=True,
        )
        assert self.process.stdin is not None
        self._stdin = self.process.stdin
        self._send(settings)

    def ask(self, question: Any) -> bytes:
        """Sends one more line of JSON, and waits for a line on the captured stdout. Empty if the child has exited."""
        assert self.process.stdout is not None
        self._send(question)
        return self.process.stdout.readline()

    def on_exit(self, callback: Callable[[int], None]) -> None:
        """Calls `callback(exit_code)` on another thread when the child exits."""
        threading.Thread(target=lambda: callback(self.process.wait()), daemon=True).start()

    def request_exit(self) -> None:
        """Closes the child's stdin, which asks it to exit."""
        with contextlib.suppress(BrokenPipeError):
            self._stdin.close()

    def stop(self, timeout: float = 1.0) -> None:
        """Asks the child to exit, and kills its process group after `timeout` seconds."""
        self.request_exit()
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            self.kill()
            self.process.wait()

    def kill(self) -> None:
        """Kills the child's process group, and does not wait."""
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def _send(self, value: Any) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._stdin.write(json.dumps(value).encode() + b"\n")
            self._stdin.flush()


def read_settings() -> dict[str, Any]:
    """In a child: reads the settings from stdin."""
    line = sys.stdin.buffer.readline()
    if not line:
        sys.exit(1)
    settings: dict[str, Any] = json.loads(line)
    return settings


def on_parent_exit(callback: Callable[[], None]) -> None:
    """In a child: calls `callback` on another thread once the parent has closed stdin or died."""

    def wait() -> None:
        while os.read(0, 4096):
            pass
        callback()

    threading.Thread(target=wait, daemon=True).start()
