"""Checks the GPU path on a real card, then times it: `python benchmarks/gpu.py`. It writes all it finds to one file.

It downloads nothing. All but the parts `ranks` and `server` run from a bare checkout with only torch, triton, numpy
and transformers. Each stage has a process of its own, so that even a fault that spoils the CUDA context ends only that
stage. `--smoke` runs the same code at toy sizes on the CPU, to show that the script works.
"""

import argparse
import importlib.util
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = [str(ROOT / folder) for folder in ("", "backend", "frontend", "kernels")]
sys.path[:0] = SOURCES

from benchmarks.gpu_stages import Stage, Stages  # noqa: E402

PARTS = ("kernels", "engine", "ranks", "limits", "tokenwire", "server", "transformers")
_CHECKS_SHARE = 0.45  # of the time
_SERVER_PACKAGES = ("grpc", "psutil", "uvicorn", "llguidance")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="Run toy sizes on the CPU, in Triton's interpreter")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="Run only these parts")
    parser.add_argument("--seconds", type=float, help="Stop after this long (default: 570, or 1800 with --smoke)")
    parser.add_argument("--output", type=Path, default=Path("gpu-results.json"), help="The JSON file to write")
    arguments = parser.parse_args()
    smoke, only = arguments.smoke, set(arguments.only)
    stages = Stages(arguments.seconds or (1800 if smoke else 570), arguments.output)
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TRITON_INTERPRET=str(int(smoke)))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *SOURCES]))

    import torch
    import triton

    from benchmarks import gpu_targets
    from tokenwire_backend.runtime.gpu_driver import why_no_gpu

    if not smoke and not torch.cuda.is_available():
        reason = why_no_gpu(torch.version.cuda) or f"torch {torch.__version__} finds no GPU"
        parser.error(f"{reason}. To try the script itself on the CPU, add --smoke")
    device = "Triton's interpreter, not a GPU: the times mean nothing" if smoke else torch.cuda.get_device_name()
    cards = 2 if smoke else torch.cuda.device_count()
    print(f"torch {torch.__version__} and triton {triton.__version__} on {device}", flush=True)
    versions = {"torch": torch.__version__, "triton": triton.__version__, "cuda": torch.version.cuda}
    try:
        stages.record("machine", {"device": device, "cards": 0 if smoke else cards, **versions})
    except OSError as error:
        parser.error(f"cannot write --output: {error}")

    missing = [
        name for name in _SERVER_PACKAGES if sys.modules.get(name, 1) is None or not importlib.util.find_spec(name)
    ]
    for part in sorted(only & {"ranks", "server"} if missing else ()):
        stages.skip(part, f"it needs tokenwire's other dependencies, such as {missing[0]}")
        only.remove(part)
    if "ranks" in only and cards < 2:
        stages.skip("ranks", "there is one card")
        only.remove("ranks")
    ranks = (4 if cards >= 4 else 2) if "ranks" in only else 1

    # Checks are mostly compiling, so they share the card. They also fill Triton's cache for the timings.
    checks, deadline = _checks(only, ranks, smoke), stages.deadline_for(_CHECKS_SHARE if only - set(PARTS[:2]) else 1)
    with ThreadPoolExecutor(min(12, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(partial(stages.run, deadline=deadline), checks, checks.values()))

    timings = _timings(only, ranks, smoke, stages)
    for left, (name, stage) in zip(range(len(timings), 0, -1), timings.items(), strict=True):
        stages.run(name, stage, stages.deadline_for(3 / left))  # one that hangs leaves time for the others
    stages.record("targets", gpu_targets.judge(stages.figures, smoke))
    print(f"Failed: {'; '.join(stages.failed)}" if stages.failed else "Nothing failed")
    print(f"The results are in {arguments.output}")
    return int(bool(stages.failed))


def _checks(only: set[str], ranks: int, smoke: bool) -> dict[str, Stage]:
    from benchmarks import gpu_checks, gpu_engine_checks, gpu_setup

    checks: dict[str, Stage] = {}
    if "kernels" in only:
        for shape, mode in gpu_setup.timed_models(smoke)[: 1 if smoke else None]:
            checks[f"start-up: {shape}, {mode}"] = partial(gpu_checks.check_start_up, shape, mode, smoke)
    if "engine" in only:
        for family in ["llama"] if smoke else gpu_engine_checks.FAMILIES:
            checks[f"engine: {family}"] = partial(gpu_engine_checks.check_family, family, smoke)
    for mode in ["float32", "deterministic"][: 1 if smoke else None] if ranks > 1 else ():
        checks[f"ranks: {ranks}, {mode}"] = partial(gpu_engine_checks.check_ranks, ranks, mode, smoke)
    if "kernels" in only:
        for name in gpu_checks.SMOKE_KERNELS if smoke else gpu_checks.KERNELS:
            checks[f"kernels: {name}"] = partial(gpu_checks.check_kernels, name, smoke)
    return checks


def _timings(only: set[str], ranks: int, smoke: bool, stages: Stages) -> dict[str, Stage]:
    """Those that the targets need come first."""
    from benchmarks import gpu_server, gpu_setup, gpu_timing

    limits: dict[str, float] = {}
    if only & {"limits", "tokenwire", "transformers"}:
        limits = stages.run("limits", partial(gpu_timing.measure_limits, smoke), stages.deadline_for(0.2))
    timings: dict[str, Stage] = {}
    models = gpu_setup.timed_models(smoke)
    for shape, mode in models if "tokenwire" in only else ():
        timings[f"timing: {shape}, {mode}"] = partial(gpu_timing.time_model, shape, mode, limits, smoke)
    main_shape = models[0][0]
    if "server" in only:
        timings[f"server: {main_shape}"] = partial(gpu_server.time_server, main_shape, 1, smoke)
    if ranks > 1:
        timings[f"server: {main_shape}, {ranks} ranks"] = partial(gpu_server.time_server, main_shape, ranks, smoke)
    if "transformers" in only:
        stage = partial(gpu_timing.time_model, main_shape, "transformers", limits, smoke)
        timings[f"timing: {main_shape}, transformers"] = stage
    return timings


if __name__ == "__main__":
    sys.exit(main())
