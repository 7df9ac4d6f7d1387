"""Real servers as processes, on free ports of the loopback interface.

    with serve(folder, "--threads", "1") as server:   # ready on entry, stopped on exit
        server.url, server.address                    # "http://127.0.0.1:PORT", and "127.0.0.1:PORT" for gRPC
        server.metric("requests_total", outcome="aborted"), server.logs()

`frontend(*backends_and_flags)`, `backend(model, *flags)` and `fake_backend(*flags)` work alike. Each starts
its process at once, so make several before entering any, and they load side by side.
"""

import contextlib
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from prometheus_client.parser import text_string_to_metric_families

T = TypeVar("T")

PATIENCE = 240.0
_ROOT = Path(__file__).parents[2]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until(condition: Callable[[], T], timeout: float = PATIENCE) -> T:
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    pause = 0.01
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return value


def free_port() -> int:
    """A port below the range that the kernel hands out, where no parallel test's socket will land on it."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_768)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Server:
    """`python -m module arguments...`, with its output in a file. With `ready=False`, entry waits only for ports."""

    def __init__(
        self, module: str, *arguments: object, env: Mapping[str, str] | None = None, ready: bool = True
    ) -> None:
        self._has_http, self._wait_on_entry = module == "tokenwire", ready
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("TOKENWIRE_")}
        env = dict(env or {})
        if "PYTHONPATH" in env and "PYTHONPATH" in inherited:
            env["PYTHONPATH"] += os.pathsep + inherited["PYTHONPATH"]
        self.process = subprocess.Popen(
            [sys.executable, "-m", module, *map(str, arguments)],
            cwd=_ROOT,
            env={**inherited, "HF_HUB_DISABLE_TELEMETRY": "1", **env},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )

    def __enter__(self) -> Self:
        try:
            if self._wait_on_entry:
                self.wait_ready()
            else:
                self.wait_for_log("gRPC on")
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def address(self) -> str:
        return self.wait_for_log(r"gRPC on (\S+:\d+)")[1]

    @property
    def url(self) -> str:
        return "http://" + self.wait_for_log(r"HTTP on (\S+:\d+)")[1]

    @property
    def grpc_port(self) -> int:
        return int(self.address.rpartition(":")[2])

    def logs(self) -> str:
        return os.pread(self._log.fileno(), os.fstat(self._log.fileno()).st_size, 0).decode(errors="replace")

    def wait_for_log(self, pattern: str) -> re.Match[str]:
        def found() -> re.Match[str] | None:
            code = self.process.poll()
            match = re.search(pattern, self.logs())
            assert match or code is None, f"it exited with {code} before logging {pattern!r}:\n{self.logs()}"
            return match

        match = wait_until(found)
        assert match
        return match

    def wait_ready(self) -> None:
        def ready() -> bool:
            assert self.process.poll() is None, f"it exited with {self.process.returncode}:\n{self.logs()}"
            return self.status("/health") == 200

        self.wait_for_log("gRPC on")
        if self._has_http:
            wait_until(ready)

    def status(self, path: str) -> int | None:
        """Of a GET, or None if nothing answers."""
        try:
            with _DIRECT.open(self.url + path, timeout=60) as response:
                return int(response.status)
        except urllib.error.HTTPError as error:
            return error.code
        except OSError:
            return None

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples of `tokenwire_NAME` that have these labels. There must be one."""
        with _DIRECT.open(self.url + "/metrics", timeout=60) as response:
            families = text_string_to_metric_families(response.read().decode())
        values = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"tokenwire_{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, f"/metrics has no tokenwire_{name} with {labels}"
        return sum(values)

    def signal(self, number: int) -> None:
        self.process.send_signal(number)

    def wait(self) -> int:
        return self.process.wait(PATIENCE)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def stop(self) -> int:
        """SIGTERM, then SIGKILL if it lingers. Returns the exit code."""
        self.signal(signal.SIGTERM)
        self.signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        self.kill()
        return self.process.returncode


def _tokenwire(command: str, arguments: list[object], settings: dict[str, Any]) -> Server:
    # Flags that come later win, so a test may still choose its ports.
    return Server("tokenwire", command, "--port", 0, "--grpc-port", 0, *arguments, **settings)


def serve(model: object, *flags: object, **settings: Any) -> Server:
    return _tokenwire("serve", [model, *flags], settings)


def backend(model: object, *flags: object, **settings: Any) -> Server:
    return _tokenwire("backend", [model, *flags], settings)


def frontend(*backends_and_flags: Any, **settings: Any) -> Server:
    """Anything with an `address` stands for `--backend ADDRESS`."""
    arguments: list[object] = []
    for each in backends_and_flags:
        arguments += ["--backend", each.address] if hasattr(each, "address") else [each]
    return _tokenwire("frontend", arguments, settings)


def fake_backend(*flags: object) -> Server:
    return Server("tests.support.fake_backend", *flags)
