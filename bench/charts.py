"""The charts in docs/images. They are small SVG files, legible on light and on dark pages."""

from itertools import accumulate, takewhile
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# The background is transparent, so each colour has a contrast of 3.5 or more with both white and near-black.
INK = "#767d86"
BLUE = "#2f7fe0"
ORANGE = "#cf6a1a"
GREEN = "#2a9461"


def new_chart(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    matplotlib.rcParams.update(
        {
            "font.size": 11,
            "font.sans-serif": ["DejaVu Sans", "Verdana", "Helvetica", "Arial"],
            "text.color": INK,
            "axes.edgecolor": INK,
            "axes.labelcolor": INK,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "xtick.color": INK,
            "ytick.color": INK,
            "lines.linewidth": 1.6,
            "legend.frameon": False,
            # Text stays text, and ids are the same in every run.
            "svg.fonttype": "none",
            "svg.hashsalt": "millrace",
        }
    )
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.add_subplot()
    axes.set_title(title, loc="left", fontsize=12)
    axes.set_xlabel(x_label)
    axes.set_ylabel(y_label)
    axes.set_axisbelow(True)
    axes.grid(axis="y", color=INK, alpha=0.25, linewidth=0.6)
    return figure, axes


def save_chart(figure: Figure, path: Path) -> None:
    """The suffix chooses the format. The same chart gives the same bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"Date": None, "Creator": None} if path.suffix == ".svg" else None
    figure.savefig(path, transparent=True, metadata=metadata)


def draw_ladder(rates: list[float], shares: list[float], chart: Path) -> None:
    sums = list(accumulate(rates))
    figure, axes = new_chart("Decode on emulated drives, random weights, generated routes", "", "GB/s, before scaling")
    labels = [f"{count} drive{'s' * (count > 1)}" for count in range(1, len(rates) + 1)]
    axes.bar(labels, sums, width=0.6, fill=False, edgecolor=ORANGE, label="The drives' summed rate", zorder=3)
    useful = [total * share for total, share in zip(sums, shares, strict=True)]
    axes.bar(labels, useful, width=0.6, color=BLUE, label="Useful bytes")
    for label, total, share in zip(labels, sums, shares, strict=True):
        axes.annotate(f"{share:.0%}", (label, total), (0, 4), textcoords="offset points", ha="center", color=INK)
    axes.margins(y=0.1)
    axes.legend(loc="upper left")
    save_chart(figure, chart)


def draw_hit_rates(report: str, chart: Path) -> None:
    """Draws the table for decoding in the output of `millrace-bench cache`."""
    columns = ["GB", "slots", "millrace", "lru", "layer_lru", "optimum"]
    lines = [line.split() for line in report.splitlines()]
    rows = list(takewhile(lambda words: len(words) == len(columns), lines[lines.index(columns) + 1 :]))
    table = {name: [float(row[index]) for row in rows] for index, name in enumerate(columns)}

    figure, axes = new_chart("Expert cache in decode, on generated routes", "Cache size (GB)", "Hit rate (%)")
    sizes = table["GB"]
    axes.plot(sizes, table["optimum"], color=INK, linestyle=":", label="Offline optimum")
    axes.plot(sizes, table["millrace"], color=BLUE, linewidth=2.4, label="Millrace", zorder=3)
    axes.plot(sizes, table["layer_lru"], color=GREEN, linestyle="--", label="LRU in each layer")
    axes.plot(sizes, table["lru"], color=ORANGE, label="LRU", clip_on=False, zorder=2.6)
    axes.set_xscale("log", base=2)
    ticks = [8, 12, 16, 24, 32, 48, 64, 96, 128]
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.set_xlim(sizes[0], sizes[-1])
    axes.set_ylim(0, 80)
    axes.legend(loc="lower right")
    save_chart(figure, chart)
