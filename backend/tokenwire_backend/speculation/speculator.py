"""Asks a proposer for drafts, and verifies them.

A draft is accepted only if it equals the token that was sampled at its position. So a proposer can change
the speed, but never the output.
"""

from itertools import takewhile
from typing import Protocol

from tokenwire_backend.engine.sequence import Sequence
from tokenwire_backend.engine.stats import EngineStats


class Proposer(Protocol):
    """Drafts for a whole batch at once. What it knows about a sequence goes in `Sequence.proposer_state`."""

    def propose(self, sequences: list[Sequence], limits: list[int]) -> list[list[int]]:
        """For each sequence, tokens that may come next: no more than its limit."""

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """Learns how many of the sequence's last drafts were right."""


class Speculator:
    def __init__(self, proposer: Proposer, stats: EngineStats) -> None:
        self.proposer = proposer
        self._stats = stats

    def propose(self, sequences: list[Sequence], limits: list[int]) -> list[list[int]]:
        proposals = self.proposer.propose(sequences, limits)
        return [_usable(sequence, drafts) for sequence, drafts in zip(sequences, proposals, strict=True)]

    def verify(self, sequence: Sequence, drafts: tuple[int, ...], sampled: list[int]) -> int:
        """Returns how many leading drafts equal the tokens that were sampled."""
        accepted = 0
        while accepted < len(drafts) and sampled[accepted] == drafts[accepted]:
            accepted += 1
        self._stats.draft_tokens += len(drafts)
        self._stats.accepted_tokens += accepted
        self.proposer.observe(sequence, len(drafts), accepted)
        return accepted


def _usable(sequence: Sequence, drafts: list[int]) -> list[int]:
    """The drafts before the first stop token, and before the first that a processor such as a grammar cannot take."""
    drafts = list(takewhile(lambda token: token not in sequence.stop_ids, drafts))
    for processor in sequence.processors:
        drafts = processor.trim(drafts)
    return drafts
