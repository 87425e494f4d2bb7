"""Finds and loads the newest good checkpoint of a run, and never guesses."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from ckpt.core.context import Context, Timeout
from ckpt.core.errors import CheckpointError, CheckpointWarning, CorruptCheckpointError
from ckpt.storage import Storage
from ckpt.storage.run import Run, Step


def resume_run(run: Run, context: Context, timeout: Timeout, load: Callable[[Storage], object]) -> int:
    """The step that was loaded, or 0 if none was ever committed. Only damage is a reason to try an earlier one."""
    damaged: list[tuple[Step, str]] = []

    def next_candidate() -> Step | None:
        below = damaged[-1][0].number if damaged else None
        steps = (run.inspect(n) for n in reversed(run.numbers()) if below is None or n < below)
        return next((step for step in steps if step.state != "unfinished"), None)

    while True:
        with context.ranks(f"resume from {run.storage.url}", timeout) as ranks:
            context.wait()
            step = ranks.broadcast("listing", next_candidate)
        if step is None:
            break
        if step.state == "unreadable":
            raise CheckpointError(step.problem)
        try:
            # A step that only seems damaged is tried all the same: the damage may be repaired, or in a part not needed.
            if step.manifest is None or step.manifest.step not in (None, step.number):
                raise CorruptCheckpointError(step.problem)
            load(run.folder(step.number))
        except CorruptCheckpointError as error:
            damaged.append((step, _cause(error)))
            continue
        if ranks.rank == 0:
            for failed, problem in damaged:
                run.note_damage(failed, problem)
            if step.state == "damaged":
                run.note_damage(step, None)
        for failed, problem in damaged:
            message = (
                f"Step {failed.number} is damaged: {problem} It stays where it is. Resumed from step {step.number}."
            )
            warnings.warn(message, CheckpointWarning, stacklevel=3)
        return step.number
    if damaged:
        listed = " ".join(f"Step {step.number}: {problem}" for step, problem in damaged[:5])
        raise CorruptCheckpointError(
            f"Every checkpoint in {run.storage.url} is damaged. {listed} Nothing was deleted, and the model may be "
            "partly overwritten. Restore a step from a copy, or choose another root to start afresh."
        )
    return 0


def _cause(error: CorruptCheckpointError) -> str:
    """The message without its advice, which is about to be followed."""
    return str(error).partition(" The target is now")[0].partition(" Load an earlier")[0]
