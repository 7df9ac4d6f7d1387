"""Rotary position embeddings, as a table of cosines and sines that the attention kernels look positions up in.

The table is fixed at load, so a token's cached key never depends on how long its sequence grows later.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenwire_backend.layers.base import Layer
from tokenwire_backend.layers.context import StepContext
from tokenwire_backend.weights.loader import WeightLoader

_ROWS_AT_ONCE = 4096

Frequencies = Callable[[int], tuple[Tensor, float]]
"""For a context length: the radians a position of each pair of dims, and a gain on the cosines and sines."""


class RotaryEmbedding(Layer):
    table: Tensor  # [max_model_len, rotary dims] fp32: cosines, then sines
    axes: tuple[int, ...] = ()  # for multimodal RoPE, what each frequency turns by: 0 is time, 1 the row, 2 the column
    max_lag = 0  # the most that `lagging` may ask for

    def __init__(
        self, frequencies: Frequencies, default_positions: int, max_positions: int, *, long_above: int | None
    ) -> None:
        """LongRoPE and dynamic RoPE have other frequencies for a context of more than `long_above` tokens."""
        self.default_positions = default_positions
        self.max_positions = max_positions
        self.variant: bool | int = False
        self._frequencies = frequencies
        self._long_above = long_above

    def load(self, loader: WeightLoader) -> None:
        length = loader.max_model_len
        if self._long_above is not None and length > self._long_above:
            # LongRoPE has one other set of frequencies. Dynamic RoPE has one for each length.
            self.variant = length if length > self.default_positions else True
        frequencies, gain = self._frequencies(length)
        table = torch.empty(self.max_lag + length, 2 * len(frequencies), dtype=torch.float32)
        for start in range(-self.max_lag, length, _ROWS_AT_ONCE):
            rows = table[self.max_lag + start :][:_ROWS_AT_ONCE]
            # Angles are rounded to fp32, as in training. Cosines are taken in fp64, because torch's fp32 ones
            # change in the last bit with the number of threads and the vector width.
            angles = torch.outer(torch.arange(start, start + len(rows)).float(), frequencies.float()).double()
            rows.copy_(torch.cat([angles.cos(), angles.sin()], dim=1) * gain)
        self._whole_table = table.to(loader.store.kernels.device)
        self.table = self.lagging(0)

    def lagging(self, lag: int) -> Tensor:
        """A table that turns each position as if it came `lag` earlier."""
        return self._whole_table[self.max_lag - lag :]


class QueryTemperature(Layer):
    """Sharpens attention far into a context: scales queries by 1 + strength * log(1 + (position + shift) // period)."""

    def __init__(self, strength: float, period: int, shift: int = 0) -> None:
        self._strength = strength
        self._period = period
        self._shift = shift

    def load(self, loader: WeightLoader) -> None:
        periods = (torch.arange(loader.max_model_len) + self._shift) // self._period
        self._table = (1 + self._strength * periods.double().log1p()).float()[:, None].to(loader.store.kernels.device)

    def forward(self, step: StepContext, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        gains = step.scratch("query gains", 1, torch.float32)
        step.kernels.gather(gains, self._table, step.batch.positions)
        step.kernels.multiply_add(queries, queries, gains[:, None])
        return queries
