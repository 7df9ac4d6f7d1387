"""What a layer gets to run one step with: the batch, its cache, the kernels and scratch memory."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from tokenwire_backend.layers.base import Layer
from tokenwire_backend.layers.images import StepImages
from tokenwire_backend.parallel import TensorParallelGroup
from tokenwire_kernels.ops import Kernels, TokenBatch

W = TypeVar("W")


class NoOutputRows(Exception):
    """Ends a forward pass early: every token is cached, and the step needs no hidden state."""


class Workspace:
    """The buffers that all steps share. They never move, so a recorded step stays valid."""

    def __init__(
        self, kernels: Kernels, group: TensorParallelGroup, dtype: torch.dtype, max_tokens: int, *, padded_steps: bool
    ) -> None:
        self.kernels = kernels
        self.group = group
        self.dtype = dtype  # of activations
        self.all_rows = torch.arange(max_tokens, dtype=torch.int32, device=kernels.device)
        # Ops read a step's padding rows, which nothing may have written yet. Those must not hold NaN.
        self._allocate = torch.zeros if padded_steps else torch.empty
        self._buffers: dict[tuple[str, int, torch.dtype], Tensor] = {}

    def buffer(self, name: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """[max_tokens, width], allocated on first use."""
        key = (name, width, dtype or self.dtype)
        if key not in self._buffers:
            self._buffers[key] = self._allocate(len(self.all_rows), width, dtype=key[2], device=self.kernels.device)
        return self._buffers[key]


class StepContext:
    def __init__(
        self,
        workspace: Workspace,
        batch: TokenBatch,
        caches: Mapping[Layer, Any],
        *,
        last_stateful_layer: Layer | None,
        may_drop_rows: bool,
        slots_with_copies: Collection[int] = (),
        images: StepImages | None = None,
    ) -> None:
        self.kernels = workspace.kernels
        self.batch = batch
        self.caches = caches
        self.images = images
        self.adapters: Tensor | None = batch.adapters  # each row's adapter slot
        self._workspace = workspace
        self._last_stateful_layer = last_stateful_layer
        self._may_drop_rows = may_drop_rows and not slots_with_copies and not images
        self._slots_with_copies = slots_with_copies
        self._num_rows = len(batch.token_ids)
        self._dropped_rows = False
        self._scratch: dict[tuple[str, int], Tensor] = {}
        self._gathered: dict[str, Tensor] = {}

    def scratch(self, name: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """[T, width] for a layer's result. The next layer that asks for the same name overwrites it."""
        if (name, width) not in self._scratch:
            self._scratch[name, width] = self._workspace.buffer(name, width, dtype)[: self._num_rows]
        return self._scratch[name, width]

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums `x` over the ranks of this stage, in place."""
        group = self._workspace.group
        if group.stage_size > 2 and self.kernels.batch_invariant:
            # Float addition is not associative: with over two ranks, sum in rank order.
            kernels = self.kernels
            terms = self._workspace.buffer("partial sums", group.stage_size * x.shape[1]).view(-1)
            kernels.between_ops(lambda: kernels.sum_in_order(x, group.all_gather(x, terms)))
        elif group.stage_size > 1:
            self.kernels.between_ops(partial(group.all_reduce, x))
        return x

    def under_each_adapter(self, copies: Mapping[int, W], out: Tensor) -> Iterator[tuple[W, Tensor]]:
        """For each adapter in the step that has its own copy of a weight: that copy, and a tensor for the result.

        The adapter's rows of that tensor then replace those of `out`.
        """
        for slot in self._slots_with_copies:
            if slot in copies:
                adapted = self.scratch("adapted", out.shape[1])
                yield copies[slot], adapted
                self.kernels.between_ops(partial(_copy_rows_of, slot, self.batch.adapters, adapted, out))

    def state_written(self, layer: Layer) -> None:
        """A stateful layer calls this once it has cached the step's tokens."""
        if layer is self._last_stateful_layer and not len(self.batch.output_rows):
            raise NoOutputRows

    def tokens_mixed(self, layer: Layer) -> None:
        """A stateful layer calls this once it has its result.

        After the last such layer no token affects another, so the step goes on with its output rows alone.
        """
        num_outputs = len(self.batch.output_rows)
        if layer is self._last_stateful_layer and self._may_drop_rows and num_outputs < self._num_rows:
            self._dropped_rows, self._num_rows, self.adapters = True, num_outputs, None
            self._scratch.clear()

    def live_rows(self, name: str, x: Tensor) -> Tensor:
        """The rows of `x` that the step still computes: all T of them, or a copy of its R output rows."""
        if not self._dropped_rows:
            return x
        if name not in self._gathered:
            self._gathered[name] = self.scratch(f"output rows of {name}", x.shape[1])
            self.kernels.gather(self._gathered[name], x, self.batch.output_rows)
        return self._gathered[name]

    def write_output(self, out: Tensor, hidden: Tensor) -> None:
        """Copies the output rows of the last layer's result to the start of `out`."""
        rows = self._workspace.all_rows[: self._num_rows] if self._dropped_rows else self.batch.output_rows
        self.kernels.gather(out[: len(rows)], hidden, rows)


def _copy_rows_of(slot: int, adapters: Tensor, source: Tensor, out: Tensor) -> None:
    torch.where((adapters == slot)[:, None], source, out, out=out)
