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
from typing import Protocol

from tokenwire_backend.engine.scheduler import ScheduledChunk
from tokenwire_backend.engine.sequence import Sequence, live_drafts
from tokenwire_backend.engine.stats import EngineStats
from tokenwire_backend.speculation.throttle import DraftThrottle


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


@dataclass
class _StepRecord:
    """What the throttle is told of a step, once it is committed."""

    started: float
    batch_size: int  # 0 if it reads a prompt
    limit: int | None = None  # of drafts for a sequence
    drafted: int = 0
    accepted: int = 0


class Speculator:
    def __init__(self, proposer: Proposer, stats: EngineStats, throttle: DraftThrottle | None = None) -> None:
        """Without a `throttle`, the proposer alone decides how many tokens to draft."""
        self.proposer = proposer
        self.throttle = throttle
        self._stats = stats
        self._steps: deque[_StepRecord] = deque()  # those not yet committed, oldest first
        self._last_commit = 0.0

    def start_step(self, plan: list[ScheduledChunk]) -> None:
        step = _StepRecord(time.perf_counter(), 0)
        if self.throttle:
            step.batch_size = len(plan) if all(chunk.stop - chunk.start == 1 for chunk in plan) else 0
            step.limit = self.throttle.num_drafts(step.batch_size) if step.batch_size else 0
        if self._steps and not self.proposer.drafts_ahead:
            step.limit = 0
        self._steps.append(step)

    def needs_last_tokens(self) -> bool:
        """Whether the step just launched must be committed before the next is planned, for that one to get drafts."""
        if self.proposer.drafts_ahead:
            return False
        batch_size = self._steps[-1].batch_size
        return not self.throttle or bool(batch_size and self.throttle.num_drafts(batch_size))

    def end_step(self) -> None:
        """The oldest step has been committed. Its time does not count while the one before it still ran."""
        step, now = self._steps.popleft(), time.perf_counter()
        seconds, self._last_commit = now - max(step.started, self._last_commit), now
        if not self.throttle:
            return
        if step.limit:
            self.throttle.observe_drafted_step(step.batch_size, seconds, step.drafted, step.accepted)
        elif step.batch_size:
            self.throttle.observe_plain_step(step.batch_size, seconds)
        else:
            self.throttle.observe_prefill(seconds)

    def propose(self, chunks: list[ScheduledChunk], limits: list[int]) -> list[list[int]]:
        most, sequences = self._steps[-1].limit, [chunk.sequence for chunk in chunks]
        if most == 0:
            return [[] for _ in chunks]
        if most:
            limits = [min(limit, most) for limit in limits]
        limits = [limit + (each.in_flight_row is not None) for each, limit in zip(sequences, limits, strict=True)]
        proposals = self.proposer.propose(sequences, limits)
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
        self._steps[0].drafted += len(drafts)
        self._steps[0].accepted += accepted
        self.proposer.observe(sequence, len(drafts), accepted)
        if self.throttle:
            self.throttle.observe_drafts(len(drafts), accepted)
        return accepted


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
