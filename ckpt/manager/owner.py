"""A job's ownership of a run, and the writes that it makes under that.

A job can freeze between a check and a write, so no write relies on a check. Whatever it is about to write or delete, a
job first announces in the journal, which fails once it is superseded. Its successor therefore knows every write that
may still come. Those are harmless to data files, whose names are never used twice. The one name that is used again is
manifest.json, and the successor keeps a copy of that.
"""

from __future__ import annotations

import contextlib
import logging
import secrets
import threading
from collections.abc import Callable, Collection, Iterable

from ckpt.core.errors import CheckpointError, StorageError, Superseded
from ckpt.core.manifest import Manifest
from ckpt.manager.history import Base, History, Origin, without
from ckpt.manager.journal import copy_of
from ckpt.manager.steps import RunFolder, Step

_UNANNOUNCED = 8

log = logging.getLogger("ckpt")


class Owner:
    """The side of a job that writes to one folder: rank 0 for the root, or a node's leader for its disk."""

    def __init__(self, run: RunFolder, history: History) -> None:
        self.run, self.history = run, history
        self._has_swept = False
        self._deleting = threading.Lock()
        """A save of a step that another thread is deleting waits here, or that thread could delete its manifest."""

    @classmethod
    def claim(
        cls, run: RunFolder, name: str, seen: int | None, origin: Origin | None, *, is_rollback: bool = False
    ) -> Owner:
        """Take the generation after the one that this job has `seen`, going on from `origin`.

        Steps after `origin` are abandoned by the job's first commit, or for a rollback at once. A claim that is
        tried again must have the same random `name`, since its record may have been written after all.
        """

        def take(old: History) -> History:
            if old.owner == name:
                return old
            if seen not in (None, old.generation):
                raise superseded(run)
            if origin is not None and origin.generation == old.generation:  # So that generation has committed a step.
                old = _settled(run, old, origin.step)
            try:
                return _next_generation(run, _inherited(run, old), origin, is_rollback).changed(owner=name)
            except CheckpointError:
                if run.history().generation != old.generation:
                    raise superseded(run) from None
                raise

        return cls(run, run.update(take))

    @classmethod
    def follow(cls, local: RunFolder, root: RunFolder, claimed: History) -> Owner:
        """Take a node's disk, for the generation that the job has `claimed` in the root."""

        def take(old: History) -> History:
            if old.owner == claimed.owner:
                return old
            if old.owner and (old.run != claimed.run or old.generation >= claimed.generation):
                Owner(root, claimed).check()
            chain = claimed.model_dump(include={"run", "generation", "owner", "dropped"})
            return _inherited(local, old).changed(bases=claimed.settled().bases, known_metrics={}, **chain)

        return cls(local, local.update(take))

    def check(self) -> History:
        """The newest record of the journal. Raises Superseded unless this job still owns the run."""
        return self._owned(self.run.journal.read())

    def is_superseded(self) -> bool:
        """Whether another job has taken the run over. False if the journal cannot be read."""
        try:
            self.check()
        except (CheckpointError, OSError) as error:
            return isinstance(error, Superseded)
        return False

    def explain(self, error: BaseException) -> BaseException:
        """Superseded in place of the error, if a successor may have caused that by deleting this job's files."""
        is_unexplained = isinstance(error, Exception) and not isinstance(error, Superseded)
        return superseded(self.run) if is_unexplained and self.is_superseded() else error

    def update(self, change: Callable[[History], History]) -> History:
        """Like `Journal.update`, but it raises Superseded unless this job still owns the run."""
        self.history = self.run.journal.update(lambda old: change(self._owned(old)))
        return self.history

    def announce(self, step: int, needs_empty_folder: bool, spare: Collection[int] = ()) -> None:
        """Before a save: record it, and sweep what dead attempts have left, except in the steps to `spare`."""
        history = self.check()
        dead = history.writing | {step}
        if step in history.pins:
            log.warning("Step %d of %s is pinned, but is saved again, which replaces it.", step, self.run.storage.url)
        history = self.run.guard(history, history.writing)
        for number in dead & history.guarded.keys():
            self.run.mend(number)
        # Listed before the record is written, so that none of them can be a successor's.
        leftovers = [self.run.leftovers(number, history, number in history.writing) for number in dead - {*spare}]
        if not self._has_swept:  # A job from before the journal has announced nothing. It died just after the tip.
            after = [number for number in self.run.numbers() if number > history.tip and number not in {*dead, *spare}]
            leftovers += [self.run.leftovers(number, history) for number in after[:_UNANNOUNCED]]
            self._has_swept = True
        stale = history.writing
        history = self.update(lambda old: self.run.guard(old, stale).changed(writing=frozenset(dead)))
        with contextlib.suppress(OSError, StorageError):
            for found in leftovers:
                if not found.storage.is_link():
                    found.delete()
        occupant = self.run.inspect(step, history) if needs_empty_folder else None
        manifest = occupant.manifest if occupant and occupant.is_whole else None
        if occupant and manifest and not _settled(self.run, history).includes(step, manifest):
            self.retire(lambda _: [occupant], settle=True)
        if step in history.retiring:
            self.retire(lambda _: [])

    def confirm(self, step: int, manifest: Manifest) -> None:
        """After the manifest is written: make the step part of the history, or raise Superseded."""

        def commit(old: History) -> History:
            new = _settled(self.run, old, step) if old.generation_of(manifest) == old.generation else old
            if step in new.contested:
                new = self.run.guard_as(new, step, manifest)
            known = without(new.known_metrics, [step])
            return new.changed(writing=frozenset(), tip=max(new.tip, step), known_metrics=known)

        replaced = self.history.guarded.get(step)
        self.run.forget(step)
        if step in self.update(commit).guarded:
            with contextlib.suppress(OSError, StorageError):
                self.run.mend(step)
                self.run.journal.storage.delete([copy_of(replaced)] if replaced else [])

    def retire(self, choose: Callable[[History], Iterable[Step]], *, settle: bool = False) -> None:
        """Delete the steps that `choose` picks in the newest record, and those whose deletion was cut short."""
        with self._deleting:
            history = self.update(lambda old: retiring(_settled(self.run, old) if settle else old, choose(old)))
            self.run.finish_retiring(history, self.update)

    def _owned(self, history: History | None) -> History:
        history = history or self.history  # The folder has been deleted under the job, which goes on as before.
        if history.owner != self.history.owner:
            raise superseded(self.run)
        return history


