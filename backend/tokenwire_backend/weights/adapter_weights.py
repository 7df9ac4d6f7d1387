"""Turns adapters' saved tensors into what a layer runs: a LoRA stack, or an adapter's own copy of a table or a bias."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from tokenwire_backend.weights.adapters import LoraAdapter
from tokenwire_backend.weights.specs import MatrixSpec
from tokenwire_kernels.ops import LoraStack


def stack_updates(adapters: Sequence[LoraAdapter], spec: MatrixSpec) -> LoraStack | None:
    """Every adapter's update to one matrix, by slot. A fused matrix stacks its parts' A, so its B is block-diagonal."""
    experts = spec.experts or 1
    updates = [
        [adapter.updates.get(part.module.format(expert)) for part in spec.slices]
        for adapter in adapters
        for expert in range(experts)
    ]
    ranks = [{update.source: update.rank for update in each if update} for each in updates]
    if not (widest := max((sum(each.values()) for each in ranks), default=0)):
        return None
    (rows, columns), heights = spec.shape[-2:], [len(part.rows) for part in spec.slices]
    a, b = torch.zeros(len(updates), widest, columns), torch.zeros(len(updates), rows, widest)
    for number, adapter in enumerate(adapters):
        with adapter.files.reading() as read:
            whole = cache(lambda name: read(name, ()))  # stacked experts share their tensors
            for index in range(number * experts, (number + 1) * experts):
                starts = dict(zip(ranks[index], accumulate(ranks[index].values(), initial=0), strict=False))
                targets = torch.split(b[index], heights)
                for part, update, target in zip(spec.slices, updates[index], targets, strict=True):
                    if update:
                        run = slice(starts[update.source], starts[update.source] + update.rank)
                        a[index, run], target[:, run] = update.factors(whole, part)
    return LoraStack(a, b)


def adapted_table(adapter: LoraAdapter, spec: MatrixSpec, base: Callable[[], Tensor]) -> Tensor | None:
    """This rank's rows of the embedding or the head under an adapter, in fp32, or None if it leaves that table alone.

    An adapter may have saved the whole table, a LoRA update to it, or both. `base` reads the model's own.
    """
    [part] = spec.slices
    saved, update = adapter.saved.get(f"{part.module}.weight"), adapter.updates.get(part.module)
    if not saved and not update:
        return None
    with adapter.files.reading() as read:
        table = torch.zeros(spec.shape)
        own_rows = table[: len(part.rows)]
        own_rows.copy_(read(saved, (slice(part.rows.start, part.rows.stop),)) if saved else base()[: len(part.rows)])
        if update:
            a, b = update.factors(lambda name: read(name, ()), part)
            own_rows.addmm_(b, a.float())
    return table


def adapted_bias(adapter: LoraAdapter, parts: Sequence[tuple[str, range]], base: Tensor) -> Tensor | None:
    """A bias under an adapter, or None if it equals `base`. The bias is these rows of these tensors, joined."""
    bias = base.clone()
    with adapter.files.reading() as read:
        for (name, rows), target in zip(parts, torch.split(bias, [len(rows) for _, rows in parts]), strict=True):
            if name in adapter.saved:
                target.copy_(read(adapter.saved[name], (slice(rows.start, rows.stop),)))
    return None if torch.equal(bias, base) else bias
