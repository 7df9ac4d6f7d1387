"""Runs the checks of finished outputs in other processes, which start when first needed and end with this one.

A check goes to the quick process first. One that runs out of time there starts again in the slow one, so that costly
checks wait for each other and not in front of ordinary ones.
"""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

from tokenwire._common.children import Child
from tokenwire.errors import ErrorCode, RequestError
from tokenwire_frontend.output.schema_check import SchemaCheck, Verdict

_QUICK_SECONDS = 0.05
_SLOW_SECONDS = 2.0


class ValidatorPool:
    def __init__(self) -> None:
        self._processes = (_ValidatorProcess(_QUICK_SECONDS), _ValidatorProcess(_SLOW_SECONDS))

    def warm_up(self) -> None:
        """Starts the quick process, so that it is ready by the time an output is."""
        self._processes[0].start()

    def close(self) -> None:
        for process in self._processes:
            process.close()

    async def require_fit(self, check: SchemaCheck, output: str) -> None:
        for process in self._processes:
            verdict = await process.judge(check.schema, output)
            if not verdict.out_of_time:
                break
        if verdict.fault:
            message = f"the output failed its check against {check.title}: {verdict.fault}"
            raise RequestError(message, field=check.field, code=ErrorCode.FAILED)


class _ValidatorProcess:
    """Only its one thread touches the child."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._thread = ThreadPoolExecutor(1, "validator")
        self._child: Child | None = None

    def start(self) -> None:
        if self._child is None:
            self._thread.submit(self._running_child)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        if self._child:
            self._child.stop()

    async def judge(self, schema: str, output: str) -> Verdict:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._judge, schema, output)

    def _running_child(self) -> Child:
        if self._child is None or self._child.process.poll() is not None:
            self._child = Child("tokenwire_frontend.output.validator", {"seconds": self._seconds}, capture_stdout=True)
        return self._child

    def _judge(self, schema: str, output: str) -> Verdict:
        answer = self._running_child().ask([schema, output])
        return Verdict(*json.loads(answer)) if answer else Verdict("the process that checks it was lost")
