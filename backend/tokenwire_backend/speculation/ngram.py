"""N-gram lookup: finds the latest tokens earlier in the sequence, and guesses that the same ones follow again."""

from array import array
from dataclasses import dataclass, field

from tokenwire_backend.engine.sequence import Sequence, live_drafts

_MIN_NGRAM = 3
_MAX_NGRAM = 12
_MAX_LOOK_BACK = 32768  # tokens; bounds the cost of a search
_TOKEN_BYTES = array("i").itemsize


@dataclass
class _NgramState:
    packed: bytearray = field(default_factory=bytearray)  # the tokens as bytes, so that the search runs in C
    ngram: int = _MIN_NGRAM  # how many of the latest tokens must match


class NgramProposer:
    """After a miss it asks for a longer match, so text that does not repeat wastes few drafts."""

    drafts_ahead = True

    def __init__(self, max_drafts: int) -> None:
        self._max_drafts = max_drafts

    def propose(self, sequences: list[Sequence], limits: list[int]) -> list[list[int]]:
        return [self._look_up(sequence, limit) for sequence, limit in zip(sequences, limits, strict=True)]

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        state: _NgramState = sequence.proposer_state
        if accepted == 0:
            state.ngram = min(state.ngram + 2, _MAX_NGRAM)
        elif accepted == drafted:
            state.ngram = max(state.ngram - 2, _MIN_NGRAM)

    def forget(self, sequence: Sequence) -> None:
        """Its state needs no cleaning up."""

    def _look_up(self, sequence: Sequence, limit: int) -> list[int]:
        if sequence.proposer_state is None:
            sequence.proposer_state = _NgramState()
        state: _NgramState = sequence.proposer_state
        state.packed += array("i", sequence.tokens[len(state.packed) // _TOKEN_BYTES :]).tobytes()
        known = len(state.packed)
        if sequence.in_flight_drafts:
            state.packed += array("i", live_drafts(sequence.in_flight_drafts)).tobytes()
        drafts = self._continuation(state, limit, guesses=sequence.in_flight_row is not None)
        del state.packed[known:]
        return drafts

    def _continuation(self, state: _NgramState, limit: int, guesses: int) -> list[int]:
        """`guesses` stand for a token in flight, and do not count as drafts."""
        start = _end_of_match(state.packed, state.ngram)
        if start is None:
            return []
        # A match of twice the length is strong evidence, and earns the full number of drafts.
        long_start = _end_of_match(state.packed, 2 * state.ngram)
        count = min(limit, guesses + min(self._max_drafts, self._max_drafts if long_start else state.ngram - 1))
        start = long_start or start
        following = array("i", state.packed[start * _TOKEN_BYTES : (start + count) * _TOKEN_BYTES])
        # A match close to the end means that the text loops, so the drafts wrap round.
        return [following[index % len(following)] for index in range(count)]


def _end_of_match(packed: bytearray, length: int) -> int | None:
    """The position just after the latest earlier occurrence of the last `length` tokens."""
    suffix = packed[-length * _TOKEN_BYTES :]
    start, end = max(0, len(packed) - _MAX_LOOK_BACK * _TOKEN_BYTES), len(packed) - _TOKEN_BYTES
    while (found := packed.rfind(suffix, start, end)) >= 0:
        if found % _TOKEN_BYTES == 0:
            return found // _TOKEN_BYTES + length
        end = found + len(suffix) - 1  # that match began in the middle of a token
    return None
