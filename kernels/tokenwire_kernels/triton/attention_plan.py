"""Divides a step's attention between programs, on the device, so that one captured grid serves any lengths.

An item is one split of one tile's context, and a program computes it for one KV head. A sequence is split only if its
tiles would each take more than a fair share of the launch's work. So a short turn on a long prefix fills the card, and
so does one long context in a batch of short ones, while an even load is left whole.

The items of split sequences come first, and a tile's splits are neighbours. So an item's index is also its place in
the scratch memory that `_merge` reads.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tokenwire_kernels.ops import TokenBatch
from tokenwire_kernels.triton.language import Pointer, Value, inline, kernel

FIELDS = tl.constexpr(4)  # of an item: its sequence, its tile, its split, and how many splits that tile has
_LANES = tl.constexpr(256)


class Division(NamedTuple):
    """How one launch divides its work. Layers that agree in all of this share a plan."""

    shortest: int  # it takes the sequences with this many new tokens, up to `longest`
    longest: int
    window: int
    shares: int  # the work is divided by this to get a fair share
    min_share: int  # in chunks
    max_splits: int
    fixed_run: int  # above 0, splits are fixed by position in runs of this many chunks, and a tile takes all or one
    group: int
    rows: int
    chunk: int
    max_items: int


def plan_items(batch: TokenBatch, division: Division) -> Tensor:
    """[1 + max_items, FIELDS]. The first row starts with the number of items, and the items follow it."""
    if division not in batch.derived:
        sequences = len(batch.context_lens)
        plan = batch.context_lens.new_empty((1 + division.max_items, FIELDS.value), dtype=torch.int32)
        _plan[(sequences,)](plan, batch.query_starts, batch.context_lens, sequences, *division[:-1])
        batch.derived[division] = plan
    items: Tensor = batch.derived[division]
    return items


@inline
def load_item(plan: Pointer, item: Value) -> tuple[Value, Value, Value, Value]:
    fields = plan + (1 + item) * FIELDS
    return tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)


@kernel("starts", "lengths", "sequences", "shortest", "longest", "window", "shares", "min_share", "max_splits")
def _plan(
    plan: Pointer,
    starts: Pointer,
    lengths: Pointer,
    sequences: Value,
    shortest: Value,
    longest: Value,
    window: Value,
    shares: Value,
    min_share: Value,
    max_splits: Value,
    FIXED_RUN: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Each program writes one sequence's items."""
    own, lane = tl.program_id(0), tl.arange(0, _LANES)
    work = tl.full((), 0, tl.int64)
    for base in range(0, sequences, _LANES):
        tiles, seen, _all = _measure(
            base + lane, starts, lengths, sequences, shortest, longest, window, GROUP, ROWS, CHUNK
        )
        work += tl.sum(tiles.to(tl.int64) * seen, 0)
    share = tl.maximum((work + shares - 1) // shares, min_share).to(tl.int32)

    own_tiles, own_seen, own_all = _measure(
        own, starts, lengths, sequences, shortest, longest, window, GROUP, ROWS, CHUNK
    )
    own_splits = _count_splits(own_seen, own_all, share, max_splits, FIXED_RUN)
    first, total = 0, 0
    for base in range(0, sequences, _LANES):
        tiles, seen, chunks = _measure(
            base + lane, starts, lengths, sequences, shortest, longest, window, GROUP, ROWS, CHUNK
        )
        splits = _count_splits(seen, chunks, share, max_splits, FIXED_RUN)
        is_earlier = tl.where((splits > 1) == (own_splits > 1), base + lane < own, splits > 1)
        first += tl.sum(tl.where(is_earlier, tiles * splits, 0), 0)
        total += tl.sum(tiles * splits, 0)
    if own == 0:
        tl.store(plan, total)

    for base in range(0, own_tiles * own_splits, _LANES):
        index = base + lane
        fields, mask = plan + (1 + first + index) * FIELDS, index < own_tiles * own_splits
        tl.store(fields, own, mask)
        tl.store(fields + 1, own_tiles - 1 - index // own_splits, mask)  # a prompt's last tiles take the longest
        tl.store(fields + 2, index % own_splits, mask)
        tl.store(fields + 3, own_splits, mask)


@inline
def _measure(
    sequence: Value,
    starts: Pointer,
    lengths: Pointer,
    sequences: Value,
    shortest: Value,
    longest: Value,
    window: Value,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[Value, Value, Value]:
    """A sequence's tiles in this launch, about how many chunks each of them sees, and the chunks of its context."""
    mask = sequence < sequences
    count = tl.load(starts + sequence + 1, mask, 0) - tl.load(starts + sequence, mask, 0)
    length = tl.load(lengths + sequence, mask, 0)
    tiles = tl.where((count >= shortest) & (count <= longest), (count * GROUP + ROWS - 1) // ROWS, 0)
    return tiles, (tl.minimum(length, window) + CHUNK - 1) // CHUNK, (length + CHUNK - 1) // CHUNK


@inline
def _count_splits(seen: Value, chunks: Value, share: Value, max_splits: Value, FIXED_RUN: tl.constexpr) -> Value:
    """A split holds at least a share, so there are no more split items than shares. With fixed splits a tile does."""
    splits = seen // share
    if FIXED_RUN > 0:
        splits = tl.where(splits > 0, (chunks + FIXED_RUN - 1) // FIXED_RUN, 1)
    return tl.maximum(tl.minimum(splits, max_splits), 1)
