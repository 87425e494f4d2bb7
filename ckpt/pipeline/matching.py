"""Judges strictness over all ranks' keys together, since no pipeline stage holds them all."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ckpt.core.box import Shape
from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.distributed.coordinator import Coordinator
from ckpt.state.load_walk import LoadWalk
from ckpt.state.tree import Selection


@dataclass(frozen=True, slots=True)
class LoadReport:
    """How the state and the checkpoint differed, over all ranks."""

    missing: tuple[str, ...] = ()
    """In the state but not in the checkpoint, and so left as they were."""
    unexpected: tuple[str, ...] = ()
    """In the checkpoint but not in the state, and so not loaded."""
    casts: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """For each tensor that was converted, its saved dtype and its dtype in the state."""


class _Findings(NamedTuple):
    claimed: bytes
    """One bit for each key of the checkpoint."""
    adoptable: list[str]
    missing: list[str]
    wrong_shapes: dict[str, tuple[Shape, Shape]]
    casts: dict[str, tuple[str, str]]
    selected: set[str]


def match(walk: LoadWalk, ranks: Coordinator, strict: bool) -> LoadReport:
    """Raises, on all ranks and before anything has changed, if the state does not fit the checkpoint."""
    manifest, url, selection = walk.saved.manifest, walk.checkpoint.storage.url, walk.selection
    keys = [*manifest.tensors, *manifest.values]

    def judge(findings: list[_Findings]) -> tuple[LoadReport, list[str]]:
        check_selection(selection, keys, url, found={name for f in findings for name in f.selected})
        bits = np.bitwise_or.reduce([np.frombuffer(f.claimed, np.uint8) for f in findings])
        claimed = {key for key, bit in zip(keys, np.unpackbits(bits).tolist(), strict=False) if bit}
        # Tied tensors are one tensor, and any of its names accounts for it.
        sources = {entry.tied_to or key for key, entry in manifest.tensors.items() if key in claimed}
        claimed |= {key for key, entry in manifest.tensors.items() if entry.tied_to in sources or key in sources}
        unclaimed = [key for key in keys if key not in claimed and selection.covers(key)]
        adoptable = {key for f in findings for key in f.adoptable}
        report = LoadReport(
            missing=tuple(dict.fromkeys(key for f in findings for key in f.missing)),
            unexpected=tuple(key for key in unclaimed if key not in adoptable),
            casts={key: cast for f in findings for key, cast in f.casts.items()},
        )
        wrong_shapes = {key: shapes for f in findings for key, shapes in f.wrong_shapes.items()}
        if wrong_shapes or (strict and (report.missing or report.unexpected)):
            raise CheckpointError(_explain(url, report if strict else LoadReport(), wrong_shapes, keys))
        return report, [key for key in unclaimed if key in adoptable]

    claimed = np.packbits(np.array([key in walk.claimed for key in keys], bool)).tobytes()
    adoptable, tensors = walk.adoptable(), walk.items
    findings = _Findings(claimed, adoptable, walk.missing, tensors.wrong_shapes, tensors.casts, walk.selected)
    report, adopted = ranks.decide("matching keys", findings, judge)
    if adopted:
        for key in set(adopted).intersection(adoptable):
            walk.adopt(key)
        ranks.barrier("reading values")
    return report


def check_selection(selection: Selection, keys: Sequence[str], url: str, found: Iterable[str] = ()) -> None:
    """A name that matches nothing is a typing error, and would otherwise load nothing without a word."""
    for name in set(selection.names or ()) - set(found):
        if not any(f"{key}.".startswith(f"{name}.") for key in keys):
            top = dict.fromkeys(key.partition(".")[0] for key in keys)
            raise CheckpointError(f"select={name!r} matches nothing in {url}, which holds {enumerate_some(top)}.")


def _explain(url: str, report: LoadReport, wrong_shapes: Mapping[str, tuple[Shape, Shape]], keys: list[str]) -> str:
    lines = [f"The state does not match {url}. Nothing was loaded."]
    if wrong_shapes:
        shown = [f"{key!r} is {saved} there and {here} here" for key, (saved, here) in list(wrong_shapes.items())[:8]]
        lines.append(f"Wrong shape ({len(wrong_shapes)}): {'; '.join(shown)}. Check the model's configuration.")
    if report.missing:
        lines.append(f"Missing from the checkpoint ({len(report.missing)}): {enumerate_some(report.missing)}.")
        for key in report.missing[:3]:
            if key in report.unexpected:
                lines.append(f"  {key!r} is a sharded tensor there and a plain value here. Put a tensor in its place.")
            elif near := difflib.get_close_matches(key, (report.unexpected or keys)[:2000], n=1):
                lines.append(f"  For {key!r}, did you mean {near[0]!r}?")
    if report.unexpected:
        lines.append(f"Unexpected in the checkpoint ({len(report.unexpected)}): {enumerate_some(report.unexpected)}.")
    if any(re.search(r"state\.\d+\.\w+$", key) for key in report.unexpected):
        lines.append("A new optimizer's state_dict() has no tensors to fill. Pass the optimizer itself, also to save.")
    elif report.missing or report.unexpected:
        lines.append("To load only a part, name it with select=, or pass strict=False.")
    return "\n".join(lines)
