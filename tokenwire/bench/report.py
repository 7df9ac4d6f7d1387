"""A run's figures, as data and as a table. Only requests that succeeded count towards latency and throughput."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any

from tokenwire.batch.summary import count_of
from tokenwire.bench.load import RunResult
from tokenwire.bench.targets import RequestResult

PERCENTILES = (50, 90, 95, 99)
_LATENCIES = {"ttft": "first token", "itl": "inter-token", "tpot": "per output token", "e2e": "whole request"}
_BUSY = 0.9


def latencies(run: RunResult) -> dict[str, list[float]]:
    """In milliseconds."""
    good = [sample for sample in run.samples if not sample.failure]
    seconds = {
        "ttft": [sample.arrivals[0] - sample.start for sample in good],
        "itl": [later - earlier for sample in good for earlier, later in itertools.pairwise(sample.arrivals)],
        "tpot": [(s.end - s.arrivals[0]) / (_tokens(s) - 1) for s in good if _tokens(s) > 1],
        "e2e": [sample.end - sample.start for sample in good],
    }
    return {name: [1000 * each for each in values] for name, values in seconds.items()}


def figures(run: RunResult) -> dict[str, Any]:
    good = [sample for sample in run.samples if not sample.failure]
    failures: dict[str, dict[str, Any]] = {}
    for sample in run.samples:
        if sample.failure:
            failures.setdefault(sample.failure.kind, {"count": 0, "example": str(sample.failure)})["count"] += 1
    prompt_tokens, output_tokens = sum(sample.prompt_tokens for sample in good), sum(map(_tokens, good))
    cached = [sample.cached_tokens for sample in good if sample.cached_tokens is not None]
    seconds = run.seconds
    return {
        "max_concurrency": run.load.concurrency,
        "request_rate": run.load.rate,
        "seconds": round(seconds, 4),
        "succeeded": len(good),
        "failed": len(run.samples) - len(good),
        "failures": failures,
        "prompt_tokens": prompt_tokens,
        "cached_tokens": sum(cached),
        "cache_hit_rate": round(sum(cached) / prompt_tokens, 4) if cached and prompt_tokens else None,
        "output_tokens": output_tokens,
        "tokens_from_usage": all(sample.output_tokens is not None for sample in good),
        "requests_per_s": round(len(good) / seconds, 3),
        "prompt_tokens_per_s": round(prompt_tokens / seconds, 2),
        "output_tokens_per_s": round(output_tokens / seconds, 2),
        **{f"{name}_ms": spread(values) for name, values in latencies(run).items()},
        "client_cpu_share": round(run.cpu_share, 2),
    }


def spread(values: Sequence[float]) -> dict[str, float] | None:
    """Nearest-rank percentiles, so each is a value that was seen."""
    if not values:
        return None
    ordered = sorted(values)
    ranks = {f"p{share}": ordered[math.ceil(share * len(ordered) / 100) - 1] for share in PERCENTILES}
    return {
        name: round(value, 3) for name, value in {"mean": statistics.fmean(values), **ranks, "max": ordered[-1]}.items()
    }


def table(run: RunResult, result: dict[str, Any]) -> str:
    lines = [
        f"{run.load}: {result['succeeded']:,} succeeded, {result['failed']:,} failed, in {result['seconds']:.2f} s",
        f"  {result['requests_per_s']:,.2f} requests/s, {result['output_tokens_per_s']:,.1f} output tokens/s, "
        f"{result['prompt_tokens_per_s']:,.1f} prompt tokens/s",
    ]
    if result["succeeded"]:
        lines.append(f"  cache hit rate: {_hit_rate(result)}")
        lines.append(f"  {'ms':<18}" + "".join(f"{name:>10}" for name in result["e2e_ms"]))
    for name, label in _LATENCIES.items():
        if values := result[f"{name}_ms"]:
            lines.append(f"  {label:<18}" + "".join(f"{value:>10,.1f}" for value in values.values()))
    for kind, failure in result["failures"].items():
        lines.append(f"  {failure['count']:,} failed with {kind}: {failure['example']}")
    if not result["tokens_from_usage"]:
        lines.append("  The server sent no usage, so each piece of output was counted as one token.")
    if run.cpu_share > _BUSY:
        lines.append("  This process used a whole core: the limit may be the client's, not the server's.")
    return "\n".join(lines)


def trace_line(summary: dict[str, Any]) -> str:
    return (
        f"{count_of(summary['num_prompts'], 'request')} over {summary['arrival_seconds']:,.2f} s, "
        f"with {summary['prompt_tokens']:,} tokens in and {summary['output_tokens']:,} out. "
        f"{summary['repeated_share']:.1%} of the prompts' tokens repeat an earlier prompt's prefix."
    )


def _hit_rate(result: dict[str, Any]) -> str:
    if result["cache_hit_rate"] is None:
        return "the server does not tell"
    return f"{result['cache_hit_rate']:.1%} ({result['cached_tokens']:,} of {result['prompt_tokens']:,} prompt tokens)"


def _tokens(sample: RequestResult) -> int:
    return len(sample.arrivals) if sample.output_tokens is None else sample.output_tokens
