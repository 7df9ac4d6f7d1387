"""What is read from a prompt's hidden states: its logprobs, or its embedding."""

import numpy as np

from tokenwire.errors import ErrorCode, RequestError
from tokenwire_backend.models import Pooling
from tokenwire_backend.runner import Runner
from tokenwire_backend.sampling.logprobs import Scores
from tokenwire_backend.sequence import Sequence

_NOT_FINITE = "the model computed NaN or infinity for this prompt; if it runs in float16, try --dtype bfloat16"
_SLICE = 64  # rows of logits at a time: a long prompt's would take gigabytes


class Reader:
    def __init__(self, runner: Runner, pooling: Pooling, vocab_size: int) -> None:
        self._runner = runner
        self._pooling = pooling
        self._vocab_size = vocab_size

    def read(self, sequence: Sequence, positions: range, first_row: int) -> None:
        """The states of `positions` are in the runner's output rows from `first_row` on."""
        if sequence.request.embed:
            self._pool(sequence, first_row, len(positions))
            return
        size = min(_SLICE, self._runner.max_logit_rows)
        for offset in range(0, len(positions), size):
            self._score(sequence, positions[offset : offset + size], first_row + offset)

    def _score(self, sequence: Sequence, positions: range, row: int) -> None:
        runner = self._runner
        following = np.array(sequence.tokens[positions.start + 1 : positions.stop + 1], dtype=np.int32)
        logits = runner.logits(row, row + len(positions))
        scores = Scores(runner.kernels, logits, sequence.params.prompt_logprobs or 0, self._vocab_size)
        entries = scores.of(runner.device.upload(following), runner.device)()
        if any(np.isnan(entry.logprob) for entry in entries):
            raise RequestError(_NOT_FINITE, code=ErrorCode.FAILED)
        news = sequence.news()
        news.prompt_logprobs = news.prompt_logprobs or []
        news.prompt_logprobs += entries

    def _pool(self, sequence: Sequence, row: int, count: int) -> None:
        runner = self._runner
        [states] = runner.device.download(runner.hidden[row : row + count].float())()
        total = np.zeros(states.shape[1]) if sequence.pooled is None else sequence.pooled
        for state in states:  # one by one, so that the sum does not depend on how the prompt was chunked
            total += state
        sequence.pooled = total
        if sequence.unread:
            return
        if not np.isfinite(total).all():
            raise RequestError(_NOT_FINITE, code=ErrorCode.FAILED)
        if self._pooling.normalize:
            total /= max(float(np.linalg.norm(total)), 1e-12)
        elif self._pooling.mode == "mean":
            total /= sequence.prompt_len
        sequence.news().embedding = total.tolist()
