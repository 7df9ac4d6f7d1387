"""Decides what the next step computes.

There is one rule: under a token budget, each sequence's computed count catches up with its tokens.
Decoding, chunked prefill, prefix hits, preemption, resuming and speculation all follow from it.

Invariants:
- Every plan is run. So a block enters the prefix cache as soon as it is planned, and a burst of requests
  with one prefix computes that prefix once.
- Preemption is settled before any token is planned, and a step that preempts admits nothing.
- Decoding sequences are served first, and every sequence that is part-way through its prompt advances in each step,
  unless it is at an image that must be read whole and does not fit.
- Drafts in flight count as right. If they are not, the chunk that was planned after them moves back.
- A sequence whose next token cannot be sampled yet stays one token behind, and keeps its place.
- Prompts are read one after another, which finishes each soonest. Only a much shorter prompt, or another tenant's,
  starts beside one that needs several steps.
"""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from tokenwire_backend.cache.manager import CacheManager
from tokenwire_backend.cache.states import StatePlan
from tokenwire_backend.engine.adapter_slots import AdapterSlots
from tokenwire_backend.engine.sequence import VOID_DRAFT, Sequence
from tokenwire_backend.engine.stats import EngineStats
from tokenwire_backend.engine.step_budget import StepBudget
from tokenwire_backend.engine.tenants import Account
from tokenwire_backend.engine.waiting_queue import WaitingQueue, priority_order

_MAX_SHARING_PROMPTS = 8  # that are read side by side over several steps
_RESUMED_HEAD_START = 1 << 62  # in arrivals: a sequence that lost its backend has already had its wait

ProposeDrafts = Callable[[list["ScheduledChunk"], list[int]], list[list[int]]]
"""Takes chunks and the most drafts that each may get, and returns the drafts of each."""


@dataclass(slots=True)
class ScheduledChunk:
    """One sequence's part of a step: the positions from `start` up to `stop`."""

    sequence: Sequence
    start: int
    stop: int
    samples: bool  # the chunk reaches the sequence's last token, so a token is sampled there and after each draft
    drafts: tuple[int, ...] = ()  # speculative tokens, which fill the chunk's last positions
    hidden_positions: range = range(0)  # prompt positions whose hidden states are needed
    states: StatePlan | None = None  # for a model with recurrent state
    assumed: tuple[int, ...] = ()  # for drafts that were made ahead: the tokens that the step in flight should give

    def void_drafts(self, keep: int = 0) -> None:
        """For a chunk that has been launched, so its drafts keep their rows."""
        self.drafts = self.drafts[:keep] + (VOID_DRAFT,) * (len(self.drafts) - keep)


