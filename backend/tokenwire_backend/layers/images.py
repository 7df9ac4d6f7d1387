"""A step's images on the device. A step that has any runs op by op, so plain torch ops may be used here."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenwire_backend.engine.prompt_images import ImageChunk


class StepImages:
    def __init__(self, chunks: Sequence[ImageChunk], positions: Tensor) -> None:
        """`positions` are the step's."""
        device = positions.device
        self._rows = torch.from_numpy(np.concatenate([chunk.first_row + chunk.rows for chunk in chunks])).to(device)
        states = [each for chunk in chunks for each in chunk.states]
        self._states = torch.cat(states).to(device) if states else None
        self._rope_positions = positions.long()[:, None].repeat(1, 3)
        self.visible_ends = None if chunks[0].visible_ends is None else positions + 1
        self._rope_table: Tensor | None = None
        for chunk in chunks:
            for target, values in (
                (self._rope_positions, chunk.rope_positions),
                (self.visible_ends, chunk.visible_ends),
            ):
                if target is not None and values is not None:
                    target[chunk.first_row : chunk.first_row + len(values)] = torch.from_numpy(values).to(target)

    def replace_embeddings(self, x: Tensor) -> None:
        if self._states is not None:
            x[self._rows] = self._states[:, : x.shape[1]].to(x.dtype)

    def add_after_layer(self, index: int, x: Tensor) -> None:
        """Some towers also feed states of their earlier layers into the model's first ones."""
        columns = slice((index + 1) * x.shape[1], (index + 2) * x.shape[1])
        if self._states is not None and columns.stop <= self._states.shape[1]:
            x[self._rows] += self._states[:, columns].to(x.dtype)

    def rope_table(self, table: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
        """A row for each token, with each frequency turned by the position on its own axis; and their indices."""
        if self._rope_table is None:
            pairs = table.shape[1] // 2
            self._rope_table = table.gather(0, self._rope_positions[:, 2 * [*axes, *[0] * pairs][:pairs]])
        return self._rope_table, torch.arange(len(self._rope_table), dtype=torch.int32, device=table.device)
