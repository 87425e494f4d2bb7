"""Results as tables for people, and as JSON for programs."""

import json
import os
import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import rich
import torch
from rich.box import SIMPLE_HEAD
from rich.table import Table

from benchmarks.contenders import DCP
from benchmarks.suite import Results, Target, Timing


def print_results(suite: str, results: Results) -> None:
    for workload in dict.fromkeys(timing.workload for timing in results.timings):
        timings = [timing for timing in results.timings if timing.workload == workload]
        rich.print(_timing_table(f"{suite}, {workload}: medians over ranges, in seconds unless named", timings))
    if results.targets:
        rich.print(_target_table(f"{suite}: targets", results))


def write_json(path: Path, suites: Mapping[str, Results], failures: Mapping[str, str]) -> None:
    machine = {"platform": platform.platform(), "cores": os.cpu_count(), "torch": torch.__version__}
    document = {
        name: {
            "timings": [asdict(timing) | {"median": timing.median} for timing in results.timings],
            "targets": [
                asdict(target)
                | {"label": target.label, "goal": _goal(target), "ratio": target.ratio(results.timings)}
                | {"verdict": target.verdict(results.timings)}
                for target in results.targets
            ],
        }
        for name, results in suites.items()
    }
    path.write_text(json.dumps({"machine": machine, "suites": document, "failures": failures}, indent=2) + "\n")


def _goal(target: Target) -> str:
    if target.kind == "under":
        return f"under {target.factor:g}"
    peers = (
        "DCP" if target.peers == DCP else "the fastest peer" if len(target.peers) > 2 else " and ".join(target.peers)
    )
    return (
        f"at most {target.factor:g}x {peers}" if target.kind == "within" else f"{target.factor:g}x as fast as {peers}"
    )


def _timing_table(title: str, timings: Sequence[Timing]) -> Table:
    cells = {(t.contender, t.measure): f"{t.median:.3f}\n{min(t.seconds):.3f}-{max(t.seconds):.3f}" for t in timings}
    measures = dict.fromkeys(timing.measure for timing in timings)
    table = Table("", *measures, title=title, box=SIMPLE_HEAD)
    for contender in dict.fromkeys(timing.contender for timing in timings):
        table.add_row(contender, *(cells.get((contender, measure), "") for measure in measures))
    return table


def _target_table(title: str, results: Results) -> Table:
    table = Table("", "target", "measured", "", title=title, box=SIMPLE_HEAD)
    for target in results.targets:
        ratio = target.ratio(results.timings)
        table.add_row(
            target.label,
            _goal(target),
            "" if ratio is None else f"{ratio * target.factor:.3g}" if target.kind == "under" else f"{ratio:.2f}x",
            target.verdict(results.timings),
        )
    return table
