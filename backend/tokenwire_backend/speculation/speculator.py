"""Asks a proposer for drafts, and verifies them.

A draft is accepted only if it equals the token that was sampled at its position. So a proposer can change
the speed, but never the output.
"""

import time
from itertools import takewhile
from typing import Protocol

from tokenwire_backend.engine.scheduler import ScheduledChunk
from tokenwire_backend.engine.sequence import Sequence
from tokenwire_backend.engine.stats import EngineStats
from tokenwire_backend.speculation.throttle import DraftThrottle


class Proposer(Protocol):
    """Drafts for a whole batch at once. What it knows about a sequence goes in `Sequence.proposer_state`."""

    def propose(self, sequences: list[Sequence], limits: list[int]) -> list[list[int]]:
        """For each sequence, tokens that may come next: no more than its limit."""

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """Learns how many of the sequence's last drafts were right."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has ended."""


class Speculator:
    def __init__(self, proposer: Proposer, stats: EngineStats, throttle: DraftThrottle | None = None) -> None:
        """Without a `throttle`, the proposer alone decides how many tokens to draft."""
        self.proposer = proposer
        self.throttle = throttle
        self._stats = stats
        # Of the current step.
        self._started = 0.0
        self._batch_size = 0  # 0 if it reads a prompt
        self._limit: int | None = None
        self._drafted = self._accepted = 0

    def start_step(self, plan: list[ScheduledChunk]) -> None:
        if self.throttle:
            self._started, self._drafted, self._accepted = time.perf_counter(), 0, 0
            self._batch_size = len(plan) if all(chunk.stop - chunk.start == 1 for chunk in plan) else 0
            self._limit = self.throttle.num_drafts(self._batch_size) if self._batch_size else 0

    def end_step(self) -> None:
        if self.throttle:
            seconds = time.perf_counter() - self._started
            if self._limit:
                self.throttle.observe_drafted_step(self._batch_size, seconds, self._drafted, self._accepted)
            elif self._batch_size:
                self.throttle.observe_plain_step(self._batch_size, seconds)
            else:
                self.throttle.observe_prefill(seconds)

    def propose(self, sequences: list[Sequence], limits: list[int]) -> list[list[int]]:
        if self._limit == 0:
            return [[] for _ in sequences]
        if self._limit:
            limits = [min(limit, self._limit) for limit in limits]
        proposals = self.proposer.propose(sequences, limits)
        return [_usable(sequence, drafts) for sequence, drafts in zip(sequences, proposals, strict=True)]

    def verify(self, sequence: Sequence, drafts: tuple[int, ...], sampled: list[int]) -> int:
        """Returns how many leading drafts equal the tokens that were sampled."""
        accepted = 0
        while accepted < len(drafts) and sampled[accepted] == drafts[accepted]:
            accepted += 1
        self._stats.draft_tokens += len(drafts)
        self._stats.accepted_tokens += accepted
        self._drafted += len(drafts)
        self._accepted += accepted
        self.proposer.observe(sequence, len(drafts), accepted)
        if self.throttle:
            self.throttle.observe_drafts(len(drafts), accepted)
        return accepted


def _usable(sequence: Sequence, drafts: list[int]) -> list[int]:
    """The drafts before the first stop token, and before the first that a processor such as a grammar cannot take."""
    drafts = list(takewhile(lambda token: token not in sequence.stop_ids, drafts))
    for processor in sequence.processors:
        drafts = processor.trim(drafts)
    return drafts
