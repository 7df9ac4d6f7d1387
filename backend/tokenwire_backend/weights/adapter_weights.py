"""Turns an adapter's tensors into what a layer runs: its entries of a LoRA stack, or its own table or bias."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from tokenwire_backend.weights.adapters import LoraAdapter, LoraUpdate
from tokenwire_backend.weights.loaded_adapter import LoadedAdapter
from tokenwire_backend.weights.specs import MatrixSpec, WeightMap
from tokenwire_kernels.ops import LoraStack


@dataclass(frozen=True)
class LoraCapacity:
    """The room that a model keeps for adapters on its device."""

    num_slots: int = 0
    known: Sequence[LoraAdapter] = ()  # each of these fits a slot
    max_rank: int = 0  # so does any other adapter of up to this rank

    def stack_rank(self, spec: MatrixSpec) -> int:
        """A fused matrix stacks its parts' A, so it needs the sum of their ranks. 0 means that it has no stack."""
        if not spec.adaptable:
            return 0
        known = (sum(_ranks(_updates_to(spec, each, expert)).values()) for each in self.known for expert in spec.held)
        return max([self.max_rank * len({part.module for part in spec.slices}), *known])

    def empty_stack(self, spec: MatrixSpec, dtype: torch.dtype) -> LoraStack | None:
        rank = self.stack_rank(spec)
        return _zero_stack(spec, self.num_slots, rank, dtype) if rank else None

    def num_bytes(self, weights: WeightMap, dtype: torch.dtype) -> int:
        sizes = (self.stack_rank(spec) * sum(spec.shape[-2:]) * len(spec.held) for spec in weights.matrices())
        return self.num_slots * sum(sizes) * dtype.itemsize


def slot_updates(adapter: LoadedAdapter, spec: MatrixSpec, rank: int) -> LoraStack:
    """One slot's entries of a matrix's stack: one, or one for each expert. A fused matrix's B is block-diagonal."""
    stack = _zero_stack(spec, 1, rank, torch.float32)
    heights = [len(part.columns if spec.flipped else part.rows) for part in spec.slices]
    for expert, a, b in zip(spec.held, stack.a, stack.b, strict=True):
        updates = _updates_to(spec, adapter, expert)
        ranks = _ranks(updates)
        starts = dict(zip(ranks, accumulate(ranks.values(), initial=0), strict=False))
        for part, update, rows in zip(spec.slices_of(expert), updates, torch.split(b, heights), strict=True):
            if update:
                run = slice(starts[update.source], starts[update.source] + update.rank)
                own_a, own_b = update.factors(adapter.factors.__getitem__, part)
                a[run], rows[:, run] = (own_b.T, own_a.T) if spec.flipped else (own_a, own_b)
    return stack


def adapted_table(adapter: LoadedAdapter, spec: MatrixSpec, base: Callable[[], Tensor]) -> Tensor | None:
    """This rank's rows of the embedding or the head under an adapter, in fp32, or None if it leaves that table alone.

    An adapter may have saved the whole table, a LoRA update to it, or both. `base` reads the model's own.
    """
    [part] = spec.slices
    saved, update = adapter.saved.get(f"{part.module}.weight"), adapter.updates.get(part.module)
    if saved is None and update is None:
        return None
    table = torch.zeros(spec.shape)
    own_rows = table[: len(part.rows)]
    own_rows.copy_(base()[: len(part.rows)] if saved is None else saved[part.rows.start : part.rows.stop])
    if update:
        a, b = update.factors(adapter.factors.__getitem__, part)
        own_rows.addmm_(b, a.float())
    return table


def adapted_bias(adapter: LoadedAdapter, parts: Sequence[tuple[str, range]], base: Tensor) -> Tensor | None:
    """A bias under an adapter, or None if it equals `base`. The bias is these rows of these tensors, joined."""
    bias = base.clone()
    for (name, rows), target in zip(parts, torch.split(bias, [len(rows) for _, rows in parts]), strict=True):
        if name in adapter.saved:
            target.copy_(adapter.saved[name][rows.start : rows.stop])
    return None if torch.equal(bias, base) else bias


def _updates_to(spec: MatrixSpec, adapter: LoraAdapter | LoadedAdapter, expert: int) -> list[LoraUpdate | None]:
    return [adapter.updates.get(part.module.format(expert)) for part in spec.slices]


def _ranks(updates: Sequence[LoraUpdate | None]) -> Mapping[str, int]:
    """Parts that were trained as one module share its A."""
    return {update.source: update.rank for update in updates if update}


def _zero_stack(spec: MatrixSpec, num_slots: int, rank: int, dtype: torch.dtype) -> LoraStack:
    count, (rows, columns) = num_slots * len(spec.held), spec.shape[-2:]
    return LoraStack(torch.zeros(count, rank, columns, dtype=dtype), torch.zeros(count, rows, rank, dtype=dtype))
