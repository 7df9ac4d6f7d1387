"""Runs the model on a step. Every rank has a runner; rank 0 repeats each call to the others.

A step runs in one of three ways, with the same result: as a CUDA graph, padded up to the next
captured size; as an op list that the CPU kernels recorded for its exact shape; or op by op.
"""

import functools
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenwire_backend.device import Device
from tokenwire_backend.inputs import Inputs, Shape
from tokenwire_backend.models import Decoder
from tokenwire_backend.parallel import Group
from tokenwire_backend.step import Step
from tokenwire_kernels.ops import Kernels, KVCache

_MAX_GRAPH_TOKENS = 512  # past this the device is busy for longer than the launches take
_MAX_RECORDINGS = 128


@dataclass(frozen=True)
class Capacity:
    """The most that a step may hold."""

    max_tokens: int
    max_seqs: int
    max_len: int
    block_size: int
    max_drafts: int = 0

    @property
    def max_samples(self) -> int:
        return min(self.max_tokens, self.max_seqs * (1 + self.max_drafts))


class Runner:
    def __init__(
        self, decoder: Decoder, kernels: Kernels, device: Device, group: Group, capacity: Capacity, *, eager: bool
    ) -> None:
        self.decoder = decoder
        self.kernels = kernels
        self.device = device
        self.group = group
        self.capacity = capacity
        self.caches: list[KVCache] = []
        self.replays = 0
        self.max_logit_rows = max(capacity.max_samples, 16)
        self._eager = eager
        self._inputs = Inputs(
            device,
            max_tokens=capacity.max_tokens,
            max_seqs=capacity.max_seqs,
            max_len=capacity.max_len,
            block_size=capacity.block_size,
        )
        self._logits = torch.empty((self.max_logit_rows, decoder.spec.vocab_size), device=device.torch)
        self._graphs: dict[Shape, Callable[[], None]] = {}
        self._graph_shapes: dict[int, list[Shape]] = {}  # by max_query_len; both ascending
        self._recording = functools.lru_cache(_MAX_RECORDINGS)(self._record)

    @property
    def hidden(self) -> Tensor:
        """The last step's hidden states, in the order of its `output_rows`."""
        return self.decoder.hidden

    @property
    def num_graphs(self) -> int:
        return len(self._graphs)

    def allocate_cache(self, num_blocks: int, dtype: torch.dtype) -> None:
        self.drop_graphs()
        self._recording.cache_clear()
        self.caches = []  # first, so that the old cache and the new are never both there
        size = self.capacity.block_size
        self.caches = [self.kernels.new_cache(num_blocks, size, heads, dtype) for heads in self.decoder.heads]

    def forward(self, step: Step, last_samples: Tensor | None = None) -> None:
        self.group.share(step)
        self.run(step, last_samples)

    def logits(self, start: int, stop: int) -> Tensor:
        """[rows, vocabulary] fp32 for these rows of `hidden`. The next call overwrites them."""
        if stop > start:
            self.group.share((start, stop))
        return self.project(start, stop)

    def follow(self) -> None:
        """On the other ranks: repeats rank 0's calls until it closes the group."""
        while (call := self.group.receive()) is not None:
            if isinstance(call, Step):
                self.run(call)
            else:
                self.project(*call)

    def run(self, step: Step, last_samples: Tensor | None = None, *, eager: bool = False) -> None:
        """`forward` on this rank alone, for when every rank makes the same call."""
        # Rounding the query length up lets more steps share a recording.
        longest = 1 << (max(step.query_lens) - 1).bit_length()
        exact = Shape(len(step.token_ids), len(step.query_lens), len(step.output_rows), longest)
        padded = self._graph_shape(step)
        shape = padded or exact
        self._inputs.load(step, shape)
        if step.unknown_at:
            if last_samples is not None:
                self._inputs.fill_unknown(step, last_samples)
            self.group.broadcast(self._inputs.token_ids[: exact.tokens])
        replay = None if eager or self._eager else self._graphs[padded] if padded else self._recording(exact)
        if replay is None:
            self._launch(shape)
        else:
            self.replays += 1
            replay()

    def project(self, start: int, stop: int) -> Tensor:
        """`logits` on this rank alone."""
        logits = self._logits[: stop - start]
        if stop > start:
            self.decoder.logits(logits, self.hidden[start:stop])
        return logits

    def capture_graphs(self) -> None:
        """Captures decode steps, with and without drafts, at each bucketed size."""
        capacity = self.capacity
        for query_len in sorted({1, 1 + capacity.max_drafts}):
            most = min(capacity.max_seqs * query_len, capacity.max_tokens, _MAX_GRAPH_TOKENS)
            shapes = [Shape(size, min(size, capacity.max_seqs), size, query_len) for size in bucket_sizes(most)]
            for shape in reversed(shapes):  # largest first, so that the others fit in its share of the pool
                self._inputs.load(Step([], [], [], [], [], [], 0), shape)  # all padding: it writes no cache
                self._launch(shape)  # compiles its kernels, which a capture must not do
                self._graphs[shape] = self.device.capture(functools.partial(self._launch, shape))
            self._graph_shapes[query_len] = shapes

    def drop_graphs(self) -> None:
        self._graphs.clear()
        self._graph_shapes.clear()

    def _graph_shape(self, step: Step) -> Shape | None:
        for query_len, shapes in self._graph_shapes.items():
            if max(step.query_lens) <= query_len and len(step.token_ids) <= shapes[-1].tokens:
                return shapes[bisect_left(shapes, (len(step.token_ids),))]
        return None

    def _record(self, shape: Shape) -> Callable[[], None] | None:
        return self.kernels.record(functools.partial(self._launch, shape))

    def _launch(self, shape: Shape) -> None:
        self.decoder.forward(self._inputs.batch(shape), self.caches)


def bucket_sizes(most: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, most, 32)]
    return [*(size for size in sizes if size < most), most]
