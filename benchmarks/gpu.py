"""Checks the GPU path on a real card, then times it: `python benchmarks/gpu.py`.

It runs from a bare checkout with only torch, triton, numpy and transformers, and downloads nothing.
Each stage has a process of its own, so that even a fault that spoils the CUDA context ends only that
stage. `--smoke` runs the same code at toy sizes on the CPU, to show that the script works.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / folder) for folder in ("", "backend", "kernels")]

Stage = Callable[[], dict[str, float] | None]
PARTS = ("kernels", "engine", "limits", "tokenwire", "transformers")


class Stages:
    """Runs stages until the deadline, and remembers which failed."""

    def __init__(self, seconds: float) -> None:
        self.failed: list[str] = []
        self._deadline = time.monotonic() + seconds
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["torch"])

    def run(self, name: str, stage: Stage, share: float = 1.0) -> dict[str, float]:
        """Gives a stage this share of the time that is left. Returns its figures, or none if it failed."""
        seconds = share * (self._deadline - time.monotonic())
        problem = "no time was left"
        with tempfile.TemporaryDirectory() as folder:
            result = Path(folder, "figures.json")
            if seconds > 0:
                process = self._context.Process(target=_save, args=(stage, result), name=name)
                process.start()
                process.join(seconds)
                problem = "out of time" if process.is_alive() else f"exit status {process.exitcode}"
                process.kill()
                process.join()
            if result.exists():
                print(f"ok      {name}", flush=True)
                return dict(json.loads(result.read_text()))
        print(f"FAILED  {name} ({problem})", flush=True)
        self.failed.append(name)
        return {}


def _save(stage: Stage, result: Path) -> None:
    result.write_text(json.dumps(stage() or {}))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="Run toy sizes on the CPU, in Triton's interpreter")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="Run only these parts")
    parser.add_argument("--seconds", type=float, help="Stop after this long (default: 460, or 1800 with --smoke)")
    arguments = parser.parse_args()
    smoke, only = arguments.smoke, arguments.only
    stages = Stages(arguments.seconds or (1800 if smoke else 460))
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TRITON_INTERPRET=str(int(smoke)))

    import torch
    import triton

    from benchmarks import gpu_checks, gpu_timing
    from benchmarks.gpu_setup import SHAPES, SMOKE_SHAPES

    if not smoke and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU. To try the script itself on the CPU, add --smoke")
    device = "Triton's interpreter, not a GPU: the times mean nothing" if smoke else torch.cuda.get_device_name()
    print(f"torch {torch.__version__} and triton {triton.__version__} on {device}", flush=True)

    checks: dict[str, Stage] = {}
    if "kernels" in only:
        for name in gpu_checks.SMOKE_KERNELS if smoke else gpu_checks.KERNELS:
            checks[f"kernels: {name}"] = partial(gpu_checks.check_kernels, name, smoke)
    if "engine" in only:
        for family in ["llama"] if smoke else gpu_checks.FAMILIES:
            checks[f"engine: {family}"] = partial(gpu_checks.check_engine, family, smoke)
    # Checks are mostly compiling, so they share the card. They also fill Triton's cache for the timings.
    with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(partial(stages.run, share=0.5), checks, checks.values()))

    limits: dict[str, float] = {}
    if set(only) - {"kernels", "engine"}:
        limits = stages.run("limits", partial(gpu_timing.measure_limits, smoke))
    figures: dict[tuple[str, str], dict[str, float]] = {}
    for mode in ("default", "deterministic", "transformers"):
        if ("transformers" if mode == "transformers" else "tokenwire") in only:
            for shape in SMOKE_SHAPES if smoke else SHAPES:
                stage = partial(gpu_timing.time_model, shape, mode, limits, smoke)
                figures[shape, mode] = stages.run(f"timing: {shape}, {mode}", stage)
    gpu_timing.compare(figures, smoke)
    print(f"Failed: {'; '.join(stages.failed)}" if stages.failed else "Nothing failed")
    return int(bool(stages.failed))


if __name__ == "__main__":
    sys.exit(main())
