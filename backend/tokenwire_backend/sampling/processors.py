"""The built-in logits processors.

What a processor does depends only on the request and the output so far, drafts included. `advance` and
`rewind` keep its state in step with that output. It never touches the logits: it adds to `LogitEdits`,
and the sampler applies the edits of all rows with one op of each kind.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenwire_backend.engine.request import SamplingParams


class LogitAdjustment(NamedTuple):
    """For distinct `ids` of one row: the arguments of `Kernels.adjust`."""

    row: int
    ids: NDArray[np.int32]
    penalty: float
    offsets: NDArray[np.float32]


@dataclass
class LogitEdits:
    """What the processors want done to one step's logits, in the order in which it is done."""

    biases: list[LogitAdjustment] = field(default_factory=list)
    penalties: list[LogitAdjustment] = field(default_factory=list)
    calls: list[tuple[int, Callable[[Tensor], str | None]]] = field(default_factory=list)  # may return a failure
    bans: set[tuple[int, int]] = field(default_factory=set)  # (row, id)
    masks: list[tuple[int, bytes]] = field(default_factory=list)  # a bit for each allowed id, in 32-bit words
    failures: dict[int, str] = field(default_factory=dict)  # by row


class SequenceProcessor(ABC):
    @abstractmethod
    def emit(self, edits: LogitEdits, row: int) -> None:
        """Says what to do to the logits of the next token, which are in `row`."""

    @abstractmethod
    def advance(self, token: int) -> None:
        """The output has grown by this token."""

    @abstractmethod
    def rewind(self, count: int) -> None:
        """The last `count` tokens were only drafts."""

    def trim(self, drafts: list[int]) -> list[int]:
        """The longest prefix of `drafts` that `advance` can take."""
        return drafts


class HistoryProcessor(SequenceProcessor):
    """A processor whose only state is the tokens generated so far."""

    def __init__(self) -> None:
        self.output: list[int] = []

    def advance(self, token: int) -> None:
        self.output.append(token)

    def rewind(self, count: int) -> None:
        del self.output[len(self.output) - count :]


class LogitBias(HistoryProcessor):
    def __init__(self, bias: Mapping[int, float]) -> None:
        super().__init__()
        self._ids = np.fromiter(bias.keys(), dtype=np.int32)
        self._offsets = np.fromiter(bias.values(), dtype=np.float32)

    def emit(self, edits: LogitEdits, row: int) -> None:
        edits.biases.append(LogitAdjustment(row, self._ids, 1.0, self._offsets))


class AllowedTokens(HistoryProcessor):
    def __init__(self, ids: Collection[int], vocab_size: int) -> None:
        super().__init__()
        allowed = np.zeros((vocab_size + 31) // 32 * 32, dtype=np.bool_)
        allowed[list(ids)] = True
        self._mask = np.packbits(allowed, bitorder="little").tobytes()

    def emit(self, edits: LogitEdits, row: int) -> None:
        edits.masks.append((row, self._mask))


class MinTokens(HistoryProcessor):
    def __init__(self, count: int, stop_ids: Collection[int]) -> None:
        super().__init__()
        self._count = count
        self._stop_ids = stop_ids

    def emit(self, edits: LogitEdits, row: int) -> None:
        if len(self.output) < self._count:
            edits.bans.update((row, token) for token in self._stop_ids)


class BadWords(HistoryProcessor):
    """Bans the last token of each word whose other tokens the output ends with."""

    def __init__(self, words: Collection[tuple[int, ...]]) -> None:
        super().__init__()
        self._endings: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in words:
            self._endings[word[:-1]].append(word[-1])
        self._lengths = {len(start) for start in self._endings}

    def emit(self, edits: LogitEdits, row: int) -> None:
        for length in self._lengths:
            if length <= len(self.output):
                start = tuple(self.output[len(self.output) - length :])
                edits.bans.update((row, token) for token in self._endings.get(start, ()))


class Penalties(HistoryProcessor):
    """The repetition penalty covers the prompt and the output; presence and frequency, the output alone."""

    def __init__(self, params: SamplingParams, prompt: list[int]) -> None:
        super().__init__()
        self._params = params
        seen = dict.fromkeys(prompt if params.repetition_penalty != 1 else ())
        self._from_prompt = len(seen)
        self._index_of = {token: index for index, token in enumerate(seen)}  # in order of first appearance
        self._ids = np.array([*seen, 0], dtype=np.int32)  # grows by doubling, as `_counts` does
        self._counts = np.zeros(len(self._ids), dtype=np.float32)

    def advance(self, token: int) -> None:
        super().advance(token)
        index = self._index_of.setdefault(token, len(self._index_of))
        if index == len(self._ids):
            self._ids, self._counts = np.pad(self._ids, (0, index)), np.pad(self._counts, (0, index))
        self._ids[index] = token
        self._counts[index] += 1

    def rewind(self, count: int) -> None:
        for _ in range(count):
            token = self.output.pop()
            index = self._index_of[token]
            self._counts[index] -= 1
            if self._counts[index] == 0 and index >= self._from_prompt:
                del self._index_of[token]  # it was the latest to appear, so the indices stay contiguous

    def emit(self, edits: LogitEdits, row: int) -> None:
        params, counts = self._params, self._counts[: len(self._index_of)]
        offsets = counts * np.float32(-params.frequency_penalty)
        if params.presence_penalty:
            offsets -= np.minimum(counts, 1) * np.float32(params.presence_penalty)
        edits.penalties.append(
            LogitAdjustment(row, self._ids[: len(counts)].copy(), params.repetition_penalty, offsets)
        )
