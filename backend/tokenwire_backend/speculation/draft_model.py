"""A small model drafts for the large one. It has a runner and a paged cache of its own, on rank 0.

Its cache is filled only for sequences that it is asked to draft for, so it costs nothing while speculation is off.
It samples with each sequence's own settings and noise, so where the two models agree, they draw the same token.
Each draft passes to the next step on the device, so the host waits once for all of them.
"""

from dataclasses import replace

from tokenwire_backend.cache.manager import CacheManager
from tokenwire_backend.engine.request import SamplingParams
from tokenwire_backend.engine.scheduler import ScheduledChunk
from tokenwire_backend.engine.sequence import Sequence
from tokenwire_backend.engine.step import build_step
from tokenwire_backend.runtime.worker import ModelWorker
from tokenwire_backend.sampling.sampler import SampledTokens, Sampler

_CATCH_UP_TOKENS = 64  # of prompts in a step, for each sequence that is drafted for
_USUAL_LAG = 2  # after a step whose drafts were all right: the last of them, and the token after it


class _Shadow(Sequence):
    """A sequence as the draft model knows it: its tokens, followed by the last drafts."""

    num_certain = 0  # the tokens before those drafts

    def follow(self, tokens: list[int]) -> list[int]:
        """Takes on the real sequence's tokens, and returns the new ones. Drafts that were right stay in the cache."""
        agreed, known = self.num_certain, min(len(self.tokens), len(tokens))
        while agreed < known and self.tokens[agreed] == tokens[agreed]:
            agreed += 1
        self.tokens[agreed:] = tokens[agreed:]
        self.num_certain = len(tokens)
        self.num_computed = min(self.num_computed, agreed, len(tokens) - 1)
        return tokens[agreed:]


class DraftModelProposer:
    """A sequence's `proposer_state` is its `_Shadow`."""

    drafts_ahead = False  # its steps queue behind the large model's, so it may as well wait for the real token

    def __init__(self, worker: ModelWorker, vocab_size: int, max_drafts: int) -> None:
        self._runner = runner = worker.runner
        self.cache = CacheManager(worker.num_blocks, runner.limits.block_size, prefix_caching=True)
        self.cache.track_windows(runner.windows)
        self._vocab_size = min(vocab_size, runner.model.vocab_size)
        self._sampler = Sampler(runner.kernels, runner.device, self._vocab_size)
        self._max_len = worker.max_model_len
        self._max_drafts = max_drafts
        self._free_rows = list(range(runner.limits.max_seqs))
        self.tokens_caught_up = 0

    def backlog(self, sequence: Sequence) -> int | None:
        if len(sequence.tokens) >= self._max_len:
            return None
        shadow: _Shadow | None = sequence.proposer_state or self._new_shadow(sequence)
        return max(len(sequence.tokens) - shadow.num_computed - _USUAL_LAG, 0) if shadow else None

    def propose(self, sequences: list[Sequence], limits: list[int]) -> list[list[int]]:
        ends: dict[Sequence, int] = {}  # the length that each shadow drafts up to
        for sequence, limit in zip(sequences, limits, strict=True):
            end = min(len(sequence.tokens) + min(limit, self._max_drafts), self._max_len)
            if end > len(sequence.tokens) and (shadow := self._updated_shadow(sequence, end)):
                ends[shadow] = end
        self._draft(self._catch_up(list(ends)), ends)
        return [
            each.proposer_state.tokens[len(each.tokens) :] if each.proposer_state in ends else [] for each in sequences
        ]

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        """The next `propose` sees which drafts became tokens."""

    def forget(self, sequence: Sequence) -> None:
        if shadow := sequence.proposer_state:
            sequence.proposer_state = None
            self._free_rows.append(shadow.table_row)
            shadow.follow(sequence.tokens)
            self.cache.release(shadow)

    def _updated_shadow(self, sequence: Sequence, length: int) -> _Shadow | None:
        """With room for `length` tokens. None if the cache is full, or if the draft model lacks one of its tokens."""
        shadow: _Shadow | None = sequence.proposer_state or self._new_shadow(sequence)
        if shadow and self._has_tokens(shadow.follow(sequence.tokens)) and self.cache.reserve(shadow, length):
            return shadow
        self.forget(sequence)
        return None

    def _new_shadow(self, sequence: Sequence) -> _Shadow | None:
        tokens = sequence.tokens
        has_room = (
            self._free_rows
            and len(tokens) < self.cache.pool.num_free // len(self.cache.windows) * self.cache.block_size
        )
        if not (has_room and self._has_tokens(tokens)):
            return None
        request = replace(sequence.request, output=tokens[sequence.prompt_len :], params=SamplingParams(max_tokens=0))
        shadow = sequence.proposer_state = _Shadow(request, max_len=self._max_len, stop_ids=frozenset())
        shadow.table_row, shadow.packed_sampling = self._free_rows.pop(), sequence.packed_sampling
        shadow.num_certain = len(tokens)
        self.cache.reserve(shadow, len(tokens), self.cache.match(shadow, len(tokens) - 1))
        return shadow

    def _has_tokens(self, tokens: list[int]) -> bool:
        return max(tokens, default=0) < self._vocab_size

    def _catch_up(self, shadows: list[Sequence]) -> list[ScheduledChunk]:
        """Plans the tokens that the draft model has not seen. A long prompt takes several steps, and gets no drafts."""
        budget, chunks = min(self._runner.limits.max_tokens, _CATCH_UP_TOKENS * len(shadows)), []
        for shadow in sorted(shadows, key=lambda each: len(each.tokens) - each.num_computed):
            if budget:
                chunks.append(_next_chunk(shadow, budget))
                count = chunks[-1].stop - chunks[-1].start
                budget -= count
                self.tokens_caught_up += max(count - _USUAL_LAG, 0)
                self.cache.commit(shadow)
        return chunks

    def _draft(self, chunks: list[ScheduledChunk], ends: dict[Sequence, int]) -> None:
        """Runs steps until each shadow that has caught up reaches its end, or fails to sample a token."""
        steps: list[tuple[list[ScheduledChunk], SampledTokens]] = []
        while chunks:
            step, sampling = build_step(chunks), [chunk for chunk in chunks if chunk.samples]
            self._runner.forward(step, steps[-1][1].tokens if steps else None)
            steps.append((sampling, self._sampler.sample(self._runner.logits(0, step.num_samples), sampling)))
            chunks = []
            for row, chunk in enumerate(sampling):
                shadow, goes_on = chunk.sequence, chunk.stop + 1 < ends[chunk.sequence]
                shadow.in_flight_row = row if goes_on else None
                if goes_on:
                    shadow.num_computed += 1
                    chunks.append(ScheduledChunk(shadow, chunk.stop, chunk.stop + 1, samples=True))
        for sampling, samples in steps:
            for chunk, token in zip(sampling, samples.wait(), strict=True):
                if token >= 0 and len(chunk.sequence.tokens) == chunk.stop:
                    chunk.sequence.tokens.append(token)


def _next_chunk(shadow: Sequence, budget: int) -> ScheduledChunk:
    start = shadow.num_computed
    shadow.num_computed = stop = min(start + budget, len(shadow.tokens))
    return ScheduledChunk(shadow, start, stop, samples=stop == len(shadow.tokens))
