"""Recurrent state, which sums up all of a sequence's tokens so far and cannot be cut back to fewer.

A state lives in a slot. In a step, a sequence reads one slot, and may write the state after any of its tokens to
another. That one mechanism serves for everything, and no state is ever copied:

- A running sequence owns a slot, which it overwrites step after step.
- A state at a block boundary may be saved under that block's hash. A prefix hit, or a preempted sequence, goes on from
  the last saved state among its cached blocks. Saved states are evicted least recently used first.
- Each draft's state gets a slot, and the sequence goes on from that of the last draft that was right.

A saved state is offered for reuse only once its step has been launched, and a slot that a step reads is not given out
again before then. So within a step, no sequence reads a slot that another one writes.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from tokenwire_backend.cache.block_pool import BlockPool
from tokenwire_backend.cache.hashing import block_hash
from tokenwire_backend.cache.listener import CacheListener
from tokenwire_backend.engine.sequence import Sequence

ZEROS = -1  # in place of a slot: the state before the first token
_MAX_WAYPOINTS = 8  # states saved along a prompt, for requests that will share only a part of it


@dataclass(slots=True)
class StatePlan:
    """What a sequence reads and writes in a step."""

    source: int
    targets: dict[int, int]  # from a count of computed tokens to the slot for that state


@dataclass(slots=True)
class _SequenceSlots:
    own: int
    current: int  # has the state after the computed tokens; if it is not `own`, the sequence holds a reference to it
    prompt_end: int  # the last block boundary that a repeat of the prompt could reuse
    waypoint_gap: int
    fork: int  # where it leaves the prefix that it shares with earlier requests
    drafts: list[int] = field(default_factory=list)
    latest_saved: bytes = b""  # past the prompt, only the latest state is kept


class _Saving(NamedTuple):
    sequence: Sequence
    slots: _SequenceSlots
    length: int
    slot: int


class StateSlots:
    def __init__(
        self, num_slots: int, block_size: int, listeners: list[CacheListener], *, prefix_caching: bool
    ) -> None:
        self._listeners = listeners
        self.pool = BlockPool(num_slots)
        self._block_size = block_size
        self._prefix_caching = prefix_caching
        self._running: dict[Sequence, _SequenceSlots] = {}
        self._saving: list[_Saving] = []  # in this step
        self._read: list[int] = []  # slots that are freed after this step

    def blocks_to_last_saved(self, sequence: Sequence, num_blocks: int) -> int:
        """The most of the sequence's first `num_blocks` blocks that end in a saved state."""
        counts = range(num_blocks, 0, -1)
        return next((count for count in counts if self._lookup(sequence, count * self._block_size) is not None), 0)

    def is_being_saved(self, sequence: Sequence, start: int) -> bool:
        """Whether this step saves a state that would spare the sequence some of its shared prefix past `start`."""
        return any(
            start < each.length <= min(sequence.num_shared, len(each.sequence.tokens))
            and self._hash(each.sequence, each.length) == self._hash(sequence, each.length)
            for each in self._saving
        )

    def admit(self, sequence: Sequence, start: int) -> bool:
        """Starts a sequence from the saved state at `start`. Returns False, and changes nothing, if no slot is free."""
        saved = self._lookup(sequence, start) if start else None
        if self.pool.num_free < 1 + (saved is not None and self.pool.is_free(saved)):
            return False
        if saved is not None:
            self.pool.share([saved])
        prompt_end, gap = (len(sequence.tokens) - 1) // self._block_size * self._block_size, self._block_size
        while gap * _MAX_WAYPOINTS < prompt_end:
            gap *= 2
        current = ZEROS if saved is None else saved
        self._running[sequence] = _SequenceSlots(self.pool.allocate(), current, prompt_end, gap, sequence.num_shared)
        return True

    def advance(self, sequence: Sequence, start: int, stop: int) -> StatePlan:
        """Plans the tokens from `start` up to `stop`. States are saved only while there are slots to spare."""
        slots, size = self._running[sequence], self._block_size
        plan = StatePlan(slots.current, {})
        for length in range(start // size * size + size, stop + 1, size):
            if self.pool.num_free and self._is_worth_saving(sequence, slots, length):
                plan.targets[length] = self.pool.allocate()
                self._saving.append(_Saving(sequence, slots, length, plan.targets[length]))
        if stop in plan.targets:
            self.pool.share([plan.targets[stop]])
        self._move(slots, plan.targets.setdefault(stop, slots.own))
        return plan

    def add_drafts(self, sequence: Sequence, plan: StatePlan, count: int) -> None:
        """Extends a plan by `count` drafts, for which there must be free slots."""
        drafts = self._running[sequence].drafts = [self.pool.allocate() for _ in range(count)]
        plan.targets.update(enumerate(drafts, max(plan.targets) + 1))

    def drop_drafts(self, sequence: Sequence, num_rejected: int) -> None:
        """After the sequence's computed count has fallen back over its last drafts."""
        slots = self._running[sequence]
        accepted = slots.drafts[: len(slots.drafts) - num_rejected]
        for length, slot in enumerate(accepted, sequence.num_computed - len(accepted) + 1):
            if length % self._block_size == 0 and self._prefix_caching:
                self.pool.share([slot])
                self._saving.append(_Saving(sequence, slots, length, slot))
        if accepted:
            self.pool.share(accepted[-1:])
            self._move(slots, accepted[-1])
        self.pool.free(slots.drafts)
        slots.drafts = []

    def release(self, sequence: Sequence) -> None:
        slots = self._running.pop(sequence)
        shared = [] if slots.current in (ZEROS, slots.own) else [slots.current]
        self.pool.free([*shared, *slots.drafts, slots.own])
        if slots.latest_saved:
            self._tell_kept(slots.latest_saved)

    def end_step(self) -> None:
        """Once the step has been launched, and the tokens that it took in are known."""
        self.pool.free(self._read)
        for sequence, slots, length, slot in self._saving:
            if length <= len(sequence.tokens):  # otherwise it ended before it got that token
                key = self._hash(sequence, length)
                if length > slots.prompt_end:
                    self.pool.discard(slots.latest_saved)
                    slots.latest_saved = key
                self.pool.register(slot, key)
                if length <= slots.prompt_end or sequence not in self._running:
                    self._tell_kept(key)
            self.pool.free([slot])
        self._read, self._saving = [], []

    def _tell_kept(self, block_hash: bytes) -> None:
        for listener in self._listeners:
            listener.on_state_kept(block_hash)

    def _is_worth_saving(self, sequence: Sequence, slots: _SequenceSlots, length: int) -> bool:
        if not self._prefix_caching or length > slots.prompt_end:
            return self._prefix_caching
        is_landmark = length in (slots.prompt_end, slots.fork) or length % slots.waypoint_gap == 0
        return is_landmark and self._lookup(sequence, length) is None

    def _move(self, slots: _SequenceSlots, slot: int) -> None:
        if slots.current not in (ZEROS, slots.own):
            self._read.append(slots.current)
        slots.current = slot

    def _lookup(self, sequence: Sequence, length: int) -> int | None:
        return self.pool.lookup(self._hash(sequence, length))

    def _hash(self, sequence: Sequence, length: int) -> bytes:
        return block_hash(sequence, length // self._block_size - 1, self._block_size)
