"""Guesses at a sequence's next tokens.

A draft is kept only if it equals the token that is sampled in its place, so a drafter can change
the speed and never the output.
"""

from array import array
from dataclasses import dataclass, field
from typing import Protocol

from tokenwire_backend.sequence import Sequence

_SHORTEST_MATCH = 3
_LONGEST_MATCH = 12
_LOOK_BACK = 32768  # tokens; bounds the cost of a search
_WIDTH = array("i").itemsize


class Drafter(Protocol):
    """A drafter keeps what it knows about a sequence in `Sequence.draft_state`, which ends with it."""

    def propose(self, sequence: Sequence, limit: int) -> list[int]:
        """Up to `limit` tokens that may follow `sequence.tokens`."""

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """Learns how the last proposal fared."""


@dataclass
class _History:
    packed: bytearray = field(default_factory=bytearray)  # the tokens, so that a search runs in C
    match: int = _SHORTEST_MATCH  # how many of the latest tokens must have been seen before


class NgramDrafter:
    """Finds the latest tokens earlier in the sequence, and guesses that what followed then follows now.

    It backs off by asking for a longer match after each miss. A reply that starts to copy soon has
    one, so drafting resumes without any draft being spent to find out.
    """

    def __init__(self, max_drafts: int) -> None:
        self._max_drafts = max_drafts

    def propose(self, sequence: Sequence, limit: int) -> list[int]:
        if sequence.draft_state is None:
            sequence.draft_state = _History()
        history: _History = sequence.draft_state
        tokens = sequence.tokens
        history.packed += array("i", tokens[len(history.packed) // _WIDTH :]).tobytes()

        source = _after_earlier(history.packed, history.match)
        if source is None:
            return []
        surer = _after_earlier(history.packed, 2 * history.match)
        count = min(limit, self._max_drafts, self._max_drafts if surer else history.match - 1)
        source = surer or source
        # A match near the end means a loop, which goes on past the known tokens.
        return [tokens[source + index % (len(tokens) - source)] for index in range(count)]

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        history: _History = sequence.draft_state
        if accepted == 0:
            history.match = min(history.match + 2, _LONGEST_MATCH)
        elif accepted == drafted:
            history.match = max(history.match - 2, _SHORTEST_MATCH)


def _after_earlier(packed: bytearray, length: int) -> int | None:
    """The position after the latest earlier occurrence of the last `length` tokens."""
    suffix = packed[-length * _WIDTH :]
    start, end = max(0, len(packed) - _LOOK_BACK * _WIDTH), len(packed) - _WIDTH
    while (found := packed.rfind(suffix, start, end)) >= 0:
        if found % _WIDTH == 0:
            return found // _WIDTH + length
        end = found + len(suffix) - 1
    return None
