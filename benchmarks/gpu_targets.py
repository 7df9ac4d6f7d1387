"""Judges the timings of benchmarks/gpu.py against the targets. What was not measured is left out."""

from collections.abc import Iterator
from typing import Any

from benchmarks.gpu_setup import timed_models

_AT_LEAST = {("decode at batch 1", "share_of_bandwidth"): 0.80, ("prefill", "share_of_matmul"): 0.70}
_MAX_ARRIVALS_RATIO = 1.05
_MAX_DETERMINISTIC_RATIO = 1.15


def judge(figures: dict[str, dict[str, Any]], smoke: bool) -> list[dict[str, Any]]:
    shape = timed_models(smoke)[0][0]
    by_mode = {mode: figures.get(f"timing: {shape}, {mode}", {}) for mode in ("default", "deterministic")}
    verdicts = []
    for name, value, target, met in _targets(by_mode["default"], by_mode["deterministic"]):
        verdict = "not judged on a CPU" if smoke else "met" if met else "MISSED"
        print(f"{shape}, {name}: {value:.2f} (target {target:.2f}: {verdict})")
        verdicts.append({"name": f"{shape}, {name}", "value": value, "target": target, "verdict": verdict})
    return verdicts


def _targets(default: dict[str, Any], deterministic: dict[str, Any]) -> Iterator[tuple[str, float, float, bool]]:
    for (case, figure), least in _AT_LEAST.items():
        if (share := default.get(case, {}).get(figure)) is not None:
            yield f"{case}, {figure.replace('_', ' ')}", share, least, share >= least
    if (ratio := default.get("arrivals", {}).get("time_over_steady")) is not None:
        yield "arrivals, time over steady", ratio, _MAX_ARRIVALS_RATIO, ratio <= _MAX_ARRIVALS_RATIO
    for case, theirs in deterministic.items():
        if "ms" in theirs and "ms" in default.get(case, {}):
            ratio = theirs["ms"] / default[case]["ms"]
            yield (
                f"{case}, deterministic over default",
                ratio,
                _MAX_DETERMINISTIC_RATIO,
                ratio <= _MAX_DETERMINISTIC_RATIO,
            )
