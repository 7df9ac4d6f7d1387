"""Copies blocks and recurrent states between the device and the host, as they lie in memory. It runs between steps.

The bytes of one block are those of each rank in turn, and a rank's are those of each of its cache tensors in turn.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenwire_backend.runtime.runner import ModelRunner
from tokenwire_kernels.arguments import KVCache, LatentCache

_WORD = torch.int32  # torch copies indexed rows element by element, so wider elements are faster

Rows = NDArray[np.uint8]


class BlockCopier:
    """For the paged caches, or with `states` for the slots of recurrent state. `count` is how many there are."""

    def __init__(self, runner: ModelRunner, count: int, *, states: bool) -> None:
        self._runner = runner
        self._kind = count, states
        self._rank_bytes = runner.on_every_rank(_row_bytes, *self._kind)
        self.row_bytes = sum(self._rank_bytes)

    def read(self, ids: list[int]) -> Callable[[], Rows]:
        """Starts the copy, after which the blocks may be overwritten. Any thread may call the result to wait for it."""
        if len(self._rank_bytes) == 1:
            download = self._runner.device.download(_gather(self._runner, ids, *self._kind))
            return lambda: download()[0].view(np.uint8)
        parts = self._runner.on_every_rank(_read_on_rank, ids, *self._kind)
        return lambda: np.hstack([np.frombuffer(part, np.uint8).reshape(len(ids), -1) for part in parts])

    def write(self, ids: list[int], rows: Rows) -> None:
        if len(self._rank_bytes) == 1:
            _scatter(self._runner, ids, rows, *self._kind)
            return
        parts = [rows[:, start:stop].tobytes() for start, stop in pairwise(accumulate(self._rank_bytes, initial=0))]
        self._runner.scatter(parts, _write_on_rank, ids, *self._kind)


def _tensors(runner: ModelRunner, count: int, states: bool) -> list[Tensor]:
    """This rank's memory of that kind, each piece once, as [count, words]."""
    found: list[Tensor] = []
    for cache in runner.caches:
        if isinstance(cache, KVCache | LatentCache):
            found += [] if states else [cache.keys, cache.values] if isinstance(cache, KVCache) else [cache.rows]
        elif states:
            found += [cache] if isinstance(cache, Tensor) else cache
    distinct = {(tensor.data_ptr(), tensor.nbytes): tensor for tensor in found}
    return [tensor.view(count, -1).view(_WORD) for tensor in distinct.values()]


def _row_bytes(runner: ModelRunner, count: int, states: bool) -> list[int]:
    own = sum(tensor.shape[1] for tensor in _tensors(runner, count, states)) * _WORD.itemsize
    return [int.from_bytes(part) for part in runner.group.gather_to_driver(own.to_bytes(8))]


def _gather(runner: ModelRunner, ids: Sequence[int], count: int, states: bool) -> Tensor:
    index = runner.device.upload(np.array(ids, np.int64))
    nothing = torch.empty((len(ids), 0), dtype=_WORD, device=runner.device.torch)  # a stage may have no such layer
    return torch.cat([nothing, *(tensor.index_select(0, index) for tensor in _tensors(runner, count, states))], 1)


def _scatter(runner: ModelRunner, ids: Sequence[int], rows: Rows, count: int, states: bool) -> None:
    if tensors := _tensors(runner, count, states):
        index, words = runner.device.upload(np.array(ids, np.int64)), runner.device.upload(rows.view(np.int32))
        for tensor, part in zip(tensors, torch.split(words, [each.shape[1] for each in tensors], 1), strict=True):
            tensor.index_copy_(0, index, part)


def _read_on_rank(runner: ModelRunner, ids: list[int], count: int, states: bool) -> list[bytes]:
    return runner.group.gather_to_driver(runner.device.download(_gather(runner, ids, count, states))()[0].tobytes())


def _write_on_rank(runner: ModelRunner, ids: list[int], count: int, states: bool, part: bytes) -> None:
    rows = np.frombuffer(bytearray(part), np.uint8).reshape(len(ids), len(part) // len(ids))
    _scatter(runner, ids, rows, count, states)