class Scheduler:
    def __init__(
        self,
        cache: CacheManager,
        stats: EngineStats,
        *,
        max_num_seqs: int,
        max_num_tokens: int,
        attention_break_even: float = math.inf,
        num_adapter_slots: int = 0,
        spare_tokens: int = 0,
    ) -> None:
        self.cache = cache
        self.waiting = WaitingQueue()
        self.adapter_slots = AdapterSlots(num_adapter_slots, self.waiting, turn_size=max_num_seqs)
        self.running: dict[int, Sequence] = {}  # by id, in order of admission
        self.tenants = Account()
        self._stats = stats
        self._max_num_tokens = max_num_tokens
        self._spare_tokens = spare_tokens
        self._attention_break_even = attention_break_even
        self._free_rows = list(reversed(range(max_num_seqs)))  # of the device's block table
        self._arrivals = itertools.count()

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals) - _RESUMED_HEAD_START * sequence.request.lost_backend
        sequence.account = self.tenants.open(sequence.request.tenant)
        (self.adapter_slots if sequence.adapter else self.waiting).add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.id in self.running:
            self._release(sequence)
        elif not self.adapter_slots.is_parked(sequence):
            self.waiting.remove(sequence)
        if sequence.adapter:
            self.adapter_slots.remove(sequence)
        sequence.account.close()

    def schedule(self, *, admit: bool = True) -> list[ScheduledChunk]:
        admit = not self._reserve_or_preempt() and admit
        decoding, prefilling = [], []
        for sequence in self.running.values():
            if len(sequence.tokens) - sequence.num_computed > 1:
                prefilling.append(sequence)
            else:
                decoding.append(sequence)
        plan, num_decoding = self._decode(decoding)
        budget = StepBudget(self._max_num_tokens, num_decoding, self._attention_break_even, self._spare_tokens)
        if prefilling or self.waiting:
            budget.limit_bulk(decoding)
        if admit and any(_tokens_left(each) > budget.allowance(each, each.num_computed) for each in prefilling):
            plan += self._start_beside(prefilling, budget)
        prefilling.sort(key=_tokens_left)  # what a short one leaves of its part goes to the others
        for done, sequence in enumerate(prefilling):
            plan += self._prefill(sequence, budget, sharers=len(prefilling) - done)

        part_way = any(chunk.stop < len(chunk.sequence.tokens) for chunk in plan[len(plan) - len(prefilling) :])
        while admit and not part_way and budget.tokens and self.waiting and self._free_rows:
            sequence = self.waiting.peek()
            if not self._admit(sequence, self._match(sequence)):
                break
            plan += self._prefill(sequence, budget)
            part_way = _tokens_left(sequence) > 1  # one token is left while a mask is awaited
        return plan

    def add_drafts(self, plan: list[ScheduledChunk], propose: ProposeDrafts) -> None:
        """Spends the plan's leftover budget on drafts, so that speculation never delays or preempts other work."""
        budget = self._max_num_tokens - sum(chunk.stop - chunk.start for chunk in plan)
        chunks = [chunk for chunk in plan if chunk.samples and chunk.stop + 1 < chunk.sequence.max_len]
        if budget <= 0 or not chunks:
            return
        limits = [min(budget, chunk.sequence.max_len - chunk.stop - 1) for chunk in chunks]
        for chunk, proposal in zip(chunks, propose(chunks, limits), strict=True):
            drafts = tuple(proposal[:budget])
            if drafts and self.cache.reserve_drafts(chunk.sequence, len(drafts), chunk.states):
                chunk.drafts = drafts
                chunk.stop = chunk.sequence.num_computed = chunk.stop + len(drafts)
                budget -= len(drafts)

    def _decode(self, sequences: list[Sequence]) -> tuple[list[ScheduledChunk], int]:
        """The chunks of sequences that are at most one token behind, and how many tokens of the budget they take."""
        plan = [chunk for sequence in sequences if (chunk := self._next_chunk(sequence, 1))]
        return plan, len(plan)

    def _reserve_or_preempt(self) -> bool:
        """Reserves a slot for each running sequence's next token. Returns True if that took a preemption."""
        full = [each for each in self.running.values() if each.num_computed == each.num_reserved]
        num_running = len(self.running)
        for sequence in full:
            if sequence.num_computed + 1 >= sequence.max_len:
                continue  # its last token is being sampled, and needs no slot
            while sequence.id in self.running and not self.cache.reserve(sequence, sequence.num_computed + 1):
                victim = max(self.running.values(), key=priority_order)
                self._release(victim)
                self.waiting.add(victim)
                self._stats.preemptions += 1
        return len(self.running) < num_running

    def _start_beside(self, prefilling: list[Sequence], budget: StepBudget) -> list[ScheduledChunk]:
        """Starts waiting sequences while long prompts are being read, with up to half of the budget."""
        chunks: list[ScheduledChunk] = []
        others, kept = list(prefilling), max(budget.tokens // 2, len(prefilling))
        budget.tokens -= kept
        while budget.tokens and self._free_rows and (sequence := self._admit_beside(others, budget)):
            too_long = _tokens_left(sequence) > budget.allowance(sequence, sequence.num_computed)
            chunks += self._prefill(sequence, budget, sharers=2 if too_long else 1)
            if too_long:
                others.append(sequence)
        budget.tokens += kept
        return chunks

    def _admit_beside(self, others: list[Sequence], budget: StepBudget) -> Sequence | None:
        for sequence in self.waiting.front(_MAX_SHARING_PROMPTS):
            hits = self._match(sequence)
            if any(self.cache.is_next_block_of(other, sequence) for other in others):
                continue  # it waits for that prefix, and does not compute it a second time
            position = self.cache.num_tokens(hits)
            left = len(sequence.tokens) - position
            may_share = len(others) < _MAX_SHARING_PROMPTS and all(
                sequence.account is not other.account
                or sequence.priority < other.priority
                or 2 * left < _tokens_left(other)
                for other in others
            )
            if (may_share or left <= budget.allowance(sequence, position)) and self._admit(sequence, hits):
                return sequence
        return None

    def _match(self, sequence: Sequence) -> list[int]:
        return self.cache.match(sequence, sequence.max_reusable)

    def _admit(self, sequence: Sequence, hits: list[int]) -> bool:
        if not self.cache.reserve(sequence, len(sequence.tokens), hits):
            return False
        self.waiting.remove(sequence, starts=True)
        self.running[sequence.id] = sequence
        sequence.table_row, sequence.table_len = self._free_rows.pop(), 0
        if not sequence.started:
            self._record_start(sequence)
        return True

    def _prefill(self, sequence: Sequence, budget: StepBudget, sharers: int = 1) -> list[ScheduledChunk]:
        start = sequence.num_computed
        tokens = min(budget.allowance(sequence, start, sharers), _tokens_left(sequence))
        budget.spend(sequence, start, tokens)
        if tokens and sequence.images and (run := sequence.images.whole_run(start + tokens)):
            tokens = budget.stop_for(run, start, start + tokens) - start
        chunk = self._next_chunk(sequence, tokens) if tokens else None
        return [chunk] if chunk else []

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
            length += 1 + len(sequence.in_flight_drafts)
            if length >= sequence.max_len:
                return None
        start = sequence.num_computed
        stop = start + budget
        if stop < length:
            self._stats.partial_chunks += 1
        else:
            stop = length
            if sequence.processors and length < sequence.max_len and not sequence.can_sample():
                stop -= 1
                if stop == start:
                    return None
        sequence.num_computed = stop
        chunk = ScheduledChunk(sequence, start, stop, stop == length < sequence.max_len)
        if needed := sequence.hidden_positions:
            chunk.hidden_positions = range(needed.start, min(stop, needed.stop))
            sequence.hidden_positions = needed[len(chunk.hidden_positions) :]
        if self.cache.states:
            chunk.states = self.cache.states.advance(sequence, start, stop)
        sequence.account.charge(stop - start)
        if stop - sequence.num_committed >= self.cache.block_size:
            self.cache.commit(sequence)
        return chunk

    def _release(self, sequence: Sequence) -> None:
        del self.running[sequence.id]
        self._free_rows.append(sequence.table_row)
        self.cache.release(sequence)


def _tokens_left(sequence: Sequence) -> int:
    """How far the sequence's computed count is behind its tokens, one in flight included."""
    return len(sequence.tokens) + (sequence.in_flight_row is not None) - sequence.num_computed
