"""Runs the model on a step. Every rank has a runner, and rank 0 repeats each of its calls to the others.

A step runs in one of three ways, with the same result: as a CUDA graph, padded up to a captured size;
as an op list that the CPU kernels recorded for its exact shape; or op by op.

In a pipeline, the earlier stages run a step when it starts, and the last one when the driver asks to finish it.
"""

import functools
import logging
from collections import deque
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
_NO_LIMIT = 1 << 62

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
        self.is_last_stage = group.stage == group.num_stages - 1
        self.num_states = 0  # slots of recurrent state
        largest_state = group.all_reduce_max(model.state_bytes) if group.num_stages > 1 else model.state_bytes
        if largest_state:  # though this stage may have none
            own = count_state_slots(device, limits, model.state_bytes) if model.state_bytes else _NO_LIMIT
            self.num_states = group.all_reduce_min(own)
            if group.rank == 0:
                size = format_bytes(largest_state)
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
        scales = model.layer_groups.scales if len(self.windows) > 1 else (1,)
        self._inputs = InputBuffers(device, limits, scales, recurrent=self.num_states > 0, encoder=model.is_encoder)
        self._started: deque[StepInput] = deque()  # on the last stage: steps that it has yet to run
        self._ran_early: deque[tuple[Tensor, list[int]]] = deque()  # their `hidden` and adapters, until `finish`
        self._logits = torch.empty((self.max_logit_rows * self.is_last_stage, model.vocab_size), device=device.torch)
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

    def start(self, step: StepInput) -> None:
        """Sends a step into the pipeline, without waiting for any stage."""
        self.group.send_to_followers((ModelRunner._start_locally, step))
        self._start_locally(step)

    def finish(self) -> None:
        """Brings the oldest step that was started to its end, for `hidden` and `logits`."""
        self._tell_last_stage(ModelRunner._finish_locally)
        self._finish_locally()

    def logits(self, start: int, stop: int) -> Tensor:
        """[rows, vocabulary] fp32 for these rows of `hidden`. The next call overwrites them."""
        if stop > start:
            self._tell_last_stage(ModelRunner.logits_locally, start, stop)
        return self.logits_locally(start, stop)

    def write_adapter(self, slot: int, adapter: LoadedAdapter) -> None:
        self.on_every_rank(ModelRunner._write_adapter_locally, slot, adapter)

    def on_every_rank(self, function: Callable[..., T], *arguments: object) -> T:
        """Calls `function(runner, *arguments)` with each rank's runner, and returns the result of this one.

        Each rank first runs its part of the steps that were started.
        """
        self.group.send_to_followers((ModelRunner._after_started_steps, function, *arguments))
        return self._after_started_steps(function, *arguments)

    def scatter(self, parts: list[bytes], function: Callable[..., T], *arguments: object) -> T:
        """As `on_every_rank`, with each rank's own part as the last argument. No rank is sent another's."""
        self.group.send_to_followers((ModelRunner._with_own_part, None, function, *arguments))
        return self._with_own_part(parts, function, *arguments)

    def follow(self) -> None:
        """On the other ranks: repeats rank 0's calls until it closes the group."""
        while (call := self.group.receive_from_driver()) is not None:
            function, *arguments = call
            function(self, *arguments)

    def forward_locally(self, step: StepInput, last_samples: Tensor | None = None, *, eager: bool = False) -> None:
        """`forward` without telling the other ranks, for when each of them makes the same call."""
        # Transfers stay outside graphs and recordings, and leave out the padding.
        if self.group.stage > 0:
            self.group.receive_from_previous_stage(self.model.inbox[: len(step.token_ids)])
        self._run_own_layers(step, last_samples, eager)
        if not self.is_last_stage:
            self.group.send_to_next_stage(self.model.outbox[: len(step.token_ids)])

    def logits_locally(self, start: int, stop: int) -> Tensor:
        """`logits` without telling the other ranks. Ahead of the last stage, it has no rows."""
        logits = self._logits[: stop - start]
        if len(logits):
            self.model.compute_logits(logits, self.hidden[start:stop], self._output_adapters[start:stop])
        return logits

    def _run_started_steps(self) -> None:
        """Runs this rank's part of every step in flight, and keeps the results for `finish`."""
        while self._started:
            self.forward_locally(step := self._started.popleft())
            self._ran_early.append((self.hidden[: len(step.output_rows)].clone(), self._output_adapters))

    def _tell_last_stage(self, *call: object) -> None:
        """The other stages get the call too, and have nothing to do for it."""
        if self.group.stage_size > 1:
            self.group.send_to_followers(call)

    def _start_locally(self, step: StepInput) -> None:
        if self.is_last_stage:
            self._started.append(step)
        else:
            self.forward_locally(step)

    def _finish_locally(self) -> None:
        if self._ran_early:
            hidden, self._output_adapters = self._ran_early.popleft()
            self.hidden[: len(hidden)] = hidden
        elif self._started:
            self.forward_locally(self._started.popleft())

    def _after_started_steps(self, function: Callable[..., T], *arguments: object) -> T:
        self._run_started_steps()
        return function(self, *arguments)

    def _with_own_part(self, parts: list[bytes] | None, function: Callable[..., T], *arguments: object) -> T:
        self._run_started_steps()  # or a stage that waits to hand one on would never join the scatter
        return function(self, *arguments, self.group.scatter_from_driver(parts))

    def _run_own_layers(self, step: StepInput, last_samples: Tensor | None, eager: bool) -> None:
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
