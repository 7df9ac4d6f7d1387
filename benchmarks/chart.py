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
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.add_subplot()
    for shift, server, color in ((-0.19, "tokenwire", "#1f6fb2"), (0.19, "llama.cpp", "#a8a8a8")):
        places = [index + shift for index in range(len(rows))]
        shares = [100 * float(row[server]) / float(row["Limit"]) for row in rows]
        bars = axes.barh(places, shares, height=0.36, color=color, label=server)
        labels = [f"{row[server]}  ({row['Ratio']})" if server == "tokenwire" else row[server] for row in rows]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [f"{row['Model']}: {row['Workload']}" for row in rows])
    axes.set(xlim=(0, 100), xlabel="% of the machine's limit; labels are tokens a second")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tokenwire"}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
