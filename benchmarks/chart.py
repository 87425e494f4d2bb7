"""Draw the chart of the docs from what `python -m benchmarks --json` wrote."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

MEASURES = ("save", "cold load", "warm load", "async stall")
COLOURS = {"ckpt": "#1f6feb", "raw": "#d0d7de"}
PEER_COLOUR = "#8c959f"


def draw(timings: list[dict[str, Any]], path: Path) -> None:
    """The model workload: a panel for each measure, with a bar to the median and a line over the range."""
    timings = [timing for timing in timings if timing["workload"] == "model"]
    names = list(dict.fromkeys(timing["contender"] for timing in timings if timing["measure"] == "save"))
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    for index, measure in enumerate(MEASURES):
        axes = figure.add_subplot(1, len(MEASURES), index + 1)
        for timing in (timing for timing in timings if timing["measure"] == measure):
            row, low, high = names.index(timing["contender"]), min(timing["seconds"]), max(timing["seconds"])
            axes.barh(row, timing["median"], color=COLOURS.get(timing["contender"], PEER_COLOUR))
            axes.plot([low, high], [row, row], color="black", linewidth=0.8)
            axes.text(high, row, f" {timing['median']:.2f}", va="center", fontsize=8)
        axes.set_yticks(range(len(names)), names if index == 0 else [""] * len(names))
        axes.set(title=measure, xlabel="seconds", ylim=(len(names) - 0.5, -0.5), xlim=(0, axes.get_xlim()[1] * 1.2))
        axes.spines[["top", "right"]].set_visible(False)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ckpt"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("json", type=Path, nargs="+", help="where several files hold the suite `disk`, the last counts")
    parser.add_argument("--svg", type=Path, default="docs/performance.svg", help="default: %(default)s")
    arguments = parser.parse_args()
    suites = {name: suite for path in arguments.json for name, suite in json.loads(path.read_text())["suites"].items()}
    draw(suites["disk"]["timings"], arguments.svg)


if __name__ == "__main__":
    main()
