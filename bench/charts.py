"""The look of the charts in docs/images: small SVG files that read on light and on dark pages."""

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
