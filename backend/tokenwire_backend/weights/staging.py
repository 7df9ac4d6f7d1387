"""Memory in which one matrix at a time is put together before it is packed."""

import ctypes
import math
import mmap

import torch
from torch import Tensor

from tokenwire_backend.weights.specs import WeightMap


class StagingBuffer:
    """It is mapped apart from the heap, where small tensors would land in each freed matrix and fragment it.

    On the heap, loading ends with the process a third larger than its weights.
    """

    def __init__(self, weights: WeightMap, dtype: torch.dtype) -> None:
        # The vocabulary's tables may be far larger than a layer's matrices, so each gets a mapping that is then freed.
        size = max(math.prod(spec.shape) * dtype.itemsize for spec in weights.matrices() if spec.adaptable)
        self._reused = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # takes memory only as it is written

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A tensor that is valid until the next call."""
        count = math.prod(shape)
        size = count * dtype.itemsize
        memory = self._reused if size <= len(self._reused) else mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(memory, dtype=dtype, count=count).view(shape)


def release_freed_memory() -> None:
    """Gives the heap's free pages back to the system. Unpacking quantized weights leaves many between live ones."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)
