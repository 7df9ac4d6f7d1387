"""The rates at which this machine reads memory and multiplies, from loops that do nothing else."""

import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from tokenwire_kernels.cpu import CpuKernels
from tokenwire_kernels.cpu.arithmetic import BFLOAT16_UNITS
from tokenwire_kernels.cpu.memory import untouched

_VECTOR_BYTES = {"avx512": 64, "avx2": 32}
_CHAINS, _ROUNDS = 12, 3 * 10**6


@dataclass(frozen=True)
class Limits:
    bandwidth: float  # bytes a second
    peaks: dict[str | None, float]  # operations a second, by dot unit; None is fp32. AMX is not measured

    def __str__(self) -> str:
        peaks = (f"{peak / 1e9:.0f} Gop/s in {unit or 'fp32'}" for unit, peak in self.peaks.items())
        return ", ".join([f"reads {self.bandwidth / 1e9:.1f} GB/s", *peaks])


def best_time(run: Callable[[], object], repeats: int, threads: int) -> float:
    clock = time.process_time if threads == 1 else time.perf_counter  # the first ignores other processes
    times = []
    for _ in range(repeats):
        start = clock()
        run()
        times.append(clock() - start)
    return min(times)


def measure_limits(kernels: CpuKernels, repeats: int = 7, size: int = 512 << 20) -> Limits:
    """With the kernels' threads, vector width and dot units."""
    threads, width = kernels.threads, _VECTOR_BYTES.get(kernels.isa, 16)
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), f"{folder}/limits.so"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-O2", "-march=native", f"-DBYTES={width}", source, "-o", built], check=True
        )
        library = ctypes.CDLL(built)
    data = untouched((threads, size // threads // 4096 * 4096), torch.uint8).fill_(0)
    with ThreadPoolExecutor(threads) as pool:

        def timed(work: Callable[[int], object]) -> float:
            return best_time(lambda: list(pool.map(work, range(threads))), repeats, threads)

        def peak(unit: str | None) -> float:
            loop = getattr(library, unit or "float32")
            number_bytes = 4 if unit is None else 2 if unit in BFLOAT16_UNITS else 1
            operations = 2 * _ROUNDS * _CHAINS * width / number_bytes
            return threads * operations / timed(lambda _: loop(ctypes.c_size_t(_ROUNDS)))

        share = ctypes.c_size_t(data.shape[1])
        reading = timed(lambda thread: library.read_all(ctypes.c_void_p(data[thread].data_ptr()), share))
        units = [unit for unit in kernels.arithmetic.units if hasattr(library, unit)]
        return Limits(data.numel() / reading, {unit: peak(unit) for unit in [None, *units]})
