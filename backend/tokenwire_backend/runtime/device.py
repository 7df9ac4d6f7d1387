"""The device that the model runs on. Every `torch.cuda` call of the backend is in this file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenwire.errors import SetupError
from tokenwire_backend.runtime.gpu_driver import why_no_gpu

Download = Callable[[], list[NDArray[Any]]]
"""Waits for copies to the host, and for all the work queued before them, and returns the arrays."""

_CGROUP = Path("/sys/fs/cgroup")


class MemoryInfo(NamedTuple):
    total: int
    free: int


class Device:
    """The host's own processor. Its work is done when a call returns, and uploads and downloads are views."""

    kind = "cpu"
    asynchronous = False  # calls return before the work is done, and `capture` works
    multiplies_fp8 = False

    def __init__(self) -> None:
        self.torch = torch.device("cpu")
        self.name = "cpu"

    # The last model's sizing, which goes from its weights to its recurrent state to its blocks.
    spare_bytes = 0  # what it may use beside its weights
    untouched_bytes = 0  # its recurrent state, where allocating that takes no memory yet

    def bind(self) -> None:
        """Makes this the calling thread's device."""

    def supports(self, dtype: torch.dtype) -> bool:
        return True

    def upload(self, array: NDArray[Any]) -> Tensor:
        """The caller must not change `array` afterwards."""
        return torch.from_numpy(array)

    def copy_into(self, target: Tensor, array: NDArray[Any]) -> None:
        """The caller may change `array` at once."""
        np.copyto(target.numpy(), array)

    def download(self, *tensors: Tensor) -> Download:
        arrays = [tensor.numpy() for tensor in tensors]
        return lambda: arrays

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Records the launches that `step` makes, and returns a function that makes them again."""
        raise NotImplementedError("only an asynchronous device captures graphs")

    def memory(self) -> MemoryInfo:
        import psutil

        host = psutil.virtual_memory()
        limit = _cgroup_limit()
        if limit is None or limit >= host.total:
            return MemoryInfo(host.total, host.available)
        # The cgroup's usage includes page cache that it can drop, so this process's resident size is a better guide.
        return MemoryInfo(limit, min(host.available, limit - psutil.Process().memory_info().rss))

    def scratch_bytes(self, work: Callable[[], None]) -> int:
        """Runs `work`, and returns the most memory that it held and then gave back."""
        raise NotImplementedError("only an asynchronous device is profiled")


class CudaDevice(Device):
    kind = "cuda"
    asynchronous = True

    def __init__(self, index: int) -> None:
        if index >= torch.cuda.device_count():
            raise SetupError(
                f"this rank needs GPU {index}, but {torch.cuda.device_count()} are visible: "
                "lower --tensor-parallel-size or --pipeline-parallel-size, or check CUDA_VISIBLE_DEVICES"
            )
        self.torch = torch.device("cuda", index)
        self.name = torch.cuda.get_device_name(index)
        self.multiplies_fp8 = torch.cuda.get_device_capability(index) >= (8, 9)
        self.bind()
        self._graph_pool = torch.cuda.graph_pool_handle()

    def bind(self) -> None:
        torch.cuda.set_device(self.torch)
        # Each thread has a cuBLAS handle of its own, which the first request should not wait for.
        torch.cuda.current_blas_handle()  # type: ignore[no-untyped-call]

    def supports(self, dtype: torch.dtype) -> bool:
        return dtype != torch.bfloat16 or torch.cuda.is_bf16_supported(including_emulation=False)

    # Torch's allocator of pinned memory keeps each staging buffer until its copy has run.
    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).pin_memory().to(self.torch, non_blocking=True)

    def copy_into(self, target: Tensor, array: NDArray[Any]) -> None:
        target.copy_(torch.from_numpy(array).pin_memory(), non_blocking=True)

    def download(self, *tensors: Tensor) -> Download:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]  # into pinned memory
        done = torch.cuda.current_stream().record_event()

        def wait() -> list[NDArray[Any]]:
            done.synchronize()
            return [copy.numpy() for copy in copies]

        return wait

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            # NCCL's watchdog thread queries events, which the default mode would count as breaking the capture.
            with torch.cuda.graph(graph, pool=self._graph_pool, capture_error_mode="thread_local"):
                step()
        finally:
            torch.cuda.set_stream(stream)  # a capture that fails leaves the thread on its side stream
        return graph.replay

    def memory(self) -> MemoryInfo:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return MemoryInfo(total, free)

    def scratch_bytes(self, work: Callable[[], None]) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        work()
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_reserved()
        torch.cuda.empty_cache()
        return peak - torch.cuda.memory_reserved()


def device_kind(wanted: str, kernels: str) -> str:
    """Resolves --device."""
    if wanted == "cuda" and not torch.cuda.is_available():
        build = "finds no GPU: check the driver" if torch.version.cuda else "was built without CUDA"
        reason = why_no_gpu(torch.version.cuda) or f"torch {torch.__version__} {build}"
        raise SetupError(f"--device cuda needs a GPU, but {reason}. Or use --device cpu")
    if wanted == "auto":
        return "cuda" if kernels != "cpu" and torch.cuda.is_available() else "cpu"
    return wanted


def unused_gpu_note(wanted: str, kernels: str) -> str | None:
    """Why --device auto takes the CPU on a machine with a GPU."""
    if wanted != "auto" or kernels == "cpu" or torch.cuda.is_available():
        return None
    reason = why_no_gpu(torch.version.cuda)
    return reason and f"This machine has an NVIDIA GPU, but the model runs on the CPU, because {reason}"


def gpu_count() -> int:
    return torch.cuda.device_count()


def open_device(kind: str, index: int) -> Device:
    return CudaDevice(index) if kind == "cuda" else Device()


def _cgroup_limit() -> int | None:
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        try:
            return int((_CGROUP / name).read_text())
        except (OSError, ValueError):  # no such cgroup, or "max"
            continue
    return None
