"""Says what a path seems to be when a command cannot use it, and what to pass instead. It goes by names alone."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ckpt.core.errors import CheckpointError, NoCheckpointError, enumerate_some
from ckpt.core.manifest import MANIFEST
from ckpt.manager.foreign import TRACKER, ForeignStep, kind_of, tracked_step
from ckpt.manager.steps import IDENTITY, RunFolder, Step
from ckpt.storage import Storage, open_storage
from ckpt.strategies.folder import STEP, markers_in
from ckpt.strategies.source import TORCH_SUFFIXES

Wanted = Literal["checkpoint", "run", "checkpoint or run"]

_MOST_FOLDERS, _DEPTH = 60, 4
_TRAINERS = {
    r"checkpoint-\d+": "the output_dir of transformers' Trainer",
    r"global_step_\d+": "a run of verl's or EasyR1's",
    r"global_step\d+": "a run of DeepSpeed's",
    r"iter_\d+": "a run of Megatron's",
    r"step-\d+": "a run of torchtitan's",
    r".*\.ckpt": "the dirpath of Lightning's ModelCheckpoint",
}


class _Holder(NamedTuple):
    """A folder that is a checkpoint, or that has checkpoints directly inside it."""

    what: str
    newest: str | None
    """The checkpoint to pass."""
    is_run: bool = False
    """Whether it is a run of ckpt's."""


def is_run(storage: Storage) -> bool:
    """Whether the folder has steps of ckpt's, or the history of a run."""
    run = RunFolder(storage)
    try:
        return MANIFEST not in storage.files() and bool(run.numbers() or run.journal.read())
    except NotADirectoryError:
        return False


def is_published(steps: list[Step]) -> bool:
    """Whether these are the versions of a `WeightPublisher`."""
    return any(step.manifest and step.manifest.backend == "delta" for step in steps)


def local_dir_note(storage: Storage) -> str | None:
    """A sentence about the folder, if it is one node's `local_dir`."""
    if IDENTITY not in storage.files():
        return None
    root = "a run"
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        root = f"the run {json.loads(storage.get(IDENTITY))['root']}"
    return f"This is one node's local_dir of {root}. Of a step that several nodes saved, it has only some files."


def why_no_steps(run: RunFolder) -> str:
    """For a run that has a history and no step."""
    tip = run.history().tip
    return (f"Step {tip} was here, and has been removed. " if tip >= 0 else "No step has arrived here yet. ") + (
        "If the job has a local_dir, its steps may be only on the nodes: pass that folder, on a node, to see them. "
        "A job that resumes on those nodes uploads the newest."
    )


def trainer_of(storage: Storage) -> str:
    """What a folder of other tools' steps seems to be."""
    names = [*storage.folders(), *storage.files()]
    known = (what for pattern, what in _TRAINERS.items() if any(re.fullmatch(pattern, name) for name in names))
    return next(known, "a folder of numbered checkpoints")


def newest_of(root: Storage, steps: list[ForeignStep]) -> str:
    """The newest of other tools' steps, or the one that their tracker file names, since a later may be unfinished."""
    if TRACKER in root.files():
        with contextlib.suppress(CheckpointError):
            return tracked_step(root, steps).url
    return steps[-1].storage.url


def refusal(storage: Storage, wanted: Wanted, original: NoCheckpointError | None = None) -> NoCheckpointError:
    """The error for a path that is not what a command wants. `original` is kept where it says more."""
    explanation = None
    with contextlib.suppress(CheckpointError, OSError):
        explanation = _explain(storage, wanted)
    if explanation is None and original is not None:
        return original
    opening = "There is no run at" if wanted == "run" else "There is no checkpoint at"
    return NoCheckpointError(f"{opening} {storage.url}. {explanation or 'Check the path.'}")


def _explain(storage: Storage, wanted: Wanted) -> str | None:
    if storage.is_local and not os.path.isdir(storage.url):
        return _explain_file(storage, wanted) if os.path.exists(storage.url) else _explain_absence(storage)
    files, folders = storage.files(), sorted(storage.folders())
    if markers_in(files) and MANIFEST not in files:  # A save that has not finished, or a deleted checkpoint.
        return None
    holder = _holder(storage)
    if holder and wanted != "run":
        return _explain_holder(storage, holder)
    if inside := [(place, found) for place, found in _search(storage) if found.is_run or wanted != "run"]:
        place, found = next(((p, f) for p, f in inside if f.newest), inside[0])
        names = enumerate_some((p.url.removeprefix(f"{storage.url}/") for p, _ in inside), 5)
        kinds = " and ".join(sorted({"checkpoints" if f.newest == p.url else "runs" for p, f in inside}))
        example = place.url if found.is_run and wanted != "checkpoint" else found.newest or place.url
        return f"It seems to be a folder of {kinds}: {names}. Pass one {wanted}, such as {example}"
    if not files and not folders:
        state = "The folder is empty." if storage.is_local else "Nothing is stored under that name."
        return f"{state} Check the path, or wait for the job's first save."
    if wanted != "run" and any(name.endswith(TORCH_SUFFIXES) for name in files):
        return None
    if around := _around(storage, wanted):
        return around
    if holder:
        return f"It seems to be {holder.what}. This command needs the root of a CheckpointManager."
    return f"It holds {enumerate_some([*folders, *sorted(files)], 5)}, and no {wanted} that ckpt knows. Check the path."


