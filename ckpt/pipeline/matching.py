"""Judges strictness over all ranks' keys together, since no pipeline stage holds them all."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ckpt.core.box import Shape
from ckpt.core.dtypes import ITEMSIZE
from ckpt.core.errors import CheckpointError, MismatchError, enumerate_some
from ckpt.core.manifest import Manifest
from ckpt.distributed.coordinator import Coordinator
from ckpt.pipeline.pretrained import Adapted
from ckpt.state.load_walk import LoadWalk
from ckpt.state.selection import Selection


@dataclass(frozen=True, slots=True)
class LoadReport:
    """The result of a load: how the state and the checkpoint differed, over all ranks.

    Attributes:
        missing: The keys that are in the state but not in the checkpoint. They were left as they were.
        unexpected: The keys that are in the checkpoint but not in the state. They were not loaded.
        casts: For the key of each tensor that was converted, the names of its saved dtype and its dtype in the state.
        resized: For the key of each tensor that `resize` loaded in part, its saved shape and its shape in the state.
    """

    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()
    casts: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    resized: Mapping[str, tuple[Shape, Shape]] = field(default_factory=dict)


class _Findings(NamedTuple):
    claimed: bytes
    """One bit for each key of the checkpoint."""
    adoptable: list[str]
    missing: list[str]
    wrong_shapes: dict[str, tuple[Shape, Shape]]
    casts: dict[str, tuple[str, str]]
    selected: set[str]
    resized: dict[str, tuple[Shape, Shape]]


def match(
    walk: LoadWalk,
    adapted: Adapted,
    ranks: Coordinator,
    strict: bool,
    caller_judges: bool,
    clues: Callable[[], list[str]],
) -> LoadReport:
    """Compare the keys and shapes of all ranks' states with the checkpoint's, and report how they differ.

    Raises, on all ranks and before anything has changed, if the state does not fit. `clues` add to that error.
    """
    url, selection = walk.checkpoint.storage.url, walk.selection
    # Ranks with other parts of a model may have other views, so they speak of the checkpoint's own keys.
    manifest = adapted.views[-1].source.manifest if adapted.views else walk.saved.manifest
    keys, seen = ([*each.tensors, *each.values] for each in (manifest, walk.saved.manifest))

    def judge(findings: list[_Findings]) -> tuple[LoadReport, list[str]]:
        check_selection(selection, seen, url, found={name for f in findings for name in f.selected})
        bits = np.bitwise_or.reduce([np.frombuffer(f.claimed, np.uint8) for f in findings])
        claimed = {key for key, bit in zip(keys, np.unpackbits(bits).tolist(), strict=False) if bit}
        # Tied tensors are one tensor, and any of its names accounts for it.
        sources = {entry.tied_to or key for key, entry in manifest.tensors.items() if key in claimed}
        claimed |= {key for key, entry in manifest.tensors.items() if entry.tied_to in sources or key in sources}
        is_selected = (
            adapted.origins(filter(selection.covers, seen)).__contains__ if adapted.views else selection.covers
        )
        unclaimed = [key for key in keys if key not in claimed and is_selected(key)]
        adoptable = {key for f in findings for key in f.adoptable}
        report = LoadReport(
            missing=tuple(dict.fromkeys(key for f in findings for key in f.missing)),
            unexpected=tuple(key for key in unclaimed if key not in adoptable),
            casts={key: cast for f in findings for key, cast in f.casts.items()},
            resized={key: shapes for f in findings for key, shapes in f.resized.items()},
        )
        wrong_shapes = {key: shapes for f in findings for key, shapes in f.wrong_shapes.items()}
        keys_differ = report.missing or report.unexpected
        alike = _lookalikes(report, claimed, keys)
        objection = "" if caller_judges else _objection(report, claimed, keys, adapted, "model" in alike)
        if selection.names and report.unexpected and not (report.missing or claimed or adoptable or caller_judges):
            objection = "The state has nothing under the selected names. Pass a dict that has your objects under them."
        if wrong_shapes or objection or (strict and keys_differ):
            shown = report if strict or objection else LoadReport()
            if not manifest.hints.frozen.keys().isdisjoint(report.missing):
                objection = "It holds only what trained. Load the frozen base first, and pass ckpt.Trainable(model)."
            lines = [_explain(url, shown, wrong_shapes, manifest), *clues()]
            lines += [f"For {part!r}, did you mean {other!r}?" for part, other in alike.items() if shown.missing]
            raise MismatchError("\n".join(lines)).advising(_advise(shown, bool(wrong_shapes), objection, bool(alike)))
        return report, [key for key in unclaimed if key in adoptable]

    loaded = adapted.origins(walk.claimed.intersection(seen)) if adapted.views else walk.claimed
    claimed = np.packbits(np.array([key in loaded for key in keys], bool)).tobytes()
    missing = [key for key in walk.missing if key not in adapted.optional and not _is_late_addition(key, walk)]
    adoptable, tensors = walk.adoptable(), walk.items
    findings = _Findings(
        claimed, adoptable, missing, tensors.wrong_shapes, tensors.casts, walk.selected, tensors.resized
    )
    report, adopted = ranks.decide("matching keys", findings, judge)
    if adopted:
        for key in set(adopted).intersection(adoptable):
            walk.adopt(key)
        ranks.barrier("reading values")
    return report


def check_selection(selection: Selection, keys: Sequence[str], url: str, found: Iterable[str] = ()) -> None:
    """Refuse a name in `select` that matches no key. It is a typing error, and would load nothing without a word."""
    for name in set(selection.names or ()) - set(found):
        if not any(name in selection.matching(key) for key in keys):
            top = dict.fromkeys(key.partition(".")[0] for key in keys)
            raise CheckpointError(f"select={name!r} matches nothing in {url}, which holds {enumerate_some(top)}.")


def left_out(report: LoadReport, url: str) -> list[str]:
    """The warning, if any, for a load that was not strict."""
    parts = [
        f"{len(keys)} {what}: {enumerate_some(keys)}"
        for keys, what in ((report.missing, "kept as they were"), (report.unexpected, "saved but not loaded"))
        if keys
    ]
    return [f"strict=False left keys out of the load from {url}. {'; '.join(parts)}."] if parts else []


def _is_late_addition(key: str, walk: LoadWalk) -> bool:
    """Whether torch itself does without this key, which the files of its early versions lack."""
    return key.endswith(".num_batches_tracked") and not walk.checkpoint.has_checksums


def _lookalikes(report: LoadReport, claimed: set[str], keys: list[str]) -> dict[str, str]:
    """For each part of the state that is missing as a whole, a saved part that was not selected and resembles it."""

    def parts(some: Iterable[str]) -> dict[str, set[str]]:
        names: dict[str, set[str]] = {}
        for key in some:
            names.setdefault(key.partition(".")[0], set()).add(key.rpartition(".")[2])
        return names

    if not (missing := parts(report.missing)):
        return {}
    saved, known = parts(keys), parts([*claimed, *report.unexpected])
    others, found = [part for part in saved if part not in known], {}
    for part in (part for part in missing if part not in saved):
        by_content = (other for other in others if saved[other] & missing[part])
        if alike := [*difflib.get_close_matches(part, others, n=1, cutoff=0.5), *by_content]:
            found[part] = alike[0]
    return found


def _objection(report: LoadReport, claimed: set[str], keys: list[str], adapted: Adapted, is_elsewhere: bool) -> str:
    """Why not even `strict=False` can give a right model, if that is so."""
    is_missing, is_loaded = (any(key.startswith("model.") for key in some) for some in (report.missing, claimed))
    if report.missing and (not claimed or (is_missing and not is_loaded and (report.unexpected or is_elsewhere))):
        return f"No key{' of the model' * bool(claimed)} matches. Check the path, or map the names with rename=."
    widened = {key: saved for key, (saved, here) in report.casts.items() if ITEMSIZE[saved] == 1 < ITEMSIZE[here]}
    left = {*report.unexpected, *(key for key in keys if "scale" in key and key not in claimed)} if widened else ()
    beside = {key.rpartition(".")[0] for key in left}
    for key, saved in widened.items():
        if saved != "bool" and any({own, own.rpartition(".")[0]} & beside for own in adapted.origins([key])):
            return f"{key!r} holds {saved} codes, whose scales would be left out. Load it into a quantized model."
    return ""


def _explain(url: str, report: LoadReport, wrong_shapes: Mapping[str, tuple[Shape, Shape]], saved: Manifest) -> str:
    lines, keys = [f"The state does not match {url}. Nothing was loaded."], [*saved.tensors, *saved.values]
    if wrong_shapes:
        shown = [f"{key!r} is {there} there and {here} here" for key, (there, here) in list(wrong_shapes.items())[:8]]
        lines.append(f"Wrong shape ({len(wrong_shapes)}): {'; '.join(shown)}.")
    if report.missing:
        lines.append(f"Missing from the checkpoint ({len(report.missing)}): {enumerate_some(report.missing)}.")
        for key in report.missing[:3]:
            if key in report.unexpected and key in saved.values:
                lines.append(f"  {key!r} is one value there, such as an object pickled whole. ckpt.read returns it.")
            elif key in report.unexpected:
                lines.append(f"  {key!r} is a sharded tensor there and a plain value here. Put a tensor in its place.")
            elif near := difflib.get_close_matches(key, (report.unexpected or keys)[:2000], n=1):
                lines.append(f"  For {key!r}, did you mean {near[0]!r}?")
    if report.unexpected:
        lines.append(f"Unexpected in the checkpoint ({len(report.unexpected)}): {enumerate_some(report.unexpected)}.")
    return "\n".join(lines)


def _advise(report: LoadReport, has_wrong_shapes: bool, objection: str, has_lookalikes: bool) -> str:
    """The way out, by the keywords of `load`. A caller that does not take those replaces it."""
    lines = ["Check the model's configuration, or name the tensors of another shape in resize=."] * has_wrong_shapes
    if any(re.search(r"state\.\d+\.\w+$", key) for key in report.unexpected):
        lines.append("A new optimizer's state_dict() has no tensors to fill. Pass the optimizer itself, also to save.")
    elif objection:
        lines.append(objection)
    elif report.missing and (report.unexpected or has_lookalikes):  # Probably the same things, under other names.
        lines.append(
            "If these are the same things, map their names with rename=. To load only a part, name it with select=."
        )
    elif report.missing or report.unexpected:
        lines.append("To load only a part, name it with select=, or pass strict=False.")
    return " ".join(lines)
