"""Draw the chart of the docs, and print their table of targets, from what `python -m benchmarks --json` wrote."""

import argparse
import json
from collections.abc import Iterator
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


def table(suites: dict[str, Any]) -> Iterator[str]:
    yield "| seconds, unless named | ckpt: median (range) | against | measured | target | |"
    yield "|---|---|---|---|---|---|"
    for suite in suites.values():
        for target in suite["targets"]:
            yield f"| {' | '.join(_cells(target, suite['timings']))} |"


def _cells(target: dict[str, Any], timings: list[dict[str, Any]]) -> list[str]:
    label = target["label"]
    if target["ratio"] is None:
        return [label, "", "", "", target["goal"], target["verdict"]]
    ran = {
        t["contender"]: t for t in timings if (t["workload"], t["measure"]) == (target["workload"], target["measure"])
    }
    own = ran[target["subject"]]
    figure = _number(own["median"])
    if len(own["seconds"]) > 1:
        figure += f" ({_number(min(own['seconds']))} to {_number(max(own['seconds']))})"
    if not target["peers"]:
        return [label, figure, "", "", target["goal"], target["verdict"]]
    best = min(target["peers"], key=lambda peer: ran[peer]["median"])
    against = f"{best}: {_number(ran[best]['median'])}"
    return [label, figure, against, f"{_number(target['ratio'])}x", target["goal"], target["verdict"]]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("json", type=Path, nargs="+", help="where several files hold a suite, the last counts")
    parser.add_argument("--svg", type=Path, default="docs/performance.svg", help="default: %(default)s")
    arguments = parser.parse_args()
    suites = {name: suite for path in arguments.json for name, suite in json.loads(path.read_text())["suites"].items()}
    if "disk" in suites:
        draw(suites["disk"]["timings"], arguments.svg)
    print(*table(suites), sep="\n")


if __name__ == "__main__":
    main()
