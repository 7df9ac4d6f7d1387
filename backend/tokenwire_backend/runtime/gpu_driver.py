"""Says why torch cannot use an NVIDIA GPU that the machine has."""

import os
import re
from pathlib import Path

_MIN_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version


def why_no_gpu(cuda_version: str | None, root: Path = Path("/")) -> str | None:
    """For when torch finds no GPU. `cuda_version` is that of its build. None if the machine shows no GPU either."""
    driver = _driver_version(root)
    has_device = any(root.glob("dev/nvidia[0-9]*"))
    if not driver and not has_device:
        return None
    if cuda_version is None:
        return "this build of torch has no CUDA: install one that has"
    needed = _MIN_DRIVER.get(cuda_version.partition(".")[0], 0)
    if driver and int(driver.partition(".")[0]) < needed:
        return (
            f"torch is built for CUDA {cuda_version}, which needs driver {needed} or later, and this one is {driver}: "
            "update the driver, or install a build of torch for an older CUDA"
        )
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES is {visible!r}, which names no GPU that CUDA can open"
    if not has_device:
        return "the driver is loaded, but there is no /dev/nvidia0: give this container a GPU, as with --gpus all"
    return f"CUDA {cuda_version} cannot start on driver {driver or 'of unknown version'}: check that nvidia-smi works"


def _driver_version(root: Path) -> str | None:
    try:
        found = re.search(r"NVRM version:.*?\s(\d{3,}(?:\.\d+)+)\s", (root / "proc/driver/nvidia/version").read_text())
    except OSError:
        return None
    return found[1] if found else None
