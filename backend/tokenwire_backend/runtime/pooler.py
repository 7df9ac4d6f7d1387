"""Pools a prompt's hidden states into one embedding, a chunk at a time."""

import numpy as np

from tokenwire_backend.engine.sequence import Sequence
from tokenwire_backend.models.pooling import PoolingConfig
from tokenwire_backend.runtime.runner import ModelRunner, not_finite_error


class Pooler:
    def __init__(self, runner: ModelRunner, config: PoolingConfig) -> None:
        self._runner = runner
        self._config = config

    def read(self, sequence: Sequence, positions: range, first_row: int) -> None:
        runner = self._runner
        [states] = runner.device.download(runner.hidden[first_row : first_row + len(positions)].float())()
        if sequence.pooler_state is None:
            sequence.pooler_state = np.zeros(states.shape[1])
        total = sequence.pooler_state
        for state in states:  # one by one, so that the sum does not depend on how the prompt was chunked
            total += state
        if sequence.hidden_positions:
            return  # more chunks follow
        if not np.isfinite(total).all():
            raise not_finite_error()
        if self._config.normalize:
            total /= max(float(np.linalg.norm(total)), 1e-12)
        elif self._config.mode == "mean":
            total /= sequence.prompt_len
        sequence.next_output().embedding = total.tolist()
