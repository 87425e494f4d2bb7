"""The versions under a root of published weights. The root is a run, and version 7 is its step 7."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

from ckpt.core.errors import CheckpointError, CorruptCheckpointError, NoCheckpointError
from ckpt.distributed.coordinator import Coordinator
from ckpt.manager.retention import MetricsByStep, Retention
from ckpt.manager.steps import RunFolder, Step
from ckpt.storage import Storage
from ckpt.strategies.delta.index import BACKEND
from ckpt.strategies.delta.load import DeltaCheckpoint, Ledger
from ckpt.strategies.registry import open_checkpoint

PREFIX = "model."
WHOLE = "whole"
"""The metric that is 1 in a version that needs no other."""


@dataclass(frozen=True, slots=True)
class ChainRetention(Retention):
    """Keeps, with each version that stays, the earlier ones back to a whole one."""

    def needed_by(self, kept: Collection[int], metrics_of: MetricsByStep) -> set[int]:
        needed = set(kept)
        for version in sorted(metrics_of, reverse=True):
            if version in needed and not metrics_of[version].get(WHOLE):
                needed.add(version - 1)
        return needed


class Versions:
    """Opens versions for one follower, and remembers what that follower has been given."""

    def __init__(self, root: Storage) -> None:
        self.root, self._run, self._ledger = root, RunFolder(root), Ledger()

    def find(self, number: int | None = None) -> Step:
        """The committed version with this number, or by default the newest."""
        history = self._run.history()
        for candidate in reversed(self._run.numbers()) if number is None else [number]:
            step = self._run.inspect(candidate, history)
            if step.state in ("damaged", "unreadable"):
                raise (CorruptCheckpointError if step.state == "damaged" else CheckpointError)(step.problem)
            if step.state == "committed":
                return checked(step, self.root)
        raise NoCheckpointError(
            f"{self.root.url} holds no version{'' if number is None else f' {number}'} of published weights. Check the "
            "root, which is the folder above the versions, or wait for a version with ckpt.Run(root).follow()."
        )

    def open(self, step: Step, ranks: Coordinator) -> DeltaCheckpoint:
        history = cache(self._run.history)  # It is read only if an earlier version is needed.

        def folder_of(number: int) -> Storage:
            is_guarded = number in history().guarded
            return self._run.open(self._run.inspect(number, history())) if is_guarded else self._run.folder(number)

        opened = open_checkpoint(self._run.open(step), ranks)
        return DeltaCheckpoint(opened.storage, opened.manifest, self._ledger, folder_of)


def checked(step: Step, root: Storage) -> Step:
    if step.manifest is not None and step.manifest.backend != BACKEND:
        raise CheckpointError(
            f"{root.url} holds a run's checkpoints, and not published weights. Give the weights a root of their own."
        )
    return step
