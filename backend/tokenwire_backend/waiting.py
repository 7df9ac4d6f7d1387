"""The queue: by priority, then by arrival, but no sequence is passed over for ever."""

import math
from bisect import bisect_left, insort
from operator import attrgetter

from tokenwire_backend.sequence import Sequence

PATIENCE = 32
"""After this many sequences have overtaken the oldest, it goes next and outranks every priority."""

rank = attrgetter("priority", "arrival")
_age = attrgetter("arrival")


class WaitingQueue:
    def __init__(self) -> None:
        self._by_rank: list[Sequence] = []
        self._by_age: list[Sequence] = []
        self._overtaken = 0

    def __len__(self) -> int:
        return len(self._by_rank)

    def add(self, sequence: Sequence) -> None:
        insort(self._by_rank, sequence, key=rank)
        insort(self._by_age, sequence, key=_age)

    def remove(self, sequence: Sequence) -> None:
        del self._by_rank[bisect_left(self._by_rank, rank(sequence), key=rank)]
        del self._by_age[bisect_left(self._by_age, sequence.arrival, key=_age)]

    def peek(self) -> Sequence:
        return self._by_rank[0]

    def pop(self) -> Sequence:
        first = self._by_rank[0]
        self._overtaken = 0 if first is self._by_age[0] else self._overtaken + 1
        self.remove(first)
        if self._overtaken >= PATIENCE:
            oldest = self._by_age[0]
            self.remove(oldest)
            oldest.priority = -math.inf  # for good, or preemption could starve it instead
            self.add(oldest)
        return first
