"""Draws docs/performance.svg from the first table of docs/performance.md, so that each figure is written once.

python -m benchmarks.chart
"""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def first_table(text: str) -> list[dict[str, str]]:
    block = next(part for part in text.split("\n\n") if part.startswith("|"))
    header, _, *rows = ([cell.strip(" *") for cell in line.strip("|").split("|")] for line in block.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def main() -> None:
    rows = first_table(PAGE.read_text())
    figure = Figure(figsize=(8, 5.6), layout="constrained")
    axes = figure.add_subplot()
    bars = axes.barh(range(len(rows)), [float(row["Ratio"].removesuffix("x")) for row in rows], color="#1f6fb2")
    axes.bar_label(bars, [row["Ratio"] for row in rows], padding=3, fontsize=8)
    axes.axvline(1, color="#a8a8a8")
    axes.set_yticks(range(len(rows)), [f"{row['Model']}: {row['Workload']}" for row in rows])
    axes.set(xlabel="Tokens a second, as a multiple of llama.cpp's")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tokenwire"}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
