"""Draws runs side by side: how latencies are spread, what got through, and when requests waited or failed."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from tokenwire.bench.load import RunResult
from tokenwire.bench.report import figures, latencies

_MOST_POINTS = 2000


def draw(runs: Sequence[RunResult], title: str, path: Path) -> None:
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    first, between, speed, timeline = (figure.add_subplot(2, 2, place) for place in (1, 2, 3, 4))
    for number, run in enumerate(runs):
        color, measured, result = f"C{number}", latencies(run), figures(run)
        for axes, name in ((first, "ttft"), (between, "itl")):
            if values := sorted(measured[name]):
                axes.ecdf(values[:: -(len(values) // _MOST_POINTS + 1)], color=color)  # from the end, to keep the worst
        bars = speed.barh(number, result["output_tokens_per_s"], height=0.6, color=color, label=str(run.load))
        failed = f" ({result['failed']:,} failed)" if result["failed"] else ""
        speed.bar_label(bars, [f"{result['output_tokens_per_s']:,.0f}{failed}"], padding=4)
        sent = [sample.start - run.start for sample in run.samples if not sample.failure]
        timeline.plot(sent, measured["ttft"], ".", color=color)
        lost = [sample for sample in run.samples if sample.failure]
        timeline.plot([s.start - run.start for s in lost], [1000 * (s.end - s.start) for s in lost], "x", color=color)

    for axes, name in ((first, "Time to first token"), (between, "Inter-token latency")):
        axes.set(title=name, xlabel="ms", ylabel="share at or below", ylim=(0, 1.02))
        axes.set_xlim(left=0)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    speed.set(title="Throughput", xlabel="output tokens/s", ylim=(max(len(runs), 3) - 0.5, -0.5))
    speed.set_yticks(range(len(runs)), [str(run.load) for run in runs])
    speed.margins(x=0.3)
    speed.set_xlim(left=0)
    timeline.set(title="First token of each request (x: failed)", xlabel="sent at (s)", ylabel="ms")
    timeline.set_ylim(bottom=0)
    for axes in (first, between, timeline):
        axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=min(len(runs), 6), frameon=False)
    figure.savefig(path, dpi=120)
