"""Prompt logprobs: each prompt token's logprob, from the hidden state of the position before it."""

import numpy as np

from tokenwire_backend.engine.sequence import Sequence
from tokenwire_backend.runtime.runner import ModelRunner, not_finite_error
from tokenwire_backend.sampling.logprobs import RowLogprobs

_MAX_ROWS = 64  # of logits at a time: all of a long prompt's would take gigabytes


class PromptScorer:
    def __init__(self, runner: ModelRunner, vocab_size: int) -> None:
        self._runner = runner
        self._vocab_size = vocab_size

    def read(self, sequence: Sequence, positions: range, first_row: int) -> None:
        size = min(_MAX_ROWS, self._runner.max_logit_rows)
        for offset in range(0, len(positions), size):
            self._score(sequence, positions[offset : offset + size], first_row + offset)

    def _score(self, sequence: Sequence, positions: range, first_row: int) -> None:
        runner = self._runner
        next_tokens = np.array(sequence.tokens[positions.start + 1 : positions.stop + 1], dtype=np.int32)
        logits = runner.logits(first_row, first_row + len(positions))
        logprobs = RowLogprobs(runner.kernels, logits, sequence.params.prompt_logprobs or 0, self._vocab_size)
        entries = logprobs.download(runner.device.upload(next_tokens), runner.device)()
        if any(np.isnan(entry.logprob) for entry in entries):
            raise not_finite_error()
        output = sequence.next_output()
        output.prompt_logprobs = output.prompt_logprobs or []
        output.prompt_logprobs += entries
