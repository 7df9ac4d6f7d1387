"""Finds the request that crashes backends, and spares the others.

When a backend is lost, any of its requests may be the cause. So each resumes on probation, and a backend takes one
such request at a time. A request that produces output is cleared, and the next takes its turn. If the backend fails
first, that request has met two crashes at the same point, and is the culprit.
"""

import asyncio
import contextlib
import time

_MAX_WAIT_SECONDS = 10.0  # for a turn; after that the request resumes beside the others on probation
# The last outputs before a crash may never have arrived, so a request must get clearly past that point.
_CLEARING_OUTPUTS = 3
_CLEARING_SECONDS = 0.05


class ProbationQueue:
    """One backend's turns."""

    def __init__(self) -> None:
        self.num_waiting = 0
        self.current: set[Probation] = set()
        self._turn = asyncio.Lock()
        self._holder: Probation | None = None

    async def enter(self) -> "Probation":
        probation = Probation(self)
        self.num_waiting += 1
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_MAX_WAIT_SECONDS):
                    await self._turn.acquire()
                self._holder = probation
        finally:
            self.num_waiting -= 1
        self.current.add(probation)
        for each in self.current:
            each.alone = len(self.current) == 1
        return probation

    def leave(self, probation: "Probation") -> None:
        self.current.discard(probation)
        if self._holder is probation:
            self._holder = None
            self._turn.release()


class Probation:
    def __init__(self, queue: ProbationQueue) -> None:
        self.alone = True
        """No other request has been on probation on this backend at the same time."""
        self._queue = queue
        self._outputs = 0.0
        self._first_output = 0.0

    def clears(self, num_sequences: int) -> bool:
        """Counts an output of one of the request's sequences. True once there have been enough."""
        now = time.monotonic()
        self._first_output = self._first_output or now
        self._outputs += 1 / num_sequences
        return self._outputs >= _CLEARING_OUTPUTS and now - self._first_output >= _CLEARING_SECONDS

    def end(self) -> None:
        self._queue.leave(self)
