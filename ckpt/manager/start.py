"""Starts a run from a checkpoint of any format, or from another run."""

from __future__ import annotations

from collections.abc import Callable

from ckpt.core.errors import NoCheckpointError
from ckpt.core.manifest import MANIFEST, Manifest
from ckpt.distributed.context import Context
from ckpt.manager.foreign import TRACKER, number_in, tracked_step
from ckpt.manager.resume import Resumer
from ckpt.manager.retention import Retention
from ckpt.manager.steps import RunFolder
from ckpt.manager.tiers.shared import SharedTier
from ckpt.storage import Location, Storage
from ckpt.strategies.safetensors.baseline import Baseline
from ckpt.strategies.trainers import TRAINER_STATE


def load_step_of(
    location: Location,
    source: Storage,
    load: Callable[[Location], tuple[Manifest, bool]],
    context: Context,
    timeout: float,
) -> int | None:
    """Load a checkpoint, or the newest step of another run, and return the number of that step if it has one."""
    other = RunFolder(source)

    def look() -> tuple[bool, str | None]:
        try:
            if MANIFEST in (files := source.files()) or TRAINER_STATE in files:
                return False, None
            steps = other.steps() if not other.journal.read() else None
        except NotADirectoryError:
            return False, None
        if steps is None or any(step.was_committed for step in steps):
            return True, None
        numbered = [step for step in other.foreign_steps(steps) if step.number is not None]
        if TRACKER in files:
            return False, tracked_step(source, numbered).url.removeprefix(f"{source.url}/")
        inner = "actor" if "actor" in source.folders() and not files else None
        return False, numbered[-1].storage.url.removeprefix(f"{source.url}/") if numbered else inner

    with context.ranks(f"look at {source.url}", timeout) as ranks:
        is_run, inner = ranks.finish("listing", None, lambda _: look())
    if not is_run:
        chosen = source.child(inner) if inner else source
        manifest = load(chosen if inner else location)[0]
        return manifest.step if manifest.step is not None else number_in(chosen.url)
    tier = SharedTier(other, Retention(), context.rank, Baseline(), timeout)
    if (step := Resumer(other, tier, context, timeout).load_newest(load).step) is None:
        raise NoCheckpointError(f"start_from={source.url!r} is a run with no committed step. Check the path.")
    return step.number
