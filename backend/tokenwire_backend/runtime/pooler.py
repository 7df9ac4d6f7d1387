"""Pools a prompt's hidden states, a chunk at a time, into an embedding or a classifier's logits."""

from collections.abc import Sequence as Items

import numpy as np

from tokenwire_backend.engine.sequence import Sequence
from tokenwire_backend.layers.host import HostVector
from tokenwire_backend.models.classifier import Classifier
from tokenwire_backend.models.pooling import PoolingConfig
from tokenwire_backend.runtime.runner import ModelRunner, not_finite_error


class _RunningPool:
    """One mode's result so far. Rows are added one by one, so that no sum depends on the prompt's chunks."""

    def __init__(self, mode: str, size: int) -> None:
        self._mode = mode
        self._vector = np.full(size, -np.inf if mode == "max" else 0.0)
        self._weight = 0

    def add(self, states: HostVector, positions: range) -> None:
        if self._mode == "max":
            self._vector = np.maximum(self._vector, states.max(0))
        elif self._mode == "last" or (self._mode == "cls" and not self._weight):
            self._vector, self._weight = states[-1 if self._mode == "last" else 0], 1
        elif self._mode != "cls":
            weights = range(positions.start + 1, positions.stop + 1) if self._mode == "weighted_mean" else None
            for state in states * np.array(weights)[:, None] if weights else states:
                self._vector += state
            self._weight += sum(weights) if weights else len(states)

    def result(self, *, keeps_length: bool) -> HostVector:
        """Dividing is left out where only the direction counts."""
        divisor = {"max": 1, "mean_sqrt": self._weight**0.5}.get(self._mode, self._weight)
        return self._vector / divisor if keeps_length else self._vector


class Pooler:
    def __init__(
        self,
        runner: ModelRunner,
        config: PoolingConfig,
        classifier: Classifier | None = None,
        head_token_ids: Items[int] = (),
    ) -> None:
        """`head_token_ids` are the ids of the classifier's `tokens`."""
        self._runner = runner
        self._config = config
        self._classifier = classifier
        self._head_token_ids = list(head_token_ids)

    def read(self, sequence: Sequence, positions: range, first_row: int) -> None:
        runner, stop = self._runner, first_row + len(positions)
        rows = (
            runner.logits(first_row, stop)[:, self._head_token_ids]
            if self._head_token_ids
            else runner.hidden[first_row:stop]
        )
        states = runner.device.download(rows.float())()[0].astype(np.float64)
        if sequence.pooler_state is None:
            sequence.pooler_state = [_RunningPool(mode, states.shape[1]) for mode in self._config.modes]
        for pool in sequence.pooler_state:
            pool.add(states, positions)
        if positions.stop == sequence.hidden_positions.stop:  # this was the last chunk
            sequence.next_output().embedding = self._finish(sequence.pooler_state).tolist()

    def _finish(self, pools: list[_RunningPool]) -> HostVector:
        config = self._config
        keeps_length = not config.normalize or len(pools) > 1 or bool(config.dense)
        vector = np.concatenate([pool.result(keeps_length=keeps_length) for pool in pools])
        if not np.isfinite(vector).all():
            raise not_finite_error()
        if self._classifier:
            return self._classifier.logits(vector)
        for layer in config.dense:
            vector = layer.apply(vector)
        return vector / max(float(np.linalg.norm(vector)), 1e-12) if config.normalize else vector
