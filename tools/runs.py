"""The commands on a whole run: its steps, `rollback`, `pin` and `gc`."""

from __future__ import annotations

import secrets
import time
from datetime import UTC, datetime
from typing import Any

from rich.filesize import decimal

from ckpt.core.errors import CheckpointError, NoCheckpointError, enumerate_some
from ckpt.manager.history import History
from ckpt.manager.owner import Owner, retiring
from ckpt.manager.run import Run
from ckpt.manager.steps import IDENTITY, RunFolder, Step
from ckpt.storage import Storage
from ckpt.strategies import folder
from ckpt.tools.terminal import Report, line, table


def list_steps(run: RunFolder) -> Report:
    history = run.history()
    own = run.steps(history)
    steps = [_describe(step, history, run.journal.held(time.time())) for step in own]
    others = run.foreign_steps(own)
    usable = [step for step in steps if step["state"] in ("committed", "unreadable")]
    resume = usable[-1]["step"] if usable and usable[-1]["state"] == "committed" else None
    rows = [
        (
            step["step"],
            step["time"] or "",
            "" if step["bytes"] is None else decimal(step["bytes"]),
            step["ranks"] or "",
            ", ".join(f"{name}={value:.6g}" for name, value in step["metrics"].items()),
            ", ".join([step["state"], *(name for name in ("pinned", "held") if step[name])])
            + ("  <- resume" if step["step"] == resume else ""),
        )
        for step in steps
    ]
    problems = [line(f"Step {step['step']}: {step['problem']}", "red") for step in steps if step["problem"]]
    verdict = "No step can be resumed." if resume is None else f"A resume picks step {resume}, if its checksums hold."
    if others and resume is None:
        verdict += f" To go on from another tool's, pass resume(start_from={others[-1].storage.url!r})."
    view: list[Any] = [table(("step", "time", "size", "ranks", "metrics", "state"), rows)] if rows else []
    view += [table(("not a step of this run", "format"), [(o.storage.url, o.kind) for o in others])] if others else []
    foreign = [{"path": other.storage.url, "step": other.number, "format": other.kind} for other in others]
    data = {"path": run.storage.url, "steps": steps, "foreign": foreign, "resume": resume}
    return Report(data, [*view, *problems, line(verdict)], good=not problems)


def roll_back(run: RunFolder, number: int) -> Report:
    _refuse_local_dir(run.storage, f"Call manager.rollback({number}) in the job, or give its root.")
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
    summary = f"The run goes on from step {number}. A job that is still training it will stop at its next save."
    view = [line(summary), *([line(f"Abandoned: {enumerate_some(abandoned, 20)}.")] if abandoned else [])]
    return Report({"path": run.storage.url, "resume": number, "abandoned": abandoned}, view)


def set_pin(root: Storage, number: int, is_pinned: bool) -> Report:
    _refuse_local_dir(root, "Give its root, once the step is uploaded.")
    (Run(root).pin if is_pinned else Run(root).unpin)(number)
    summary = f"Step {number} is {'pinned' if is_pinned else 'not pinned'}."
    return Report({"path": root.url, "step": number, "pinned": is_pinned}, [line(summary)])


def timestamp(created: float) -> str | None:
    return datetime.fromtimestamp(created, UTC).strftime("%Y-%m-%d %H:%M:%SZ") if 0 < created < 1e11 else None


def _refuse_local_dir(storage: Storage, advice: str) -> None:
    if IDENTITY in storage.files():
        raise CheckpointError(f"{storage.url} is one node's local_dir, which has no say in the run's history. {advice}")


def _describe(step: Step, history: History, held: set[int]) -> dict[str, Any]:
    manifest = step.manifest
    return {
        "step": step.number,
        "state": step.state,
        "time": manifest and timestamp(manifest.created),
        "bytes": manifest and manifest.nbytes,
        "ranks": manifest and manifest.world_size,
        "metrics": history.metrics_of(step.number, manifest) if manifest else {},
        "generation": manifest and history.generation_of(manifest),
        "pinned": history.pins.get(step.number) == step.version[1],
        "held": step.number in held,
        "problem": step.problem if step.problem and step.state != "foreign" else None,
    }


def collect_garbage(root: Storage, delete: bool) -> Report:
    """An attempt is dead once its marker has expired. A running save keeps its marker fresh, and so is safe."""
    run = RunFolder(root)
    if not (numbers := run.numbers()) and not root.files() and not run.journal.read():
        raise NoCheckpointError(f"There is no run at {root.url}. Check the path.")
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
    for number in {*abandoned, *history.retiring}.intersection(own):
        found.append((run.folder(number).url, sum(info.size for info in run.folder(number).walk().values())))
    if delete and found:
        run.finish_retiring(history := run.update(retire), run.update)
    for leftovers in (folder.leftovers(root), *(run.leftovers(number, history) for number in own)):
        sizes = leftovers.storage.walk() if leftovers.names else {}
        found += [(leftovers.storage.describe(name), sizes[name].size) for name in leftovers.names if name in sizes]
        if delete:
            leftovers.delete()
    total = f"{len(found)} {'files and steps' if abandoned else 'files'}, {decimal(sum(size for _, size in found))}"
    summary = f"Deleted {total}." if delete else f"{total}. Pass --delete to delete them."
    view: list[Any] = [table(("leftover", "size"), [(path, decimal(size)) for path, size in found]), line(summary)]
    data = {"leftovers": [{"path": p, "bytes": size} for p, size in found], "abandoned": abandoned, "deleted": delete}
    return Report(data, view if found else [line("No leftovers of dead attempts, and no abandoned steps.")])
