"""Wakes the readers of streams no faster than this process can afford.

A public message costs far more than a token. If every step of a large batch woke every reader, writing
would take all the time, and the backends' messages would queue up unread. So once a round of writes is
over there is a pause in proportion to its size, and tokens that come meanwhile go out merged. With few
streams the pause is shorter than a step, and each token goes out alone.
"""

import asyncio
import time

# About what a message costs, so that writing takes half of the time at most.
_SECONDS_PER_READER = 100e-6
_TIMER_RESOLUTION = 1e-3


class Pacer:
    def __init__(self) -> None:
        self.due: set[asyncio.Event] = set()
        self._last_write = 0.0
        self._round_size = 0
        self._timer: asyncio.TimerHandle | None = None

    def wrote(self) -> None:
        """A reader has passed on all that it had."""
        self._last_write = time.monotonic()

    def release(self) -> None:
        """Sets the events in `due`, now or when the pause is over."""
        if self.due and self._timer is None:
            pause = self._last_write + self._round_size * _SECONDS_PER_READER - time.monotonic()
            if pause < _TIMER_RESOLUTION:
                self._wake()
            else:
                self._timer = asyncio.get_running_loop().call_later(pause, self._wake)

    def _wake(self) -> None:
        self._timer, self._last_write, self._round_size = None, time.monotonic(), len(self.due)
        for event in self.due:
            event.set()
        self.due.clear()
