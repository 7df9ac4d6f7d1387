"""The sequences that wait to run: by priority, then by their tenants' fair shares, then by arrival. None starves."""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from tokenwire_backend.engine.sequence import Sequence
from tokenwire_backend.engine.tenants import Account

MAX_OVERTAKES = 32
"""When this many sequences have started ahead of the oldest one, it goes next, whatever its priority."""

priority_order = attrgetter("priority", "arrival")


class _SortedSequences(list[Sequence]):
    def __init__(self, key: Callable[[Sequence], Any]) -> None:
        self._key = key

    def add(self, sequence: Sequence) -> None:
        insort(self, sequence, key=self._key)

    def discard(self, sequence: Sequence) -> None:
        del self[bisect_left(self, self._key(sequence), key=self._key)]


class _UserQueue:
    def __init__(self, account: Account) -> None:
        self.accounts = account.path()
        self.in_order = _SortedSequences(priority_order)
        self.shortest_first = _SortedSequences(attrgetter("priority", "prompt_len", "arrival"))

    def turn(self) -> tuple[float, int, int, int]:
        """The user whose turn is lowest goes next."""
        (key, user), first = self.accounts, self.in_order[0]
        return first.priority, key.served, user.served, first.arrival


class WaitingQueue:
    def __init__(self) -> None:
        self._users: dict[Account, _UserQueue] = {}
        self._oldest_first = _SortedSequences(attrgetter("arrival"))
        self._overtakes = 0  # of the oldest sequence

    def __len__(self) -> int:
        return len(self._oldest_first)

    def snapshot(self) -> list[Sequence]:
        """A copy, which another thread may take."""
        return self._oldest_first.copy()

    def add(self, sequence: Sequence) -> None:
        sequence.account.start_waiting()
        self._insert(sequence)

    def remove(self, sequence: Sequence, *, starts: bool = False) -> None:
        """Takes out a sequence that `starts` to run, or that was cancelled."""
        sequence.account.stop_waiting(picked=starts)
        self._overtakes = 0 if sequence is self._oldest_first[0] else self._overtakes + starts
        self._delete(sequence)
        if self._overtakes == MAX_OVERTAKES:
            oldest = self._oldest_first[0]
            self._delete(oldest)
            oldest.priority = -math.inf  # it keeps this while it runs, so that preemption cannot starve it either
            self._insert(oldest)

    def peek(self) -> Sequence:
        return min(self._users.values(), key=_UserQueue.turn).in_order[0]

    def front(self, num_users: int) -> list[Sequence]:
        """The first and the shortest sequence of each of the users whose turn comes next."""
        users = heapq.nsmallest(num_users, self._users.values(), key=_UserQueue.turn)
        return list(dict.fromkeys(each for user in users for each in (user.in_order[0], user.shortest_first[0])))

    def _insert(self, sequence: Sequence) -> None:
        user = self._users.get(sequence.account) or self._users.setdefault(
            sequence.account, _UserQueue(sequence.account)
        )
        for order in (self._oldest_first, user.in_order, user.shortest_first):
            order.add(sequence)

    def _delete(self, sequence: Sequence) -> None:
        user = self._users[sequence.account]
        for order in (self._oldest_first, user.in_order, user.shortest_first):
            order.discard(sequence)
        if not user.in_order:
            del self._users[sequence.account]
