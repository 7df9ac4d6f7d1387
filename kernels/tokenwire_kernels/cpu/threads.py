"""How many threads this process can keep busy."""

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
