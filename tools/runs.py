"""The commands on a whole run: its steps, `rollback`, `pin` and `gc`."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from rich.console import RenderableType
from rich.filesize import decimal

from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.manifest import Manifest
from ckpt.manager.history import History
from ckpt.manager.owner import Owner, retiring
from ckpt.manager.run import Run
from ckpt.manager.steps import IDENTITY, RunFolder, Step
from ckpt.storage import Storage
from ckpt.strategies import folder
from ckpt.tools.folders import is_published, is_run, local_dir_note, newest_of, refusal, trainer_of, why_no_steps
from ckpt.tools.sizes import freed_bytes, inherited_bytes
from ckpt.tools.terminal import Report, counted, line, named_numbers, table

_STYLES = {"abandoned": "dim", "unfinished": "dim", "damaged": "red", "unreadable": "yellow"}
_SPARE_COLUMNS = ("ranks", "generation", "adds", "time", "parent", "size")


def list_steps(root: Storage) -> Report:
    """The steps of a run with their history, and the steps of other tools in its folder."""
    note = local_dir_note(root)
    run = RunFolder(root, partial=note is not None)
    history = run.history()
    own, held = run.steps(history), run.journal.held(time.time())
    inherited = inherited_bytes(run, {step.number: step.manifest for step in own if step.manifest})
    steps = [_describe(run, step, history, step.number in held, inherited.get(step.number, 0)) for step in own]
    others = run.foreign_steps(own)
    usable = [step for step in steps if step["state"] in ("committed", "unreadable")]
    resume = usable[-1]["step"] if usable and usable[-1]["state"] == "committed" else None
    stored = sum(step["added_bytes"] or 0 for step in steps)

    view: list[Any] = []
    sentences: list[str] = []
    if steps:
        noun = "version" if is_published(own) else "step"
        view += [_steps_table(steps, noun, None if note else resume), line("")]
        saved = sum(inherited.values())
        sharing = f" Without their shared files it would be {decimal(stored + saved)}." if saved else ""
        sentences.append(f"{counted(len(steps), noun)}, {decimal(stored)}{'' if note else ' in all'}.{sharing}")
        sentences += _history_in_words(steps, history)
    if others:
        rows = [(other.storage.url.removeprefix(f"{root.url}/"), other.kind) for other in others]
        view += [table(("not a step of this run" if steps else "checkpoint", "format"), rows), line("")]
    if note:
        sentences.append(note)
    elif resume is not None and is_published(own):
        sentences.append(f"These are published weights. A follower takes version {resume}, {run.folder(resume).url}")
    elif resume is not None:
        sentences.append(f"A resume picks step {resume}, if its checksums hold.")
    elif others:
        newest = newest_of(root, others)
        sentences += [
            "No step can be resumed." if steps else f"This seems to be {trainer_of(root)}.",
            f"To look into a checkpoint, pass its own path, such as {newest}",
            f"To go on from it with a manager, pass resume(start_from={newest!r}).",
        ]
    else:
        sentences.append("No step can be resumed." + ("" if steps else f" {why_no_steps(run)}"))
    problems = [line(f"Step {step['step']}: {step['problem']}", "red") for step in steps if step["problem"]]
    foreign = [{"path": other.storage.url, "step": other.number, "format": other.kind} for other in others]
    data = {"path": root.url, "steps": steps, "foreign": foreign, "resume": resume, "stored_bytes": stored}
    return Report(data, [*view, *problems, *map(line, sentences)], good=not problems)


def _steps_table(steps: list[dict[str, Any]], noun: str, resume: int | None) -> RenderableType:
    """The columns about sharing and about the history appear only in a run that has something to say there."""
    shares = any(step["added_bytes"] != step["bytes"] for step in steps)
    has_generations = len({step["generation"] for step in steps} - {None}) > 1
    has_branches = any(step["state"] == "abandoned" for step in steps)
    marker = "  <- newest" if noun == "version" else "  <- resume"

    def row(step: dict[str, Any]) -> tuple[object, ...]:
        metrics, parent = named_numbers(step["metrics"]), step["parent"]
        if noun == "version" and "whole" in step["metrics"]:
            metrics = "all weights" if step["metrics"]["whole"] else "changes"
        return (
            step["step"],
            parent if has_branches and parent is not None else "",
            (has_generations and step["generation"]) or "",
            step["time"] or "",
            "" if step["bytes"] is None else decimal(step["bytes"]),
            decimal(step["added_bytes"]) if shares and step["bytes"] is not None else "",
            step["ranks"] or "",
            metrics,
            ", ".join([step["state"], *(name for name in ("pinned", "held") if step[name])])
            + (marker if step["step"] == resume else ""),
        )

    headings = noun, "parent", "generation", "time", "size", "adds", "ranks"
    styles = ["bold" if step["step"] == resume else _STYLES.get(step["state"], "") for step in steps]
    last = "holds" if noun == "version" else "metrics", "state"
    return table((*headings, *last), map(row, steps), _SPARE_COLUMNS, styles)


def _history_in_words(steps: list[dict[str, Any]], history: History) -> Iterator[str]:
    """A sentence for each step that the run has gone back to, with the steps that this abandoned."""
    left: dict[float, list[int]] = {}
    for step in (step for step in steps if step["state"] == "abandoned"):
        fork = history.last_step_of(step["generation"] or 0)
        left.setdefault(fork if 0 <= fork < step["step"] else -1, []).append(step["step"])
    for fork, numbers in left.items():
        cause = f"The run went back to step {fork}, and" if fork >= 0 else "The run has"
        yield f"{cause} abandoned {'step' if len(numbers) == 1 else 'steps'} {enumerate_some(numbers)}."
    if left:
        yield "`ckpt-inspect gc RUN --delete` deletes abandoned steps, unless they are pinned or held."


def roll_back(root: Storage, number: int) -> Report:
    _check_root(root, f"Call manager.rollback({number}) in the job, or give its root.")
    run = RunFolder(root)
    history = run.history()
    step = run.inspect(number, history)
    is_whole = step.manifest is not None and not folder.known_damaged(step.manifest, run.folder(number).files())
    if step.manifest is None or not is_whole or step.state not in ("committed", "abandoned"):
        problem = step.problem if step.state == "damaged" else f"`ckpt-inspect {run.storage.url}` lists the steps."
        raise CheckpointError(f"{run.storage.url} has no whole step {number} to go back to. {problem}")
    history = Owner.claim(
        run, secrets.token_hex(8), None, history.origin_of(number, step.manifest), is_rollback=True
    ).history
    abandoned = [step.number for step in run.steps(history) if step.state == "abandoned"]
    summary = (
        f"The run goes on from step {number}. A job that is still training it will stop at its next save, or with a "
        "local_dir at its next upload."
    )
    view = [line(summary), *([line(f"Abandoned: {enumerate_some(abandoned, 20)}.")] if abandoned else [])]
    return Report({"path": run.storage.url, "resume": number, "abandoned": abandoned}, view)


def set_pin(root: Storage, number: int, is_pinned: bool) -> Report:
    _check_root(root, "Give its root, once the step is uploaded.")
    (Run(root).pin if is_pinned else Run(root).unpin)(number)
    summary = f"Step {number} is {'pinned' if is_pinned else 'not pinned'}."
    return Report({"path": root.url, "step": number, "pinned": is_pinned}, [line(summary)])


def timestamp(created: float) -> str | None:
    return datetime.fromtimestamp(created, UTC).strftime("%Y-%m-%d %H:%M:%SZ") if 0 < created < 1e11 else None


def _check_root(storage: Storage, advice: str) -> None:
    """Raise unless the folder is a run's root. `advice` is for a node's local_dir."""
    if not is_run(storage):
        raise refusal(storage, "run")
    if IDENTITY in storage.files():
        raise CheckpointError(f"{storage.url} is one node's local_dir, which has no say in the run's history. {advice}")


def _describe(run: RunFolder, step: Step, history: History, is_held: bool, inherited: int) -> dict[str, Any]:
    manifest = step.manifest
    nbytes = manifest and _bytes_of(run, step, manifest)
    generation = manifest and history.generation_of(manifest)
    return {
        "step": step.number,
        "state": step.state,
        "time": manifest and timestamp(manifest.created),
        "bytes": nbytes,
        "added_bytes": nbytes and nbytes - inherited,
        "ranks": manifest and manifest.world_size,
        "metrics": history.metrics_of(step.number, manifest) if manifest else {},
        "generation": generation,
        "parent": manifest.lineage.parent if manifest and manifest.lineage and generation else None,
        "pinned": history.pins.get(step.number) == step.version[1],
        "held": is_held,
        "problem": step.problem if step.problem and step.state != "foreign" else None,
    }


def _bytes_of(run: RunFolder, step: Step, summary: Manifest) -> int:
    """A step's summary lacks its tensors, which count where the backend's files are too many to be listed."""
    if summary.folders:
        with contextlib.suppress(CheckpointError):
            return folder.read_manifest(run.open(step)).nbytes
    return summary.nbytes


def collect_garbage(root: Storage, delete: bool) -> Report:
    """List or delete the abandoned steps, and the files of dead attempts.

    An attempt is dead once its marker has expired. A running save keeps its marker fresh, and so is safe.
    """
    run = RunFolder(root)
    is_file = root.is_local and os.path.isfile(root.url)
    if is_file or not ((numbers := run.numbers()) or root.files() or run.journal.read()):
        raise refusal(root, "run")
    history = run.history()
    own = [number for number in numbers if not run.folder(number).is_link()]  # A link's files are another run's.
    steps = [run.inspect(number, history) for number in own]

    def unwanted(now: History) -> list[Step]:
        kept = {*run.journal.held(time.time()), *now.writing}
        fresh = (
            run.inspect(step.number, now) for step in steps if step.state == "abandoned" and step.number not in kept
        )
        return [step for step in fresh if step.state == "abandoned" and now.pins.get(step.number) != step.version[1]]

    def retire(now: History) -> History:
        chosen = unwanted(now)
        # This command may freeze before it deletes, just as a job may.
        return run.guard(retiring(now, chosen), {*(step.number for step in chosen), *now.retiring})

    found: list[tuple[str, int]] = []
    abandoned = [step.number for step in unwanted(history)]
    files: dict[str, int] = {}
    for number in sorted({*abandoned, *history.retiring}.intersection(own)):
        inside = {run.folder(number).describe(name): info.size for name, info in run.folder(number).walk().items()}
        found.append((run.folder(number).url, sum(inside.values())))
        files |= inside
    step_count, freed = len(found), freed_bytes(root, files)
    if delete and found:
        run.finish_retiring(history := run.update(retire), run.update)
    # On a node's disk, the newest files may belong to a step whose manifest has reached only the other nodes.
    swept = [number for number in own if number <= history.tip] if IDENTITY in root.files() else own
    for leftovers in (folder.leftovers(root), *(run.leftovers(number, history) for number in swept)):
        sizes = leftovers.storage.walk() if leftovers.names else {}
        dead = {leftovers.storage.describe(name): sizes[name].size for name in leftovers.names if name in sizes}
        found += dead.items()
        freed += freed_bytes(root, {path: size for path, size in dead.items() if path not in files})
        if delete:
            leftovers.delete()
    counts = {"step": step_count, "file": len(found) - step_count}
    what = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
    room = decimal(freed) + ("" if freed >= sum(size for _, size in found) else " (shared files count once)")
    summary = f"Deleted {what}. That freed {room}." if delete else f"Pass --delete to delete {what} and free {room}."
    rows = [(path.removeprefix(f"{root.url}/"), decimal(size)) for path, size in found]
    data = {
        "leftovers": [{"path": path, "bytes": size} for path, size in found],
        "abandoned": abandoned,
        "deleted": delete,
        "freed_bytes": freed,
    }
    if not found:
        return Report(data, [line("No leftovers of dead attempts, and no abandoned steps that may be deleted.")])
    return Report(data, [table(("leftover", "size"), rows), line(summary)])
