"""Wakes the readers of streams no faster than this process can afford.

Writing a message to a client costs far more than receiving a token. If every step of a large batch woke every reader,
writing would take all the time, and the backends' messages would queue up unread. So each round of writes is followed
by a pause of the same length, and the tokens that arrive meanwhile are merged into one message. With few streams the
pause is shorter than a step, so each token is still sent alone.
"""

import asyncio
import time

# Bounds on a pause, for each reader in the round. A slow client can make a round look longer than it was.
_SHORTEST, _LONGEST = 100e-6, 1e-3
_TIMER_RESOLUTION = 1e-3


class StreamPacer:
    def __init__(self) -> None:
        self.due: set[asyncio.Event] = set()
        self._began = self._ended = 0.0
        self._readers = self._writing = 0
        self._timer: asyncio.TimerHandle | None = None

    def wrote(self) -> None:
        """A reader has sent its message, and is back for the next."""
        if self._writing:
            self._writing -= 1
            self._ended = time.monotonic()

    def release(self) -> None:
        """Sets the events in `due`, now or when the pause is over."""
        if self.due and self._timer is None:
            pause = min(max(self._ended - self._began, self._readers * _SHORTEST), self._readers * _LONGEST)
            left = self._ended + pause - time.monotonic()
            if left < _TIMER_RESOLUTION:
                self._wake()
            else:
                self._timer = asyncio.get_running_loop().call_later(left, self._wake)

    def _wake(self) -> None:
        waiting = [event for event in self.due if not event.is_set()]
        self.due.clear()
        self._timer = None
        self._began = self._ended = time.monotonic()
        self._readers = self._writing = len(waiting)
        for event in waiting:
            event.set()
