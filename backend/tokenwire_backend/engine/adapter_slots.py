"""Which adapter is in which slot of the device. It stands in front of the waiting queue.

A sequence enters the queue only once its adapter has a slot, and holds that slot until it ends. Until then it is parked
here, where it delays no other sequence. While adapters wait, as many slots are closing: they take no more sequences,
and go to the adapter that has waited longest as soon as they are empty.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

from tokenwire_backend.engine.sequence import Sequence
from tokenwire_backend.engine.waiting_queue import WaitingQueue

if TYPE_CHECKING:
    from tokenwire_backend.weights.loaded_adapter import LoadedAdapter


@dataclass(eq=False)
class _Slot:
    index: int
    digest: str = ""
    holders: dict[int, Sequence] = field(default_factory=dict)  # by id, oldest first
    closing: bool = False


class AdapterSlots:
    def __init__(self, num_slots: int, queue: WaitingQueue, turn_size: int) -> None:
        """A closing slot keeps at least `turn_size` of its sequences, so that a turn fills a batch."""
        self.num_slots = num_slots
        self._queue = queue
        self._turn_size = turn_size
        self._slots = [_Slot(index) for index in range(num_slots)]  # least recently used first
        self._resident: dict[str, _Slot] = {}  # by digest
        self._parked: dict[str, dict[int, Sequence]] = {}  # by digest, longest waiting first
        self._unwritten: dict[int, LoadedAdapter] = {}

    def resident(self) -> list[str]:
        """The digests of the adapters in the slots. Any thread may ask."""
        return list(self._resident)

    def parked(self) -> list[Sequence]:
        """A copy, which another thread may take."""
        return [sequence for by_id in list(self._parked.values()) for sequence in list(by_id.values())]

    def is_parked(self, sequence: Sequence) -> bool:
        return sequence.id in self._parked.get(sequence.adapter_digest, ())

    def add(self, sequence: Sequence) -> None:
        self._park(sequence)
        self._assign()

    def remove(self, sequence: Sequence) -> None:
        digest = sequence.adapter_digest
        if not self.is_parked(sequence):
            del self._resident[digest].holders[sequence.id]
        else:
            del self._parked[digest][sequence.id]
            if not self._parked[digest]:
                del self._parked[digest]
        self._assign()

    def take_unwritten(self) -> dict[int, LoadedAdapter]:
        """By slot, the adapters that must be written to the device before the next step."""
        unwritten, self._unwritten = self._unwritten, {}
        return unwritten

    def forget_contents(self) -> None:
        """Makes each adapter be written again when it is next used. No sequence may hold a slot."""
        self._resident.clear()
        for slot in self._slots:
            slot.digest = ""

    def _park(self, sequence: Sequence) -> None:
        self._parked.setdefault(sequence.adapter_digest, {})[sequence.id] = sequence

    def _assign(self) -> None:
        while (digest := next(self._without_slot(), None)) and (slot := self._empty_slot()):
            self._resident.pop(slot.digest, None)
            self._resident[digest], slot.digest = slot, digest
            adapter = next(iter(self._parked[digest].values())).adapter
            assert adapter is not None
            self._unwritten[slot.index] = adapter
            self._open(slot)
        num_closing = sum(1 for _ in self._without_slot())
        for rank, slot in enumerate(sorted(self._slots, key=lambda slot: (not slot.closing, len(slot.holders)))):
            if rank >= num_closing:
                self._open(slot)
            elif not slot.closing:
                self._close(slot)

    def _without_slot(self) -> Iterator[str]:
        return (digest for digest in self._parked if digest not in self._resident)

    def _empty_slot(self) -> _Slot | None:
        return next((slot for slot in self._slots if not slot.holders), None)

    def _open(self, slot: _Slot) -> None:
        slot.closing = False
        if sequences := self._parked.pop(slot.digest, None):
            slot.holders |= sequences
            for sequence in sequences.values():
                sequence.adapter_slot = slot.index
                self._queue.add(sequence)
            self._slots.remove(slot)
            self._slots.append(slot)

    def _close(self, slot: _Slot) -> None:
        slot.closing = True
        for sequence in list(islice(slot.holders.values(), self._turn_size, None)):
            if not sequence.started:
                del slot.holders[sequence.id]
                self._queue.remove(sequence)
                self._park(sequence)