def _explain_holder(storage: Storage, holder: _Holder) -> str | None:
    if holder.newest is None:
        run = RunFolder(storage)
        advice = f"`ckpt-inspect {storage.url}` lists its steps." if run.numbers() else why_no_steps(run)
        return f"It is a run with no committed step. {advice}"
    if holder.newest == storage.url:
        return None
    what = holder.what
    if not holder.is_run and is_run(steps := storage.child("steps")):
        what += f", with a run of further steps in {steps.url}"
    return f"It seems to be {what}. Pass a checkpoint inside it, such as {holder.newest}"


def _explain_absence(storage: Storage) -> str:
    above, name = os.path.split(storage.url)
    if STEP.fullmatch(name) or re.fullmatch(r"(step_?)?\d+", name):
        holder = _holder(open_storage(above))
        if holder and holder.is_run and holder.newest:
            return f"The run has no such step. `ckpt-inspect {above}` lists its steps, such as {holder.newest}"
    return "That path does not exist. Check it, and that its file system is mounted on this host."


def _explain_file(storage: Storage, wanted: Wanted) -> str:
    if os.path.isfile(storage.url) and wanted != "run" and not storage.url.endswith(TORCH_SUFFIXES):
        with open(storage.url, "rb") as file:
            start = file.read(256)
        if start.startswith(b"PK") and b"data.pkl" in start:
            return "It seems to be a file of torch.save. Rename it to end in .pt, and pass that."
        if start[4:10] == b'\0\0\0\0{"':
            return "It seems to be a safetensors file. Rename it to end in .safetensors, and pass that."
    advice = "a run's folder" if wanted == "run" else "a checkpoint's folder, or a .safetensors or .pt file"
    return _around(storage, wanted) or f"It is a file of no format that this command reads. Pass {advice}."


def _around(storage: Storage, wanted: Wanted) -> str | None:
    """Advice for a path that lies directly inside a run or a checkpoint."""
    if storage.is_local:
        above = open_storage(os.path.dirname(storage.url))
        with contextlib.suppress(CheckpointError, OSError):
            if is_run(above) and (holder := _holder(above)):
                instead = holder.newest if wanted == "checkpoint" and holder.newest else above.url
                return f"It is a part of a run. Pass {instead}"
            if wanted != "run" and _is_checkpoint(above):
                return f"It is a part of a checkpoint. Pass the whole folder, {above.url}"
    return None


def _is_checkpoint(storage: Storage) -> bool:
    """A file of `torch.save` does not make one, since it may hold anything."""
    return kind_of(storage.files()) not in (None, "torch.save")


def _holder(storage: Storage) -> _Holder | None:
    run = RunFolder(storage)
    if is_run(storage):
        steps = run.steps()
        newest = next((run.folder(s.number).url for s in reversed(steps) if s.state in ("committed", "foreign")), None)
        return _Holder("a root of published weights" if is_published(steps) else "a run", newest, True)
    if _is_checkpoint(storage):
        return _Holder("one checkpoint", storage.url)
    if "actor" in storage.folders():
        for place in (storage.child("actor"), storage.child("actor").child("dist_ckpt")):
            if _is_checkpoint(place):
                return _Holder("a step of verl's or EasyR1's, which has a folder for each model", place.url)
    saved = {name: info.modified for name, info in storage.files().items() if name.endswith(".ckpt")}
    for name in (name for name in storage.folders() if name.endswith(".ckpt")):
        if _is_checkpoint(inner := storage.child(name)):
            saved[name] = max(info.modified for info in inner.files().values())
    if saved:
        return _Holder(_TRAINERS[r".*\.ckpt"], storage.describe(max(saved, key=saved.__getitem__)))
    if others := [step for step in run.foreign_steps([]) if step.number is not None]:
        return _Holder(trainer_of(storage), newest_of(storage, others))
    return None


def _search(storage: Storage) -> Iterator[tuple[Storage, _Holder]]:
    """The runs and checkpoints below a folder, the nearest first. It looks at only a few dozen folders."""

    def children(parent: Storage, depth: int) -> Iterator[tuple[Storage, int]]:
        names = sorted(name for name in parent.folders() if not name.startswith("."))
        return ((parent.child(name), depth) for name in itertools.islice(names, _MOST_FOLDERS))

    waiting = deque(children(storage, 1))
    for _ in range(_MOST_FOLDERS):
        if not waiting:
            return
        place, depth = waiting.popleft()
        with contextlib.suppress(CheckpointError, OSError):
            if holder := _holder(place):
                yield place, holder
            elif depth < _DEPTH:
                waiting += children(place, depth + 1)
