"""Where a prompt's images lie among its tokens, and what that means for hashes, chunks and positions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenwire.errors import RequestError

if TYPE_CHECKING:
    from torch import Tensor

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class ImageTraits:
    """How a model reads images."""

    token_id: int  # each of these in a prompt is replaced by one of an image's states
    mutual_tokens: int = 0  # above 0 if each run of this many image tokens sees all of itself


@dataclass(frozen=True, eq=False)
class EncodedImage:
    digest: bytes  # of its file
    states: Tensor  # [tokens, layers * H] on the host: the embeddings, and then what is added after each first layer
    grid: tuple[int, int] | None = None  # its tokens' rows and columns, where RoPE turns by those


class ImageChunk(NamedTuple):
    """What images mean for one sequence's part of a step."""

    first_row: int
    rows: Indices  # of the image tokens, from `first_row`
    states: list[Tensor]  # joined, a row for each of them
    rope_positions: Indices | None  # [tokens, 3]: time, row and column
    visible_ends: Indices | None  # [tokens]


class PromptImages:
    """A request's choices share one."""

    def __init__(self, prompt: Sequence[int], images: Sequence[EncodedImage], traits: ImageTraits) -> None:
        positions, counts = np.flatnonzero(np.array(prompt) == traits.token_id), [len(each.states) for each in images]
        if len(positions) != sum(counts):
            raise RequestError(
                f"the prompt has {len(positions)} image tokens, and its images need {sum(counts)}", field="messages"
            )
        self._placed = list(zip(images, np.split(positions, np.cumsum(counts)[:-1]), strict=True))
        self._end = int(positions[-1]) + 1
        self._visible_ends: Indices | None = None
        if run := traits.mutual_tokens:
            self._visible_ends = np.arange(1, self._end + 1)
            self._visible_ends[positions] = positions[run - 1 :: run].repeat(run) + 1
        self._rope_positions = self._grid_positions() if images[0].grid else None
        self.position_shift = 0 if self._rope_positions is None else int(self._rope_positions.max()) + 1 - self._end
        """Added to the position of each token after the last image."""

    def digests(self, start: int, stop: int) -> bytes:
        """Of the images that have tokens in this range, for a block's hash."""
        return b"".join(image.digest for image, at in self._placed if at[0] < stop and at[-1] >= start)

    def whole_run(self, stop: int) -> range:
        """If a chunk cannot end at `stop`, the run of tokens that it would cut. Otherwise empty."""
        if self._visible_ends is None or stop >= self._end or (end := int(self._visible_ends[stop - 1])) == stop:
            return range(0)
        return range(int(np.searchsorted(self._visible_ends, end)), end)

    def chunk(self, first_row: int, start: int, stop: int) -> ImageChunk | None:
        """None past the last image."""
        if start >= self._end:
            return None
        rows, states = [], []
        for image, positions in self._placed:
            first, end = np.searchsorted(positions, [start, stop])
            rows.append(positions[first:end] - start)
            states += [image.states[first:end].clone()] if first < end else []
        after = np.arange(self._end, stop)
        rope, ends = self._rope_positions, self._visible_ends
        if rope is not None:
            rope = np.concatenate([rope[start:stop], (after + self.position_shift)[:, None].repeat(3, 1)])
        if ends is not None:
            ends = np.concatenate([ends[start:stop], after + 1])
        return ImageChunk(first_row, np.concatenate(rows), states, rope, ends)

    def _grid_positions(self) -> Indices:
        """An image's tokens share one time, and count rows and columns from it. Text goes on after the largest."""
        parts, done, position = [], 0, 0
        for image, at in self._placed:
            assert image.grid
            (height, width), text = image.grid, np.arange(position, position + at[0] - done)
            position += len(text)
            rows, columns = np.divmod(np.arange(height * width), width)
            parts += [text[:, None].repeat(3, 1), position + np.stack([0 * rows, rows, columns], 1)]
            done, position = at[-1] + 1, position + max(height, width)
        return np.concatenate(parts)
