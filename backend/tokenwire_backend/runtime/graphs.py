"""CUDA graphs of decode steps. One is captured for each bucket size, and a step is padded up to the next bucket."""

from bisect import bisect_left
from collections.abc import Callable

from tokenwire_backend.engine.step import StepInput
from tokenwire_backend.runtime.inputs import StepLimits, StepShape

_MAX_GRAPH_TOKENS = 512  # a larger step keeps the device busy for longer than its launches take

Replay = Callable[[], None]


class GraphSet:
    def __init__(self) -> None:
        self._replays: dict[StepShape, Replay] = {}
        self._buckets: dict[int, list[StepShape]] = {}  # by max_query_len; the keys and each list ascend

    def __len__(self) -> int:
        return len(self._replays)

    def __getitem__(self, shape: StepShape) -> Replay:
        return self._replays[shape]

    def capture(self, limits: StepLimits, capture_step: Callable[[StepShape], Replay]) -> None:
        """Captures steps with and without drafts, at each bucket size."""
        for query_len in sorted({1, 1 + limits.max_drafts}):
            largest = min(limits.max_seqs * query_len, limits.max_tokens, _MAX_GRAPH_TOKENS)
            shapes = [StepShape(size, min(size, limits.max_seqs), size, query_len) for size in bucket_sizes(largest)]
            for shape in reversed(shapes):  # largest first, so that the smaller graphs reuse its memory
                self._replays[shape] = capture_step(shape)
            self._buckets[query_len] = shapes

    def bucket_for(self, step: StepInput) -> StepShape | None:
        """The smallest captured shape that holds the step, if any does."""
        for query_len, shapes in self._buckets.items():
            if max(step.query_lens) <= query_len and len(step.token_ids) <= shapes[-1].tokens:
                return shapes[bisect_left(shapes, (len(step.token_ids),))]
        return None

    def clear(self) -> None:
        self._replays.clear()
        self._buckets.clear()


def bucket_sizes(largest: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, largest, 32)]
    return [*(size for size in sizes if size < largest), largest]
