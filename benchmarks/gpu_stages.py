"""Runs the stages of benchmarks/gpu.py, each in a process of its own, and keeps the results file up to date."""

import json
import multiprocessing
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

Stage = Callable[[], dict[str, Any] | None]
"""Returns its figures, or raises."""

_GRACE_SECONDS = 5


class Stages:
    def __init__(self, seconds: float, output: Path) -> None:
        self._deadline = time.monotonic() + seconds
        self._output = output
        self._stages: dict[str, dict[str, Any]] = {}
        self._results: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["torch"])

    @property
    def failed(self) -> list[str]:
        return [name for name, stage in self._stages.items() if stage["status"] == "failed"]

    @property
    def figures(self) -> dict[str, dict[str, Any]]:
        return {name: stage["figures"] for name, stage in self._stages.items() if "figures" in stage}

    def deadline_for(self, share: float) -> float:
        """The moment when this share of the time that is left has gone."""
        now = time.monotonic()
        return now + min(share, 1) * (self._deadline - now)

    def record(self, key: str, value: object) -> None:
        """The file is written each time, so a run that is cut short leaves what it found."""
        with self._lock:
            self._results[key] = value
            self._output.write_text(json.dumps(self._results, indent=2) + "\n")

    def skip(self, name: str, reason: str) -> None:
        self._finish(name, {"status": "skipped", "reason": reason})

    def run(self, name: str, stage: Stage, deadline: float) -> dict[str, Any]:
        """Returns the stage's figures, or none if it failed."""
        started, result = time.monotonic(), {"reason": "no time was left"}
        if started < deadline:
            with tempfile.TemporaryDirectory() as folder:
                file = Path(folder, "result.json")
                process = self._context.Process(target=_run_and_save, args=(stage, file), name=name)
                process.start()
                process.join(deadline - started)
                result = {"reason": "out of time" if process.is_alive() else f"exit status {process.exitcode}"}
                process.terminate()  # lets it stop a server that it started
                process.join(_GRACE_SECONDS)
                process.kill()
                process.join()
                if file.exists():
                    result = json.loads(file.read_text())
        seconds = round(time.monotonic() - started, 1)
        self._finish(name, {"status": "ok" if "figures" in result else "failed", "seconds": seconds, **result})
        return self.figures.get(name, {})

    def _finish(self, name: str, result: dict[str, Any]) -> None:
        label = "FAILED" if result["status"] == "failed" else result["status"]
        print(f"{label:8}{name}" + (f" ({result['reason']})" if "reason" in result else ""), flush=True)
        with self._lock:
            self._stages = self._stages | {name: result}
        self.record("stages", self._stages)


def _run_and_save(stage: Stage, file: Path) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    result: dict[str, Any]
    try:
        result = {"figures": stage() or {}}
    except Exception as error:
        result = {"reason": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
    file.write_text(json.dumps(result))
