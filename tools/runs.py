"""The commands on a whole run: its steps, and `gc`."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

from rich.filesize import decimal

from ckpt.core.errors import NoCheckpointError
from ckpt.manager.run import Run, Step
from ckpt.storage import Storage
from ckpt.strategies import folder
from ckpt.tools.terminal import Report, line, table


def list_steps(run: Run) -> Report:
    steps = [_describe(step) for step in run.steps()]
    usable = [step for step in steps if step["state"] in ("committed", "unreadable")]
    resume = usable[-1]["step"] if usable and usable[-1]["state"] == "committed" else None
    rows = [
        (
            step["step"],
            step["time"] or "",
            "" if step["bytes"] is None else decimal(step["bytes"]),
            step["ranks"] or "",
            ", ".join(f"{name}={value:.6g}" for name, value in step["metrics"].items()),
            step["state"] + ("  <- resume" if step["step"] == resume else ""),
        )
        for step in steps
    ]
    problems = [line(f"Step {step['step']}: {step['problem']}", "red") for step in steps if step["problem"]]
    verdict = "No step can be resumed." if resume is None else f"A resume picks step {resume}, if its checksums hold."
    view: list[Any] = [table(("step", "time", "size", "ranks", "metrics", "state"), rows), *problems, line(verdict)]
    return Report({"path": run.storage.url, "steps": steps, "resume": resume}, view, good=not problems)


def timestamp(created: float) -> str | None:
    return datetime.fromtimestamp(created, UTC).strftime("%Y-%m-%d %H:%M:%SZ") if 0 < created < 1e11 else None


def _describe(step: Step) -> dict[str, Any]:
    manifest = step.manifest
    return {
        "step": step.number,
        "state": step.state,
        "time": manifest and timestamp(manifest.created),
        "bytes": manifest and manifest.nbytes,
        "ranks": manifest and manifest.world_size,
        "metrics": manifest.metrics if manifest else {},
        "problem": step.problem or None,
    }


def collect_garbage(root: Storage, delete: bool) -> Report:
    """An attempt is dead once its marker has expired. A running save keeps its marker fresh, and so is safe."""
    run = Run(root)
    folders = [root, *map(run.folder, run.numbers())]
    if len(folders) == 1 and not root.files():
        raise NoCheckpointError(f"There is no run at {root.url}. Check the path.")
    found: list[tuple[str, int]] = []
    for storage in folders:
        if storage is not root and storage.is_link():  # Its files are another run's to clean up.
            continue
        if names := folder.leftovers(storage):
            sizes = storage.walk()
            names = folder.sweep(storage) if delete else names
            found += [(storage.describe(name), sizes[name].size) for name in names if name in sizes]
    total = f"{len(found)} files, {decimal(sum(size for _, size in found))}"
    summary = f"Deleted {total}." if delete else f"{total}. Pass --delete to delete them."
    view: list[Any] = [table(("leftover", "size"), [(path, decimal(size)) for path, size in found]), line(summary)]
    data = {"leftovers": [{"path": path, "bytes": size} for path, size in found], "deleted": delete}
    return Report(data, view if found else [line("No leftovers of dead attempts.")])
