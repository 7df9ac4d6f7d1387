"""Asks a proposer for drafts, and verifies them.

A draft is accepted only if it equals the token that was sampled at its position. So a proposer can change
the speed, but never the output.

When steps overlap, a proposer drafts ahead: it takes the drafts in flight to be right, and guesses the token that is
being sampled after them too. If that step turns out otherwise, the new drafts are void, and cost only their rows.
"""

import time
from collections import deque
from dataclasses import dataclass
from itertools import takewhile
from typing import Protocol, runtime_checkable

from tokenwire_backend.engine.scheduler import ScheduledChunk
from tokenwire_backend.engine.sequence import Sequence, live_drafts
from tokenwire_backend.engine.stats import EngineStats
from tokenwire_backend.speculation.throttle import Candidate, LookupThrottle, StepRecord, Throttle


class Proposer(Protocol):
    """Drafts for a whole batch at once. What it knows about a sequence goes in `Sequence.proposer_state`."""

    drafts_ahead: bool
    """Whether it may be given sequences that have a token in flight."""

    def propose(self, sequences: list[Sequence], limits: list[int]) -> list[list[int]]:
        """For each sequence, tokens that may come after its own and its live drafts in flight, up to its limit."""

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """Learns how many of the sequence's last drafts were right."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has ended."""


@runtime_checkable
class CatchingUp(Protocol):
    """A proposer that must read a sequence's tokens before it can draft for it."""

    tokens_caught_up: int
    """Since it started."""

    def backlog(self, sequence: Sequence) -> int | None:
        """How many it has yet to read. None if it cannot draft for the sequence."""


@dataclass
class _Step:
    started: float
    record: StepRecord
    wants_drafts: bool = True
    limit: int | None = None  # of drafts for a sequence
    chosen: set[Sequence] | None = None  # if only some get drafts


class Speculator:
    def __init__(self, proposer: Proposer, stats: EngineStats, throttle: Throttle | None = None) -> None:
        """The default throttle suits a proposer that needs no catching up."""
        self.proposer = proposer
        self.throttle: Throttle | None = throttle or LookupThrottle()
        """If it is set to None, the proposer alone decides how many tokens to draft."""
        self._reader = proposer if isinstance(proposer, CatchingUp) else None
        self._stats = stats
        self._steps: deque[_Step] = deque()  # those not yet committed, oldest first
        self._last_commit = 0.0

    def start_step(self, plan: list[ScheduledChunk]) -> None:
        started, rows = time.perf_counter(), sum(chunk.stop - chunk.start for chunk in plan)
        step = _Step(started, StepRecord(rows if rows == len(plan) else 0, rows))
        if self.throttle:
            step.limit, chosen = self.throttle.grant(step.record.batch_size, lambda: list(map(self._candidate, plan)))
            step.wants_drafts = step.limit != 0
            step.chosen = None if chosen is None else {plan[index].sequence for index in chosen}
        if self._steps and not self.proposer.drafts_ahead:
            step.limit = 0
        step.record.proposer_seconds = time.perf_counter() - started
        self._steps.append(step)

    def needs_last_tokens(self) -> bool:
        """Whether the step just launched must be committed before the next is planned, for that one to get drafts."""
        return not self.proposer.drafts_ahead and self._steps[-1].wants_drafts

    def end_step(self) -> None:
        """The oldest step has been committed. Its time does not count while the one before it still ran."""
        step, now = self._steps.popleft(), time.perf_counter()
        record = step.record
        record.seconds, self._last_commit = now - max(step.started, self._last_commit), now
        if self.throttle:
            self.throttle.observe_step(record)

    def propose(self, chunks: list[ScheduledChunk], limits: list[int]) -> list[list[int]]:
        step, sequences = self._steps[-1], [chunk.sequence for chunk in chunks]
        if step.limit == 0:
            return [[] for _ in chunks]
        if step.limit:
            limits = [min(limit, step.limit) for limit in limits]
        limits = [limit + (each.in_flight_row is not None) for each, limit in zip(sequences, limits, strict=True)]
        if step.chosen is not None:
            limits = [limit * (each in step.chosen) for each, limit in zip(sequences, limits, strict=True)]
        started, caught_up = time.perf_counter(), self._tokens_caught_up()
        proposals = self.proposer.propose(sequences, limits)
        step.record.proposer_seconds += time.perf_counter() - started
        step.record.caught_up = self._tokens_caught_up() - caught_up
        return [drafts and _usable(chunk, drafts) for chunk, drafts in zip(chunks, proposals, strict=True)]

    def correct(self, plan: list[ScheduledChunk]) -> None:
        """Brings a launched plan into line with the step before it, which has just been committed."""
        for chunk in plan:
            tokens = chunk.sequence.tokens
            if (rejected := chunk.start + 1 - len(tokens)) > 0:
                chunk.start, chunk.stop = chunk.start - rejected, chunk.stop - rejected
            if chunk.assumed and tuple(tokens[-len(chunk.assumed) :]) != chunk.assumed:
                chunk.void_drafts()

    def verify(self, sequence: Sequence, drafts: tuple[int, ...], sampled: list[int]) -> int:
        """Returns how many leading drafts equal the tokens that were sampled."""
        accepted = 0
        while accepted < len(drafts) and sampled[accepted] == drafts[accepted]:
            accepted += 1
        self._stats.draft_tokens += len(drafts)
        self._stats.accepted_tokens += accepted
        record = self._steps[0].record
        record.drafted += len(drafts)
        record.accepted += accepted
        record.longest = max(record.longest, len(drafts))
        self.proposer.observe(sequence, len(drafts), accepted)
        if self.throttle:
            self.throttle.observe_drafts(len(drafts), accepted)
        return accepted

    def _candidate(self, chunk: ScheduledChunk) -> Candidate | None:
        tokens_left = chunk.sequence.max_len - chunk.stop - 1
        if not chunk.samples or tokens_left <= 0:
            return None
        backlog = self._reader.backlog(chunk.sequence) if self._reader else 0
        return None if backlog is None else Candidate(backlog, tokens_left)

    def _tokens_caught_up(self) -> int:
        return self._reader.tokens_caught_up if self._reader else 0


def _usable(chunk: ScheduledChunk, drafts: list[int]) -> list[int]:
    """The drafts before the first stop token, and before the first that a processor such as a grammar cannot take."""
    sequence = chunk.sequence
    drafts = list(takewhile(lambda token: token not in sequence.stop_ids, drafts))
    if sequence.in_flight_row is not None:  # the sampler asks the processors, once they have seen that token
        chunk.assumed = (*live_drafts(sequence.in_flight_drafts), *drafts[:1])
        return drafts[1:]
    for processor in sequence.processors:
        drafts = processor.trim(drafts)
    return drafts
