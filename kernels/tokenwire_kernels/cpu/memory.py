"""Memory on huge pages, where the system has them.

A step reads every weight once, and on small pages it would miss the TLB every 4 KiB.
"""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_REGION = 64 << 20
_ALIGNMENT = 128


class Arena:
    """Packs tensors side by side, so that small ones share huge pages. A region is freed with its last tensor."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > _REGION // 4:
            return untouched(shape, dtype)
        if size > len(self._free):
            self._free = untouched((_REGION,), torch.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return taken.view(dtype).view(shape)


def untouched(shape: tuple[int, ...], dtype: torch.dtype, *, huge: bool = True) -> Tensor:
    """A tensor that takes memory only as it is written."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE:
        return torch.empty(shape, dtype=dtype)
    try:
        region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"could not allocate {size:,} bytes: {error.strerror}") from None
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    start = -torch.frombuffer(region, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    return torch.frombuffer(region, dtype=dtype, offset=start, count=math.prod(shape)).view(shape)
