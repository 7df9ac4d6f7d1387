"""How many prompt tokens a step may still take.

A step holds at most `--max-num-batched-tokens` tokens. But every stream waits for the whole step, and a token deep in a
long prompt, or one whose logprobs are wanted, costs several ordinary ones. So while any sequence is decoding, heavy
prompts also share a smaller budget of work, which is counted in ordinary tokens.

A bulk request, with many choices or prompts, could fill whole steps with small prompts. While any other request is
decoding, the prompts and the decoding of bulk requests share a budget of that size too.
"""

import math
from collections.abc import Collection

from tokenwire_backend.engine.sequence import Sequence

_HEAVY_SHARE = 1 / 4  # of the token budget
_MIN_HEAVY_TOKENS = 16  # in a step, however much each costs
_PROMPT_LOGPROB_COST = 3  # the head and the softmax for one position


class StepBudget:
    def __init__(self, max_tokens: int, num_decoding: int, attention_break_even: float, spare: int = 0) -> None:
        """At the position `attention_break_even`, attention costs as much as all the rest of the model."""
        self.tokens = max_tokens - num_decoding
        self._spare = spare  # beyond the budget, only to finish a run of tokens that cannot be cut
        self._max_tokens = max_tokens
        self._break_even = attention_break_even
        self._heavy_share_left = 1.0 if num_decoding else math.inf
        self._bulk_tokens = math.inf

    def limit_bulk(self, decoding: Collection[Sequence]) -> None:
        if (num_bulk := sum(sequence.request.is_bulk for sequence in decoding)) < len(decoding):
            self._bulk_tokens = max(self._max_tokens * _HEAVY_SHARE - num_bulk, _MIN_HEAVY_TOKENS)

    def allowance(self, sequence: Sequence, position: int, sharers: int = 1) -> int:
        """How many tokens from `position` on the sequence may compute, if it takes one of `sharers` equal parts."""
        tokens = min(self.tokens, self._heavy_share_left * self._heavy_tokens(sequence, position))
        if sequence.request.is_bulk:
            tokens = min(tokens, max(self._bulk_tokens, 1))
        return math.ceil(tokens / sharers)

    def stop_for(self, run: range, start: int, stop: int) -> int:
        """Where a chunk ends that would have cut `run`: after it if that fits, and otherwise before it."""
        if run.stop - stop > self._spare:
            return max(run.start, start)
        self._spare -= run.stop - stop
        return run.stop

    def spend(self, sequence: Sequence, position: int, tokens: int) -> None:
        heavy_tokens = self._heavy_tokens(sequence, position)
        sequence.is_heavy = heavy_tokens < math.inf
        self.tokens -= tokens
        self._bulk_tokens -= tokens * sequence.request.is_bulk
        # A sliver is always left, so that a heavy prompt that comes later in the step still advances by a token.
        self._heavy_share_left = max(self._heavy_share_left - tokens / heavy_tokens, 1e-9)

    def _heavy_tokens(self, sequence: Sequence, position: int) -> float:
        """How many of this sequence's tokens fill the heavy prompts' budget. Infinite if it is not heavy."""
        cost = 1 + position / self._break_even
        if sequence.request.task == "generate" and sequence.hidden_positions:
            cost += _PROMPT_LOGPROB_COST
        if not sequence.is_heavy and (len(sequence.tokens) - position) * cost <= self._max_tokens:
            return math.inf
        return max(self._max_tokens * _HEAVY_SHARE / cost, _MIN_HEAVY_TOKENS)