def superseded(run: RunFolder) -> Superseded:
    return Superseded(
        f"A newer job, or a rollback, has taken over {run.storage.url}, so this job may no longer save there. Let it "
        "exit. If it is the one that should go on, stop the other, and call resume() again."
    )


def retiring(history: History, steps: Iterable[Step]) -> History:
    """The history in which these steps count as deleted."""
    chosen = {step.number: step.manifest.attempt for step in steps if step.manifest}
    notes = {name: without(getattr(history, name), chosen) for name in ("pins", "late_metrics", "known_metrics")}
    return history.changed(retiring=history.retiring | chosen, **notes)


def _next_generation(run: RunFolder, old: History, origin: Origin | None, is_rollback: bool) -> History:
    """The history with a new generation that starts from `origin`. `Owner.claim` says when later steps leave it."""
    numbers, base, is_on_chain = run.numbers(), Base(), True
    if origin is not None:
        own = old.generation if origin.generation is None else origin.generation
        is_on_chain = origin.step <= old.last_step_of(own) and origin.save_id not in old.dropped
        own = own if is_on_chain else origin.generation or 0
        base = Base(max(own, old.generation) if is_on_chain and old.branch is None else own, origin.step)
    new = old.changed(run=old.run or secrets.token_hex(8), generation=max(old.generation, base.generation) + 1)
    if not is_on_chain:  # The job goes forward again, to a step that was abandoned.
        earlier = {run.inspect(number, old).version[1] for number in numbers if number <= base.step}
        new = new.changed(dropped=old.dropped - earlier, known_metrics={})
    later = [run.inspect(number, old) for number in numbers if number > base.step]
    for head in () if is_rollback else reversed(later):
        if head.manifest is not None and old.includes(head.number, head.manifest):
            kept = Base(old.generation_of(head.manifest) or old.generation, head.number)
            return new.rebased(kept).changed(branch=base, tip=max(old.tip, head.number))
    is_in_root = origin is not None and run.inspect(base.step, old).version[1] == origin.save_id
    if is_rollback and not is_in_root and (base.step in old.retiring or not origin or not origin.is_local):
        raise CheckpointError(f"Step {base.step} of {run.storage.url} has just been deleted. Choose another.")
    below = max([old.tip, *(number for number in numbers if number < base.step and not old.generation)])
    tip = base.step if is_in_root else max(min(below, base.step - 1), -1)
    return new.rebased(base, _unrecorded(later, new)).changed(tip=tip)


def _settled(run: RunFolder, history: History, but_for: int = -1) -> History:
    """`history.settled()`, which also abandons the later steps that record no generation."""
    if history.branch is None:
        return history
    numbers = [number for number in run.numbers() if history.branch.step < number != but_for]
    return history.rebased(history.branch, _unrecorded([run.inspect(n, history) for n in numbers], history))


def _inherited(run: RunFolder, history: History) -> History:
    """The history with each step contested that the last owner was to write or delete, since it may yet do so."""
    return run.guard(history, history.writing | history.retiring.keys())


def _unrecorded(steps: Iterable[Step], history: History) -> list[str]:
    """The saves among these steps that are not cut off by their generation, since they record none."""
    return [s.manifest.save_id for s in steps if s.manifest and history.generation_of(s.manifest) is None]
