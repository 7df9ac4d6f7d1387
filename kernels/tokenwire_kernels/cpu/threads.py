"""How many threads this process can keep busy, and on which NUMA node each should stay."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """The processors that it may run on, but no more than its cgroups' quotas pay for. At least 1.

    A quota is rounded down: threads that overrun it are all stopped until the next period.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.floor(min([cores, *_quotas(root)])))


def numa_placement(threads: int, rank: int = 0, ranks: int = 1, root: Path = Path("/")) -> list[set[int]]:
    """For each thread, the processors of its NUMA node that this process may use. Empty if there is just one node.

    The machine's `ranks` share its processors in the order of their nodes, and so do a rank's threads. A thread
    packs the same part of each matrix that it later multiplies, and Linux puts a page on the node that first writes it.
    """
    folders = sorted((root / "sys/devices/system/node").glob("node[0-9]*"), key=lambda folder: int(folder.name[4:]))
    nodes = [{int(link.name[3:]) for link in folder.glob("cpu[0-9]*")} & os.sched_getaffinity(0) for folder in folders]
    if sum(map(bool, nodes)) < 2:
        return []
    by_processor = [node for node in nodes for _ in node]
    return [
        by_processor[(rank * threads + thread) * len(by_processor) // (ranks * threads)] for thread in range(threads)
    ]


def _quotas(root: Path) -> Iterator[float]:
    """In cores, for this process's cgroup and each one above it, in either version of cgroups."""
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = PurePosixPath(path.lstrip("/"))
        # A container may see only the top of this path, mounted as the root.
        for folder in (group, *group.parents):
            if not controllers:
                limit = _read(mount / folder / "cpu.max").split()
            elif "cpu" in controllers.split(","):
                limit = [_read(mount / "cpu" / folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
            else:
                break
            if len(limit) == 2 and all(number.isdigit() for number in limit):  # no limit is "max" or -1
                yield int(limit[0]) / int(limit[1])


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
