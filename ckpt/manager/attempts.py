"""Attempts at a step of a run. Their commit is the usual one, between two records of the run's journal."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable

from ckpt.core.errors import CheckpointError, Superseded
from ckpt.core.manifest import MANIFEST, Manifest
from ckpt.manager.history import History
from ckpt.manager.owner import Owner
from ckpt.manager.steps import RunFolder
from ckpt.storage import Storage
from ckpt.strategies.attempt import Attempt


class GuestAttempt(Attempt):
    """The attempt of a job that does not own the run. It adds a step, or a sound copy of one, and replaces no other."""

    def __init__(self, run: RunFolder, step: int, storage: Storage, attempt_id: str, has_fixed_names: bool) -> None:
        super().__init__(storage, attempt_id, has_fixed_names)
        self._run, self._step = run, step

    def _publish(self, manifest: Manifest, previous: Manifest | None) -> None:
        def repair(history: History) -> History:
            if self._run.inspect(self._step, history).version != (self._step, manifest.save_id):
                raise CheckpointError(f"{self.storage.url} holds another save, which stays.")
            self._may_be_committed = True
            return self._run.guard_as(history, self._step, manifest)

        if previous is not None:
            self._prepare(manifest)
        if previous is not None or not self._create(manifest, manifest.to_bytes()):
            self._run.update(repair)
            self._run.mend(self._step)

    def _create(self, manifest: Manifest, data: bytes) -> bool:
        """Write the manifest unless the folder has one, and return whether it was written."""
        self._prepare(manifest)
        self._may_be_committed = True
        try:
            self.storage.put(MANIFEST, data, exclusive=True)
        except FileExistsError:
            self._may_be_committed = False
        return self._may_be_committed

    def _holds_all_files(self) -> bool:
        return not self._run.is_partial

    def _make_room(self) -> None:
        """Nothing: in a run, `Owner.announce` sweeps what dead attempts have left."""

    def _tidy(self, rivals: set[str]) -> None:
        """Nothing: the journal lets only one job commit, so no rival's commit needs to be tidied away."""


class OwnerAttempt(GuestAttempt):
    """The attempt of the job that owns the run. It raises Superseded once that is no longer so."""

    def __init__(
        self,
        owner: Owner,
        step: int,
        storage: Storage,
        attempt_id: str,
        has_fixed_names: bool,
        spare: Collection[int] = (),
    ) -> None:
        """`spare` are steps whose files are still needed, even if their commit never reached this folder."""
        super().__init__(owner.run, step, storage, attempt_id, has_fixed_names)
        self._owner, self._spare = owner, spare

    def begin(self, fixed_names: Iterable[str] = ()) -> None:
        self._owner.announce(self._step, needs_empty_folder=self._claim, spare=self._spare)
        super().begin(tuple(fixed_names))

    def explain(self, error: BaseException) -> BaseException:
        return self._owner.explain(error)

    def abandon(self, *, writers_stopped: bool) -> None:
        if writers_stopped and self._owner.is_superseded():  # Files of fixed names may be the successor's by now.
            self._marker = self._marker.model_copy(update={"owns": ()})
        super().abandon(writers_stopped=writers_stopped)

    def _publish(self, manifest: Manifest, previous: Manifest | None) -> None:
        data = manifest.to_bytes()
        self._owner.check()
        try:
            if previous is not None or not self._create(manifest, data):
                self._owner.check()  # The manifest that is there may be a successor's.
                Attempt._publish(self, manifest, previous)
            self._owner.confirm(self._step, manifest)
        except Superseded:
            with contextlib.suppress(OSError, CheckpointError):
                self._run.mend(self._step)
            raise
