"""Draws the cache's hit rates: build/millrace-targets cache | .venv/bin/python tools/plot_cache.py"""

import argparse
import sys
from itertools import takewhile
from pathlib import Path

from plot_style import BLUE, GREEN, INK, ORANGE, new_chart, save_chart

COLUMNS = ["GB", "slots", "millrace", "lru", "layer_lru", "optimum"]
DEFAULT_OUTPUT = Path(__file__).resolve().parent.parent / "docs" / "images" / "cache.svg"


def read_decode_table(report: str) -> dict[str, list[float]]:
    lines = [line.split() for line in report.splitlines()]
    after_heading = lines[lines.index(COLUMNS) + 1 :] if COLUMNS in lines else []
    rows = list(takewhile(lambda words: len(words) == len(COLUMNS) and words[0].isdigit(), after_heading))
    if not rows:
        sys.exit("plot_cache: the input has no table of hit rates; pipe in the output of 'millrace-targets cache'")
    return {name: [float(row[index]) for row in rows] for index, name in enumerate(COLUMNS)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=DEFAULT_OUTPUT, help="an .svg or .png file")
    output: Path = parser.parse_args().out
    table = read_decode_table(sys.stdin.read())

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
    save_chart(figure, output)


if __name__ == "__main__":
    main()
