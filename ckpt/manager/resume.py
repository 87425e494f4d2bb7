"""Finds and loads the newest good checkpoint of a run, and never guesses."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from ckpt.core.errors import CheckpointError, CheckpointWarning, CorruptCheckpointError, NoCheckpointError
from ckpt.core.manifest import MANIFEST
from ckpt.distributed.context import Context
from ckpt.manager.run import Run, Step
from ckpt.manager.tiers.base import Tier
from ckpt.storage import Storage


def resume_run(run: Run, tier: Tier, context: Context, timeout: float, load: Callable[[Storage], bool]) -> int:
    """The step that was loaded, or 0 if none was ever committed. Only damage is a reason to try an earlier one.

    `load` returns whether it read the whole checkpoint.
    """
    root = run.storage
    tried: list[Step] = []
    damaged: list[tuple[Step, str]] = []
    while True:
        with context.ranks(f"resume from {root.url}", timeout) as ranks:
            context.wait()
            if ranks.rank == 0:
                run.check_links()
            step = tier.newest(ranks, tried)
            if step is None and not tried and ranks.broadcast("checking the root", lambda: MANIFEST in root.files()):
                raise CheckpointError(
                    f"root {root.url} is a checkpoint, not a run. Pass the folder above it, or use load_checkpoint."
                )
        if step is None:
            break
        if step.state == "unreadable":
            raise CheckpointError(step.problem)
        tried.append(step)
        try:
            # A step that only seems damaged is tried all the same: the damage may be repaired, or in a part not needed.
            if step.manifest is None or step.manifest.step not in (None, step.number):
                raise CorruptCheckpointError(step.problem)
            with context.ranks(f"resume from step {step.number}", timeout) as ranks:
                opened = tier.open(step, ranks)
            whole = load(opened.storage)
        except (CorruptCheckpointError, NoCheckpointError) as error:  # The second if another job has retired it.
            damaged.append((step, error.problem))
            continue
        tier.resumed(opened, whole, damaged)
        for failed, problem in damaged:
            message = (
                f"Step {failed.number} is damaged: {problem} It stays where it is. Resumed from step {step.number}."
            )
            warnings.warn(message, CheckpointWarning, stacklevel=3)
        return step.number
    if damaged:
        listed = " ".join(f"Step {step.number}: {problem}" for step, problem in damaged[:5])
        raise CorruptCheckpointError(
            f"Every checkpoint in {root.url} is damaged. {listed} Nothing was deleted, and the model may be "
            "partly overwritten. Restore a step from a copy, or choose another root to start afresh."
        )
    return 0
