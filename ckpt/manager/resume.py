"""Finds and loads the newest good checkpoint of a run, and never guesses."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

from ckpt.core.errors import (
    CheckpointError,
    CheckpointWarning,
    CorruptCheckpointError,
    NoCheckpointError,
    enumerate_some,
)
from ckpt.core.manifest import MANIFEST, Manifest
from ckpt.distributed.context import Context
from ckpt.manager.history import History
from ckpt.manager.steps import RunFolder, Step
from ckpt.manager.tiers.base import Found, OpenStep, Tier
from ckpt.storage import Storage

Load = Callable[[Storage], tuple[Manifest, bool]]
"""Loads a checkpoint. Returns its manifest, and whether all of it was read."""

_PAUSE = 0.2


@dataclass(frozen=True)
class Resumer:
    """Searches a run's tiers for a step, and loads it. All ranks make the same calls."""

    run: RunFolder
    tier: Tier
    context: Context
    timeout: float

    def load_newest(self, load: Load) -> Found:
        """Load the newest step, or an earlier one if it is damaged. No step is found only if none was ever safe."""
        tried: list[Step] = []
        damaged: list[tuple[Step, str]] = []
        can_start_afresh = True
        while (found := self.find(tried)).step is not None:
            step, opened = found.step, None
            tried.append(step)
            try:
                opened = self._open(step)
                opened, (manifest, is_whole) = self._load(opened, load)
            except NoCheckpointError:  # Another job has deleted it, and so has committed a newer one.
                can_start_afresh = False
                continue
            except CorruptCheckpointError as error:
                # A step that never reached the root, and that a lost node has taken along, was never safe.
                can_start_afresh &= opened is None and self._is_local_only(step)
                damaged.append((step, error.problem))
                continue
            if manifest.save_id != step.version[1]:  # Another job has replaced it meanwhile.
                can_start_afresh = False
                continue
            self.tier.resumed(opened, is_whole, damaged)
            self._warn(damaged, f"Resumed from step {step.number}.")
            return found
        if tried and not can_start_afresh:
            listed = " ".join(f"Step {step.number}: {problem}" for step, problem in damaged[:5])
            raise CorruptCheckpointError(
                f"Every checkpoint in {self.run.storage.url} is damaged or gone. {listed} Nothing was deleted, and the "
                "model may be partly overwritten. Restore a step from a copy, or choose another root to start afresh."
            )
        self.tier.resumed(None, False, damaged)
        self._warn(damaged, "No step had reached the root, so the run starts again.")
        return found

    def load_step(self, number: int, load: Load) -> Found:
        """Load this very step, even if it is abandoned."""
        found = self.find([], number)
        if found.step is None:
            raise CheckpointError(
                f"{self.run.storage.url} has no step {number}. `ckpt-inspect {self.run.storage.url}` lists its steps."
            )
        opened, (_, is_whole) = self._load(self._open(found.step), load)
        self.tier.resumed(opened, is_whole, [])
        return found

    def find(self, tried: list[Step], number: int | None = None) -> Found:
        call = "resume from" if number is None else f"search for step {number} in"
        with self.context.ranks(f"{call} {self.run.storage.url}", self.timeout) as ranks:
            self.context.wait(lambda pending: pending.touches(self.run.storage.identity()))
            if ranks.rank == 0:
                self.run.check_links()
            return self.tier.newest(ranks, tried, number)

    def check_fresh_start(self, history: History, has_start_from: bool) -> None:
        """Raise if a root without steps holds something that the user must mean to go on from."""
        root = self.run.storage

        def check() -> list[int]:
            if MANIFEST in root.files():
                raise CheckpointError(
                    f"root {root.url} is a checkpoint, not a run. Pass the folder above it, or use load_checkpoint."
                )
            steps = self.run.steps(history)
            if not has_start_from and (others := self.run.foreign_steps(steps)):
                raise CheckpointError(
                    f"{root.url} holds no step of ckpt's, but it holds {others[-1].storage.url} ({others[-1].kind}). "
                    f"To go on from that, pass resume(start_from={others[-1].storage.url!r}). To start from 0, choose "
                    "another root."
                )
            return [step.number for step in steps if step.state == "abandoned"]

        with self.context.ranks(f"look at {root.url}", self.timeout) as ranks:
            abandoned = ranks.finish("listing", None, lambda _: check())
        if abandoned:
            problem = f"{root.url} holds only abandoned steps: {enumerate_some(abandoned)}."
            if history.tip >= 0:
                raise CheckpointError(
                    f"{problem} The step that it went back to is gone. Call rollback() with one of them, or delete "
                    "them with `ckpt-inspect gc --delete` to start from 0."
                )
            warnings.warn(f"{problem} The run starts again.", CheckpointWarning, stacklevel=3)

    def _open(self, step: Step) -> OpenStep:
        if step.state == "unreadable":
            raise CheckpointError(step.problem)
        # A step that only seems damaged is tried all the same: the damage may be repaired, or in a part not needed.
        if step.manifest is None or step.manifest.step not in (None, step.number):
            raise CorruptCheckpointError(step.problem)
        with self.context.ranks(f"resume from step {step.number}", self.timeout) as ranks:
            return self.tier.open(step, ranks)

    def _load(self, opened: OpenStep, load: Load) -> tuple[OpenStep, tuple[Manifest, bool]]:
        """Read a second time on finding damage: a cache or a network can spoil a read, and a peer may have a copy."""
        try:
            return opened, load(opened.storage)
        except CorruptCheckpointError:
            time.sleep(_PAUSE)
        with self.context.ranks(f"second try at step {opened.step.number}", self.timeout) as ranks:
            opened = self.tier.salvage(opened, ranks)
        return opened, load(opened.storage)

    def _is_local_only(self, step: Step) -> bool:
        with self.context.ranks(f"look for step {step.number}", self.timeout) as ranks:
            state = ranks.finish("listing", None, lambda _: self.run.inspect(step.number, self.run.history()).state)
        return state in ("unfinished", "abandoned")

    @staticmethod
    def _warn(damaged: list[tuple[Step, str]], outcome: str) -> None:
        for step, problem in damaged:
            message = f"Step {step.number} is damaged: {problem} It stays where it is. {outcome}"
            warnings.warn(message, CheckpointWarning, stacklevel=4)
