"""Runs the model on a step. Every rank has a runner, and rank 0 repeats each of its calls to the others.

A step runs in one of three ways, with the same result: as a CUDA graph, padded up to a captured size;
as an op list that the CPU kernels recorded for its exact shape; or op by op.
"""

import functools
import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from tokenwire.errors import ErrorCode, RequestError
from tokenwire_backend.engine.step import StepInput
from tokenwire_backend.layers.images import StepImages
from tokenwire_backend.models.base import CausalLM
from tokenwire_backend.parallel import TensorParallelGroup
from tokenwire_backend.runtime.device import Device
from tokenwire_backend.runtime.graphs import GraphSet, Replay
from tokenwire_backend.runtime.inputs import InputBuffers, StepLimits, StepShape
from tokenwire_backend.runtime.sizing import count_state_slots, format_bytes
from tokenwire_backend.weights.loaded_adapter import LoadedAdapter
from tokenwire_kernels.ops import Kernels

log = logging.getLogger(__name__)

_MAX_RECORDINGS = 128

T = TypeVar("T")


class ModelRunner:
    def __init__(
        self,
        model: CausalLM,
        kernels: Kernels,
        device: Device,
        group: TensorParallelGroup,
        limits: StepLimits,
        *,
        eager: bool,
    ) -> None:
        self.model = model
        self.kernels = kernels
        self.device = device
        self.group = group
        self.limits = limits
        self.caches: list[Any] = []
        self.windows = model.cache_windows  # of each group of layers
        self.num_states = 0  # slots of recurrent state
        if model.state_bytes:
            self.num_states = group.all_reduce_min(count_state_slots(device, limits, model.state_bytes))
            if group.rank == 0:
                size = format_bytes(model.state_bytes)
                log.info(
                    "Running sequences, their drafts and saved prefixes share %d states of %s", self.num_states, size
                )
        device.untouched_bytes = 0 if device.asynchronous else self.num_states * model.state_bytes
        self.graphs = GraphSet()
        self.replays = 0
        self.max_logit_rows = max(limits.max_samples, 16)
        self.staged_weights: Future[Any] | None = None  # during an update of the weights
        self._eager = eager
        self._slots_with_copies: frozenset[int] = frozenset()
        self._output_adapters: list[int] = []  # of the last step
        self._inputs = InputBuffers(
            device, limits, len(self.windows), recurrent=self.num_states > 0, encoder=model.is_encoder
        )
        self._logits = torch.empty((self.max_logit_rows, model.vocab_size), device=device.torch)
        self._recording = functools.lru_cache(_MAX_RECORDINGS)(self._record)

    @property
    def hidden(self) -> Tensor:
        """The last step's hidden states, in the order of its `output_rows`."""
        return self.model.hidden

    def allocate_cache(self, num_blocks: int, dtype: torch.dtype) -> None:
        self.graphs.clear()
        self._recording.cache_clear()
        self.caches = []  # frees the old cache before the new one is made
        self.caches = self.model.new_caches(num_blocks, self.limits.block_size, dtype, self.num_states)

    def capture_graphs(self) -> None:
        self.graphs.capture(self.limits, self._capture)

    def forward(self, step: StepInput, last_samples: Tensor | None = None) -> None:
        self.group.send_to_followers((ModelRunner.forward_locally, step))
        self.forward_locally(step, last_samples)

    def logits(self, start: int, stop: int) -> Tensor:
        """[rows, vocabulary] fp32 for these rows of `hidden`. The next call overwrites them."""
        if stop > start:
            self.group.send_to_followers((ModelRunner.logits_locally, start, stop))
        return self.logits_locally(start, stop)

    def write_adapter(self, slot: int, adapter: LoadedAdapter) -> None:
        self.on_every_rank(ModelRunner._write_adapter_locally, slot, adapter)

    def on_every_rank(self, function: Callable[..., T], *arguments: object) -> T:
        """Calls `function(runner, *arguments)` with each rank's runner, and returns the result of this one."""
        self.group.send_to_followers((function, *arguments))
        return function(self, *arguments)

    def follow(self) -> None:
        """On the other ranks: repeats rank 0's calls until it closes the group."""
        while (call := self.group.receive_from_driver()) is not None:
            function, *arguments = call
            function(self, *arguments)

    def forward_locally(self, step: StepInput, last_samples: Tensor | None = None, *, eager: bool = False) -> None:
        """`forward` without telling the other ranks, for when each of them makes the same call."""
        max_query_len = 1 << (max(step.query_lens) - 1).bit_length()  # rounded up, so that more steps share a recording
        exact = StepShape(len(step.token_ids), len(step.query_lens), len(step.output_rows), max_query_len)
        # An adapter's own table or bias adds ops, which no graph has.
        copies = self._slots_with_copies and self._slots_with_copies.intersection(step.adapters)
        bucket = None if copies or step.images else self.graphs.bucket_for(step)
        shape = bucket or exact
        self._inputs.load(step, shape)
        self._output_adapters = step.output_adapters()
        if step.in_flight_at:
            if last_samples is not None:
                self._inputs.fill_in_flight(step, last_samples)
            self.group.broadcast(self._inputs.filled_on_device(step))
        if step.images:
            batch = self._inputs.batch(shape)
            images = StepImages(step.images, batch.positions)
            self.model.run(replace(batch, visible_ends=images.visible_ends), self.caches, copies, images)
            return
        replay = None if eager or self._eager else self.graphs[bucket] if bucket else self._recording(exact, copies)
        if replay is None:
            self._launch(shape, copies)
        else:
            self.replays += 1
            replay()

    def logits_locally(self, start: int, stop: int) -> Tensor:
        """`logits` without telling the other ranks."""
        logits = self._logits[: stop - start]
        if stop > start:
            self.model.compute_logits(logits, self.hidden[start:stop], self._output_adapters[start:stop])
        return logits

    def _write_adapter_locally(self, slot: int, adapter: LoadedAdapter) -> None:
        self.model.store.write_adapter(slot, adapter)
        if slot in self._slots_with_copies:
            self._recording.cache_clear()  # some hold the last adapter's copies
        self._slots_with_copies = self.model.store.slots_with_copies

    def _capture(self, shape: StepShape) -> Replay:
        self._inputs.load(StepInput([], [], [], [], [], [], 0), shape)  # only padding, which writes no cache
        self._launch(shape)  # compiles the kernels and allocates scratch memory, which a capture must not do
        return self.device.capture(functools.partial(self._launch, shape))

    def _record(self, shape: StepShape, slots_with_copies: frozenset[int]) -> Replay | None:
        return self.kernels.record(functools.partial(self._launch, shape, slots_with_copies))

    def _launch(self, shape: StepShape, slots_with_copies: frozenset[int] = frozenset()) -> None:
        self.model.run(self._inputs.batch(shape), self.caches, slots_with_copies)


def not_finite_error() -> RequestError:
    return RequestError(
        "the model computed NaN or infinity for this prompt; if it runs in float16, try --dtype bfloat16",
        code=ErrorCode.FAILED,
    )
