"""Decides what the next step computes.

There is one rule: under a token budget, each sequence's computed count catches up with its tokens.
Decoding, chunked prefill, prefix hits, preemption, resuming and speculation are all that rule.

Invariants:
- A plan is always run. So its blocks enter the prefix cache as it is made, and a burst of requests
  with one prefix computes it once.
- Preemption is settled before any token is planned, and a step that preempts admits nothing.
- A sequence is admitted only with budget left over, so at most one is part-way through its prompt.
  It is the last of `running`, and decoding never waits for it.
"""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

from tokenwire_backend.blocks import BlockPool
from tokenwire_backend.sequence import Sequence
from tokenwire_backend.stats import Stats
from tokenwire_backend.waiting import WaitingQueue, rank


@dataclass(slots=True)
class Chunk:
    """One sequence's part of a step: the positions from `start` up to `stop`."""

    sequence: Sequence
    start: int
    stop: int
    samples: bool  # it catches up, so its last known position, and each draft, yields a token
    drafts: tuple[int, ...] = ()  # guesses, which take the last positions
    reads: range = range(0)  # prompt positions whose hidden states are wanted


class Scheduler:
    def __init__(self, pool: BlockPool, stats: Stats, *, max_num_seqs: int, max_num_tokens: int) -> None:
        self.pool = pool
        self.waiting = WaitingQueue()
        self.running: dict[int, Sequence] = {}  # by id, in order of admission
        self._stats = stats
        self._max_num_tokens = max_num_tokens
        self._free_rows = list(reversed(range(max_num_seqs)))
        self._arrivals = itertools.count()

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.id in self.running:
            self._evict(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self, *, admit: bool = True) -> list[Chunk]:
        preempted = self._make_room()
        plan = []
        budget = self._max_num_tokens
        for sequence in self.running.values():
            if budget and (chunk := self._advance(sequence, budget)):
                plan.append(chunk)
                budget -= chunk.stop - chunk.start
        while admit and not preempted and budget and (admitted := self._admit()):
            if chunk := self._advance(admitted, budget):
                plan.append(chunk)
                budget -= chunk.stop - chunk.start
        return plan

    def add_drafts(self, plan: list[Chunk], propose: Callable[[Sequence, int], list[int]]) -> None:
        """Spends what a plan left over on guesses, so that they never delay or preempt real work."""
        budget = self._max_num_tokens - sum(chunk.stop - chunk.start for chunk in plan)
        for chunk in plan:
            sequence = chunk.sequence
            limit = min(budget, sequence.max_len - chunk.stop - 1)
            if not chunk.samples or limit <= 0:
                continue
            drafts = propose(sequence, limit)
            if drafts and self.pool.grow(sequence, chunk.stop + len(drafts)):
                chunk.drafts = tuple(drafts)
                chunk.stop = sequence.computed = chunk.stop + len(drafts)
                budget -= len(drafts)

    def _make_room(self) -> bool:
        """Finds a slot for every running sequence's next token, preempting the lowest ranks. True if it did."""
        size = self.pool.block_size
        full = [each for each in self.running.values() if each.computed == len(each.blocks) * size]
        before = len(self.running)
        for sequence in full:
            if sequence.computed + 1 >= sequence.max_len:
                continue  # its last token is being sampled, and needs no slot
            while sequence.id in self.running and not self.pool.grow(sequence, sequence.computed + 1):
                victim = max(self.running.values(), key=rank)
                self._evict(victim)
                self.waiting.add(victim)
                self._stats.preemptions += 1
        return len(self.running) < before

    def _admit(self) -> Sequence | None:
        if not self.waiting or not self._free_rows:
            return None
        sequence = self.waiting.peek()
        # A hit stops short of the last token, and of any other whose hidden state is wanted.
        reusable = sequence.unread.start if sequence.unread else len(sequence.tokens) - 1
        if not self.pool.place(sequence, reusable):
            return None
        self.running[sequence.id] = self.waiting.pop()
        sequence.table_row, sequence.table_len = self._free_rows.pop(), 0
        if not sequence.started:
            sequence.started = True
            news = sequence.news()
            news.cached_tokens = min(sequence.computed, sequence.prompt_len)
            news.queue_seconds = time.monotonic() - sequence.created
            self._stats.prompt_tokens += sequence.prompt_len
            self._stats.prefix_cache_queries += len(sequence.tokens)
            self._stats.prefix_cache_hits += sequence.computed
        return sequence

    def _advance(self, sequence: Sequence, budget: int) -> Chunk | None:
        length = len(sequence.tokens)
        if sequence.unknown_row is not None:
            length += 1
            if length >= sequence.max_len:
                return None
        start = sequence.computed
        stop = start + budget
        if stop < length:
            self._stats.partial_chunks += 1
        else:
            stop = length
        sequence.computed = stop
        chunk = Chunk(sequence, start, stop, stop == length < sequence.max_len)
        if unread := sequence.unread:
            chunk.reads = range(unread.start, min(stop, unread.stop))
            sequence.unread = unread[len(chunk.reads) :]
        if stop // self.pool.block_size > sequence.published:
            self.pool.publish(sequence)
        return chunk

    def _evict(self, sequence: Sequence) -> None:
        del self.running[sequence.id]
        self._free_rows.append(sequence.table_row)
        self.pool.release(sequence)
