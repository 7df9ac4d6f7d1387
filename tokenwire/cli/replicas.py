"""Divides this machine among the backends of `serve --data-parallel-size`."""

import dataclasses
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tokenwire.errors import SetupError
from tokenwire_backend.options import BackendOptions
from tokenwire_kernels.cpu.threads import usable_cores

_COUNT_GPUS = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"


@dataclass(frozen=True)
class Share:
    options: BackendOptions
    env: Mapping[str, str] = field(default_factory=dict)
    processors: tuple[int, ...] = ()
    """The only ones that it may run on. Empty for any."""


def plan_shares(options: BackendOptions) -> list[Share]:
    if options.data_parallel_size == 1:
        return [Share(options)]
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise SetupError(
            "torchrun starts the ranks of one backend, so --data-parallel-size must be 1: "
            "run torchrun with `tokenwire backend` for each replica, and put `tokenwire frontend` before them"
        )
    return divide(options, _visible_gpus(options), ordered_processors(), usable_cores())


def divide(options: BackendOptions, gpus: list[str], processors: list[int], cores: int) -> list[Share]:
    """`gpus` are as CUDA_VISIBLE_DEVICES names them. A quota may make `cores` fewer than the `processors`."""
    count, ranks = options.data_parallel_size, options.world_size
    if gpus and count * ranks > len(gpus):
        raise SetupError(
            f"--data-parallel-size {count} needs {count * ranks} GPUs, {ranks} for each backend, but {len(gpus)} "
            f"{'is' if len(gpus) == 1 else 'are'} visible: lower it, or check CUDA_VISIBLE_DEVICES"
        )
    threads = options.threads or max(1, cores // (count * ranks))
    # Backends on a CPU share one memory.
    memory = options.gpu_memory_utilization if gpus else round(options.gpu_memory_utilization / count, 6)
    each = len(processors) // count
    pins = not gpus and threads * ranks <= each
    return [
        Share(
            dataclasses.replace(options, data_parallel_rank=index, threads=threads, gpu_memory_utilization=memory),
            {"CUDA_VISIBLE_DEVICES": ",".join(gpus[index * ranks : (index + 1) * ranks])} if gpus else {},
            tuple(processors[index * each : (index + 1) * each]) if pins else (),
        )
        for index in range(count)
    ]


def ordered_processors(root: Path = Path("/")) -> list[int]:
    """Those that this process may use, with each NUMA node's together, and within it each core's threads."""

    def place(processor: int) -> tuple[int, int, int]:
        folder = root / f"sys/devices/system/cpu/cpu{processor}"
        node = min((int(link.name[4:]) for link in folder.glob("node[0-9]*")), default=0)
        try:
            siblings = (folder / "topology/thread_siblings_list").read_text()
            return node, int(siblings.replace("-", ",").partition(",")[0]), processor
        except (OSError, ValueError):
            return node, processor, processor

    return sorted(os.sched_getaffinity(0), key=place) if hasattr(os, "sched_getaffinity") else []


def _visible_gpus(options: BackendOptions) -> list[str]:
    """Those that a backend would find. Another process asks, so that the frontend never holds torch or a GPU."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    if options.device == "cpu" or (options.device == "auto" and options.kernels == "cpu") or named == "":
        return []
    asked = subprocess.run([sys.executable, "-P", "-c", _COUNT_GPUS], capture_output=True, text=True, errors="replace")
    if asked.returncode:
        reason = asked.stderr.strip().rpartition("\n")[2] or f"exit code {asked.returncode}"
        raise SetupError(f"torch could not count the GPUs for --data-parallel-size: {reason}")
    count = int(asked.stdout.split()[-1])
    return [name.strip() for name in named.split(",")][:count] if named else [str(index) for index in range(count)]
