"""The built-in logits processors.

What a processor does depends only on the request and the output so far, drafts included. `advance` and
`rewind` keep its state in step with that output. It never touches the logits: it adds to `LogitEdits`,
and the sampler applies the edits of all rows with one op of each kind.
"""

import copy
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenwire_backend.engine.request import SamplingParams

_MAX_SPARSE_BIAS = 1024  # a bias on more tokens than this is quicker to add as a whole row


class LogitAdjustment(NamedTuple):
    """For distinct `ids` of one row: the arguments of `Kernels.adjust`."""

    row: int
    ids: NDArray[np.int32]
    penalty: float
    offsets: NDArray[np.float32]


class LogitCall(NamedTuple):
    """A user's own code, which changes one row in place."""

    row: int
    function: Callable[[Tensor, bool], str | None]  # takes the row and whether it is a copy; may return a failure
    on_device: bool


class NeedsDevice(Exception):
    """A call was given a copy of its row on the host, and mixed it with tensors of its own on the device."""


@dataclass
class LogitEdits:
    """What the processors want done to one step's logits, in the order in which it is done."""

    biases: list[LogitAdjustment] = field(default_factory=list)
    dense_biases: list[tuple[int, NDArray[np.float32]]] = field(default_factory=list)  # (row, an offset for each id)
    penalties: list[LogitAdjustment] = field(default_factory=list)
    calls: list[LogitCall] = field(default_factory=list)
    bans: list[tuple[int, NDArray[np.int32]]] = field(default_factory=list)  # (row, ids)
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

    @abstractmethod
    def fork(self) -> Self:
        """A processor for another choice of the request, sharing all that never changes. Call it before `advance`."""

    def is_ready(self, *, token_in_flight: bool) -> bool:
        """Whether `emit` will be quick for the next token. If not, the sequence sits out this step and asks again.

        With `token_in_flight`, one more `advance` comes before that `emit`.
        """
        return True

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

    def fork(self) -> Self:
        other = copy.copy(self)
        other.output = []
        return other


class LogitBias(HistoryProcessor):
    def __init__(self, bias: Mapping[int, float]) -> None:
        super().__init__()
        self._ids = np.fromiter(bias.keys(), dtype=np.int32)
        self._offsets = np.fromiter(bias.values(), dtype=np.float32)
        self._dense: NDArray[np.float32] | None = None
        if len(bias) > _MAX_SPARSE_BIAS:
            self._dense = np.zeros(self._ids.max() + 1, dtype=np.float32)
            self._dense[self._ids] = self._offsets

    def emit(self, edits: LogitEdits, row: int) -> None:
        if self._dense is None:
            edits.biases.append(LogitAdjustment(row, self._ids, 1.0, self._offsets))
        else:
            edits.dense_biases.append((row, self._dense))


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
        self._stop_ids = np.fromiter(stop_ids, dtype=np.int32)

    def emit(self, edits: LogitEdits, row: int) -> None:
        if len(self.output) < self._count:
            edits.bans.append((row, self._stop_ids))


class BadWords(HistoryProcessor):
    """Bans the last token of each word whose other tokens the output ends with.

    Those other tokens are kept backwards in a trie, so a step walks back only as far as the output matches a word.
    """

    def __init__(self, words: Collection[tuple[int, ...]]) -> None:
        super().__init__()
        self._edges: dict[int, int] = {}  # from `_edge(node, token)` to the next node; the root is 0
        last_tokens: defaultdict[int, set[int]] = defaultdict(set)
        for word in words:
            node = 0
            for token in reversed(word[:-1]):
                node = self._edges.setdefault(_edge(node, token), len(self._edges) + 1)
            last_tokens[node].add(word[-1])
        self._banned = {node: np.fromiter(tokens, dtype=np.int32) for node, tokens in last_tokens.items()}

    def emit(self, edits: LogitEdits, row: int) -> None:
        node: int | None = 0
        history = reversed(self.output)
        while node is not None:
            if node in self._banned:
                edits.bans.append((row, self._banned[node]))
            token = next(history, None)
            node = None if token is None else self._edges.get(_edge(node, token))


class Penalties(HistoryProcessor):
    """The repetition penalty covers the prompt and the output; presence and frequency, the output alone."""

    def __init__(self, params: SamplingParams, prompt: list[int]) -> None:
        super().__init__()
        self._params = params
        # Each distinct token has an index into `_ids` and `_counts`, in order of first appearance.
        distinct = dict.fromkeys(prompt if params.repetition_penalty != 1 else ())
        self._in_prompt = {token: index for index, token in enumerate(distinct)}
        self._in_output_only: dict[int, int] = {}
        self._ids = np.array([*distinct, 0], dtype=np.int32)  # grows by doubling, as `_counts` does
        self._counts = np.zeros(len(self._ids), dtype=np.float32)

    def advance(self, token: int) -> None:
        super().advance(token)
        index = self._in_prompt.get(token)
        if index is None:
            index = self._in_output_only.setdefault(token, len(self._in_prompt) + len(self._in_output_only))
        if index == len(self._ids):
            self._ids, self._counts = np.pad(self._ids, (0, index)), np.pad(self._counts, (0, index))
        self._ids[index] = token
        self._counts[index] += 1

    def rewind(self, count: int) -> None:
        for _ in range(count):
            token = self.output.pop()
            index = self._in_prompt[token] if token in self._in_prompt else self._in_output_only[token]
            self._counts[index] -= 1
            if self._counts[index] == 0:
                self._in_output_only.pop(token, None)  # it was the latest to appear, so the indices stay contiguous

    def fork(self) -> Self:
        other = super().fork()
        other._in_output_only, other._ids, other._counts = {}, self._ids.copy(), self._counts.copy()
        return other

    def emit(self, edits: LogitEdits, row: int) -> None:
        params, counts = self._params, self._counts[: len(self._in_prompt) + len(self._in_output_only)]
        offsets = counts * np.float32(-params.frequency_penalty)
        if params.presence_penalty:
            offsets -= np.minimum(counts, 1) * np.float32(params.presence_penalty)
        ids = self._ids[: len(counts)].copy()
        edits.penalties.append(LogitAdjustment(row, ids, params.repetition_penalty, offsets))


def _edge(node: int, token: int) -> int:
    """One integer, which takes a third of the memory of a pair."""
    return node << 32 | token
