"""The sequences that wait to run: by priority, then by arrival, and with no starvation."""

import math
from bisect import bisect_left, insort
from operator import attrgetter

from tokenwire_backend.engine.sequence import Sequence

MAX_OVERTAKES = 32
"""When this many sequences have started ahead of the oldest one, it goes next, whatever its priority."""

queue_order = attrgetter("priority", "arrival")
_arrival = attrgetter("arrival")


class WaitingQueue:
    def __init__(self) -> None:
        self._by_priority: list[Sequence] = []
        self._by_arrival: list[Sequence] = []
        self._overtakes = 0  # of the oldest sequence

    def __len__(self) -> int:
        return len(self._by_priority)

    def snapshot(self) -> list[Sequence]:
        """A copy, which another thread may take."""
        return self._by_priority.copy()

    def add(self, sequence: Sequence) -> None:
        insort(self._by_priority, sequence, key=queue_order)
        insort(self._by_arrival, sequence, key=_arrival)

    def remove(self, sequence: Sequence) -> None:
        del self._by_priority[bisect_left(self._by_priority, queue_order(sequence), key=queue_order)]
        del self._by_arrival[bisect_left(self._by_arrival, sequence.arrival, key=_arrival)]

    def peek(self) -> Sequence:
        return self._by_priority[0]

    def pop(self) -> Sequence:
        first = self._by_priority[0]
        self._overtakes = 0 if first is self._by_arrival[0] else self._overtakes + 1
        self.remove(first)
        if self._overtakes >= MAX_OVERTAKES:
            oldest = self._by_arrival[0]
            self.remove(oldest)
            oldest.priority = -math.inf  # it keeps this while it runs, so that preemption cannot starve it either
            self.add(oldest)
        return first
