"""Decides what the next step computes.

There is one rule: under a token budget, each sequence's computed count catches up with its tokens.
Decoding, chunked prefill, prefix hits, preemption, resuming and speculation all follow from it.

Invariants:
- Every plan is run. So a block enters the prefix cache as soon as it is planned, and a burst of requests
  with one prefix computes that prefix once.
- Preemption is settled before any token is planned, and a step that preempts admits nothing.
- A sequence is admitted only when budget is left over, so at most one is part-way through its prompt.
  That one is the last in `running`, and decoding never waits for it.
"""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

from tokenwire_backend.cache.manager import CacheManager
from tokenwire_backend.engine.sequence import Sequence
from tokenwire_backend.engine.stats import EngineStats
from tokenwire_backend.engine.waiting_queue import WaitingQueue, queue_order

ProposeDrafts = Callable[[list[Sequence], list[int]], list[list[int]]]
"""Takes sequences and the most drafts that each may get, and returns the drafts of each."""


@dataclass(slots=True)
class ScheduledChunk:
    """One sequence's part of a step: the positions from `start` up to `stop`."""

    sequence: Sequence
    start: int
    stop: int
    samples: bool  # the chunk reaches the sequence's last token, so a token is sampled there and after each draft
    drafts: tuple[int, ...] = ()  # speculative tokens, which fill the chunk's last positions
    hidden_positions: range = range(0)  # prompt positions whose hidden states are needed


class Scheduler:
    def __init__(self, cache: CacheManager, stats: EngineStats, *, max_num_seqs: int, max_num_tokens: int) -> None:
        self.cache = cache
        self.waiting = WaitingQueue()
        self.running: dict[int, Sequence] = {}  # by id, in order of admission
        self._stats = stats
        self._max_num_tokens = max_num_tokens
        self._free_rows = list(reversed(range(max_num_seqs)))  # of the device's block table
        self._arrivals = itertools.count()

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.id in self.running:
            self._release(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self, *, admit: bool = True) -> list[ScheduledChunk]:
        preempted = self._reserve_or_preempt()
        plan = []
        budget = self._max_num_tokens
        for sequence in self.running.values():
            if budget and (chunk := self._next_chunk(sequence, budget)):
                plan.append(chunk)
                budget -= chunk.stop - chunk.start
        while admit and not preempted and budget and (admitted := self._admit()):
            if chunk := self._next_chunk(admitted, budget):
                plan.append(chunk)
                budget -= chunk.stop - chunk.start
        return plan

    def add_drafts(self, plan: list[ScheduledChunk], propose: ProposeDrafts) -> None:
        """Spends the plan's leftover budget on drafts, so that speculation never delays or preempts other work."""
        budget = self._max_num_tokens - sum(chunk.stop - chunk.start for chunk in plan)
        chunks = [chunk for chunk in plan if chunk.samples and chunk.stop + 1 < chunk.sequence.max_len]
        if not budget or not chunks:
            return
        limits = [min(budget, chunk.sequence.max_len - chunk.stop - 1) for chunk in chunks]
        for chunk, proposal in zip(chunks, propose([chunk.sequence for chunk in chunks], limits), strict=True):
            drafts = tuple(proposal[:budget])
            if drafts and self.cache.reserve(chunk.sequence, chunk.stop + len(drafts)):
                chunk.drafts = drafts
                chunk.stop = chunk.sequence.num_computed = chunk.stop + len(drafts)
                budget -= len(drafts)

    def _reserve_or_preempt(self) -> bool:
        """Reserves a slot for each running sequence's next token. Returns True if that took a preemption."""
        full = [each for each in self.running.values() if each.num_computed == each.num_reserved]
        num_running = len(self.running)
        for sequence in full:
            if sequence.num_computed + 1 >= sequence.max_len:
                continue  # its last token is being sampled, and needs no slot
            while sequence.id in self.running and not self.cache.reserve(sequence, sequence.num_computed + 1):
                victim = max(self.running.values(), key=queue_order)
                self._release(victim)
                self.waiting.add(victim)
                self._stats.preemptions += 1
        return len(self.running) < num_running

    def _admit(self) -> Sequence | None:
        if not self.waiting or not self._free_rows:
            return None
        sequence = self.waiting.peek()
        # A cached token yields no hidden state, so a hit stops before the first token whose state is needed.
        reusable = sequence.hidden_positions.start if sequence.hidden_positions else len(sequence.tokens) - 1
        if not self.cache.reserve(sequence, len(sequence.tokens), self.cache.match(sequence, reusable)):
            return None
        self.running[sequence.id] = self.waiting.pop()
        sequence.table_row, sequence.table_len = self._free_rows.pop(), 0
        if not sequence.started:
            self._record_start(sequence)
        return sequence

    def _record_start(self, sequence: Sequence) -> None:
        sequence.started = True
        output = sequence.next_output()
        output.cached_tokens = min(sequence.num_computed, sequence.prompt_len)
        output.queue_seconds = time.monotonic() - sequence.created
        self._stats.prompt_tokens += sequence.prompt_len
        self._stats.prefix_cache_queries += len(sequence.tokens)
        self._stats.prefix_cache_hits += sequence.num_computed

    def _next_chunk(self, sequence: Sequence, budget: int) -> ScheduledChunk | None:
        length = len(sequence.tokens)
        if sequence.in_flight_row is not None:
            length += 1
            if length >= sequence.max_len:
                return None
        start = sequence.num_computed
        stop = start + budget
        if stop < length:
            self._stats.partial_chunks += 1
        else:
            stop = length
        sequence.num_computed = stop
        chunk = ScheduledChunk(sequence, start, stop, stop == length < sequence.max_len)
        if needed := sequence.hidden_positions:
            chunk.hidden_positions = range(needed.start, min(stop, needed.stop))
            sequence.hidden_positions = needed[len(chunk.hidden_positions) :]
        self.cache.commit(sequence)
        return chunk

    def _release(self, sequence: Sequence) -> None:
        del self.running[sequence.id]
        self._free_rows.append(sequence.table_row)
        self.cache.release(sequence)
