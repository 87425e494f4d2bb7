"""Finds and loads the newest good checkpoint of a run, and never guesses."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ckpt.core.context import Call, Context
from ckpt.core.errors import CheckpointError, CheckpointWarning, CorruptCheckpointError, NoCheckpointError
from ckpt.core.manifest import MANIFEST
from ckpt.storage import Storage
from ckpt.storage.run import Run, Step


class Opened(NamedTuple):
    storage: Storage
    local_to: Mapping[str, Sequence[int]] | None = None
    """On rank 0, for each file that is on some node's own disk, the ranks that can read it there."""


class Steps:
    """The checkpoints that a resume chooses from."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def next_candidate(self, ranks: Call, tried: Sequence[Step]) -> Step | None:
        """The newest that has not been tried. It is listed anew each time, since another job may be saving."""

        def choose() -> Step | None:
            done = {step.version for step in tried}
            while True:
                numbers = self.run.numbers()
                found = next((s for s in candidates_in(self.run, reversed(numbers)) if s.version not in done), None)
                if found is not None or numbers == self.run.numbers():
                    return found

        return ranks.broadcast("listing", choose)

    def open(self, step: Step, ranks: Call) -> Opened:
        return Opened(self.run.folder(step.number))

    def resumed(self, step: Step, whole: bool, damaged: Sequence[tuple[Step, str]], rank: int) -> None:
        if rank == 0:
            for failed, problem in damaged:
                self.run.note_damage(failed, problem)
            if whole and step.state == "damaged":
                self.run.note_damage(step, None)


def candidates_in(run: Run, numbers: Iterable[int]) -> Iterator[Step]:
    return (step for step in map(run.inspect, numbers) if step.state != "unfinished")


def resume_run(steps: Steps, context: Context, timeout: float, load: Callable[[Opened], bool]) -> int:
    """The step that was loaded, or 0 if none was ever committed. Only damage is a reason to try an earlier one.

    `load` returns whether it read the whole checkpoint.
    """
    root = steps.run.storage
    tried: list[Step] = []
    damaged: list[tuple[Step, str]] = []
    while True:
        with context.ranks(f"resume from {root.url}", timeout) as ranks:
            context.wait()
            if ranks.rank == 0:
                steps.run.check_links()
            step = steps.next_candidate(ranks, tried)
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
                opened = steps.open(step, ranks)
            whole = load(opened)
        except (CorruptCheckpointError, NoCheckpointError) as error:  # The second if another job has retired it.
            damaged.append((step, _cause(error)))
            continue
        steps.resumed(step, whole, damaged, ranks.rank)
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


def _cause(error: CheckpointError) -> str:
    """The message without its advice, which is about to be followed."""
    return str(error).partition(" The target is now")[0].partition(" Load an earlier")[0]
