"""Recognises other tools' steps in a folder by their names, so that a job never starts from 0 beside them."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from ckpt.core.errors import CheckpointError
from ckpt.storage import Storage
from ckpt.strategies.trainers import ZERO_MODEL_FILE

TRACKER = "latest_checkpointed_iteration.txt"
_NUMBERED = re.compile(r"(?:checkpoint|ckpt|global_step|iter|step)[-_]?(\d{1,18})")
_KINDS = {
    r"manifest\.json": "ckpt's, under another name",
    r"\.metadata|.*\.distcp": "DCP",
    r"model_world_size_.*\.pt": "per-rank .pt files",
    r".*\.safetensors": "Hugging Face",
    r"rng_state(_\d+)?\.pth": "transformers' Trainer",
    ZERO_MODEL_FILE: "DeepSpeed",
    r".*\.(pt|pth|bin|ckpt)": "torch.save",
}


class ForeignStep(NamedTuple):
    """A checkpoint that another tool has written, with the step number in its folder's name, if there is one."""

    number: int | None
    storage: Storage
    """The folder to load: that of the step, or the one inside it that holds the model."""
    kind: str


def kind_of(files: Iterable[str]) -> str | None:
    """The format that these file names suggest, in words for a message, or None."""
    names = list(files)
    return next((kind for pattern, kind in _KINDS.items() if any(re.fullmatch(pattern, n) for n in names)), None)


def number_in(url: str) -> int | None:
    """The step that a path names, as `checkpoint-500` and `global_step_40/actor` do."""
    matches = map(_NUMBERED.fullmatch, reversed(url.rstrip("/").removesuffix("/dist_ckpt").split("/")[-2:]))
    return next((int(match[1]) for match in matches if match), None)


def tracked_step(root: Storage, steps: Iterable[ForeignStep]) -> Storage:
    """The step that the tracker file names. Megatron and verl write it last, so a later step may be unfinished."""
    named = root.get(TRACKER).decode("utf-8-sig", "replace").strip()
    if named == "release":
        return root.child(named)
    for step in steps:
        if named.isdecimal() and step.number == int(named[:20]):
            return step.storage
    raise CheckpointError(
        f"{root.describe(TRACKER)} names the step {named[:40]!r}, which is not in that folder. Correct the file, or "
        "pass the folder of one step."
    )


def foreign_steps(root: Storage, but_for: Iterable[str] = ()) -> list[ForeignStep]:
    """The other tools' steps in `root`, the newest last, leaving out the folders named in `but_for`.

    A folder counts if it is named like a step and holds a checkpoint's files, or if it is DCP's.
    """
    found = [ForeignStep(None, root, "DCP")] if ".metadata" in root.files() else []
    for name in sorted(set(root.folders()) - (ours := set(but_for))):
        match, folder = _NUMBERED.fullmatch(name), root.child(name)
        if folder.is_link() and os.path.basename(os.path.realpath(folder.url)) in ours:
            continue  # A trainer's own name for one of the run's steps.
        with contextlib.suppress(PermissionError):
            if match is None:
                found += [ForeignStep(None, folder, "DCP")] if ".metadata" in folder.files() else []
                continue
            places = [*map(folder.child, sorted(folder.folders(), key=lambda inner: inner != "actor"))]
            places.insert(int(any(place.url.endswith("/actor") for place in places)), folder)
            if "actor" in folder.folders():  # verl keeps Megatron's files one further down.
                places.insert(0, folder.child("actor").child("dist_ckpt"))
            kinds = ((place, kind_of(place.files())) for place in places)
            found += next(([ForeignStep(int(match[1]), place, kind)] for place, kind in kinds if kind), [])
    return sorted(found, key=lambda step: -1 if step.number is None else step.number)
