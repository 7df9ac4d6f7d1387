"""CUDA graphs of whole steps. One is captured for each bucket size, and a step is padded up to the next bucket.

There are up to three kinds: for decodes, for decodes with drafts, and for any mix of prompt chunks and decodes. A step
takes the first kind that holds it. All graphs share one pool of memory, which the largest of them sizes.
"""

import contextlib
import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator

from tokenwire_backend.engine.step import StepInput
from tokenwire_backend.runtime.inputs import StepLimits, StepShape

_MAX_DECODE_TOKENS = 512  # a larger step gains nothing from a graph that has no room for prompts
_MIN_MIXED_TOKENS = 8
_GAPS = ((64, 8), (256, 16), (512, 32), (1024, 64), (4096, 128))  # (below this size, buckets are this far apart)

Replay = Callable[[], None]


class GraphSet:
    def __init__(self) -> None:
        self._replays: dict[StepShape, Replay] = {}
        self._kinds: list[list[StepShape]] = []

    def __len__(self) -> int:
        return len(self._replays)

    def __getitem__(self, shape: StepShape) -> Replay:
        return self._replays[shape]

    def capture(self, limits: StepLimits, capture_step: Callable[[StepShape], Replay]) -> None:
        kinds = bucket_shapes(limits)
        with _no_garbage_collection():
            # Largest first, so that the smaller graphs reuse its memory.
            for shape in sorted({shape for shapes in kinds for shape in shapes}, reverse=True):
                self._replays[shape] = capture_step(shape)
        self._kinds = kinds

    def bucket_for(self, step: StepInput) -> StepShape | None:
        """The smallest captured shape that holds the step, if any does."""
        tokens, longest = len(step.token_ids), max(step.query_lens)
        for shapes in self._kinds:
            if tokens <= shapes[-1].tokens:
                shape = shapes[bisect_left(shapes, (tokens,))]
                if longest <= shape.max_query_len and len(step.output_rows) <= shape.output_rows:
                    return shape
        return None

    def clear(self) -> None:
        self._replays.clear()
        self._kinds = []


def bucket_shapes(limits: StepLimits) -> list[list[StepShape]]:
    """The shapes of each kind of graph, in ascending order."""
    kinds = []
    for query_len in sorted({1, 1 + limits.max_drafts}):
        largest = min(limits.max_seqs * query_len, limits.max_tokens, _MAX_DECODE_TOKENS)
        kinds.append([StepShape(size, min(size, limits.max_seqs), size, query_len) for size in bucket_sizes(largest)])
    sizes = [size for size in bucket_sizes(limits.max_tokens) if size >= min(_MIN_MIXED_TOKENS, limits.max_tokens)]
    mixed = [StepShape(size, min(size, limits.max_seqs), min(size, limits.max_samples), size) for size in sizes]
    return [*kinds, mixed]


def bucket_sizes(largest: int) -> list[int]:
    """Padding is under 16 tokens or an eighth of the step, and from 2,048 tokens on under a sixteenth."""
    sizes = [1, 2, 4, 8]
    while (size := sizes[-1]) < largest:
        sizes.append(size + next((gap for end, gap in _GAPS if size < end), (1 << size.bit_length()) // 32))
    return [*(size for size in sizes if size < largest), largest]


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Freeing an old graph or an event during a capture is a CUDA call that spoils the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
