"""The run's root, which all ranks see."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from ckpt.core.manifest import MANIFEST, StoredFile, group_by_rank
from ckpt.distributed.coordinator import Coordinator
from ckpt.manager.attempts import GuestAttempt, OwnerAttempt
from ckpt.manager.history import History, Origin
from ckpt.manager.owner import Owner
from ckpt.manager.retention import Housekeeper, Retention
from ckpt.manager.steps import RunFolder, Step
from ckpt.manager.tiered_storage import TieredStorage
from ckpt.manager.tiers.base import Damage, Found, OpenStep, Tier, with_files
from ckpt.pipeline.save import SaveTarget
from ckpt.storage import Storage
from ckpt.strategies.attempt import Attempt
from ckpt.strategies.safetensors.baseline import Baseline

Look = Callable[[History, Sequence[int]], Iterable[Step]]
"""From the root's history and step numbers to the steps that a resume may take, the best first."""

_TIME_FOR_RETENTION = 5.0


class SharedTier(Tier):
    """The tier of the run's root. Rank 0 owns the run there, and applies the `keep_` rules."""

    def __init__(self, run: RunFolder, retention: Retention, rank: int, baseline: Baseline, timeout: float) -> None:
        """A resume tells `baseline` of this rank's files in the step that it has loaded."""
        self.run, self.retention, self.baseline = run, retention, baseline
        self._rank, self._timeout, self._housekeeper = rank, timeout, Housekeeper()
        self._names: dict[object, str] = {}
        self.owner: Owner | None = None
        """The job's ownership of the root, once it has claimed the run. Only rank 0 writes with it."""

    def claim(self, ranks: Coordinator, seen: int | None, origin: Origin | None, is_rollback: bool) -> History:
        name = self._names.setdefault((seen, origin, is_rollback), secrets.token_hex(8))

        def take() -> History:
            self._housekeeper.wait(self._timeout / 2)
            self.run.check_links()
            return Owner.claim(self.run, name, seen, origin, is_rollback=is_rollback).history

        self.owner = Owner(self.run, ranks.broadcast("taking the run", take))
        return self.owner.history

    def target(self, step: int) -> SaveTarget:
        folder = self.run.folder(step)
        return SaveTarget(folder, folder.url, self.run.storage, new_attempt=partial(self.attempt, step))

    def attempt(self, step: int, storage: Storage, attempt_id: str, has_fixed_names: bool) -> Attempt:
        if self.owner is None:
            return GuestAttempt(self.run, step, storage, attempt_id, has_fixed_names)
        return OwnerAttempt(self.owner, step, storage, attempt_id, has_fixed_names)

    def check(self, step: int) -> None:
        if self._rank == 0:
            self.run.check_links()

    def conclude(self, step: int) -> Sequence[int]:
        # A pass that is quick is over when the save is, and a slow one goes on beside the next saves.
        if self.owner is not None:
            self._housekeeper.start(partial(self.retention.apply, self.owner, step))
            self._housekeeper.wait(min(self._timeout / 4, _TIME_FOR_RETENTION))
        return ()

    def newest(self, ranks: Coordinator, tried: Sequence[Step] = (), number: int | None = None) -> Found:
        def look(history: History, numbers: Sequence[int]) -> Iterator[Step]:
            return self.candidates(history, reversed(numbers), number)

        def answer(_: object) -> tuple[Found, list[list[StoredFile] | None]]:
            step, history = self.choose(look, tried)
            files = group_by_rank(step.manifest.files if step and step.manifest else ())
            return Found(step and with_files(step), history), [files.get(rank) for rank in range(ranks.size)]

        found, own = ranks.scatter("listing", None, answer)
        return Found(found.step and with_files(found.step, own or ()), found.history)

    def choose(self, look: Look, tried: Sequence[Step]) -> Found:
        """The first step that `look` gives and that has not been tried. Another job may be saving and deleting."""
        done, before = {step.version for step in tried}, None
        while True:
            history, numbers = self.run.history(), self.run.numbers()
            step = next((step for step in look(history, numbers) if step.version not in done), None)
            is_good = step is not None and step.is_whole
            if before == (history, numbers, step and step.version) or (is_good and self._stands(history)):
                return Found(step, history)
            before = history, numbers, step and step.version

    def candidates(self, history: History, numbers: Iterable[int], only: int | None = None) -> Iterator[Step]:
        for step in (self.run.inspect(number, history) for number in numbers if only in (None, number)):
            is_on_chain = step.manifest is None or history.includes(step.number, step.manifest)
            if step.was_committed and (is_on_chain or only is not None):
                yield step

    def _stands(self, history: History) -> bool:
        return (self.run.journal.read() or history).generation == history.generation

    def open(self, step: Step, ranks: Coordinator) -> OpenStep:
        if ranks.rank == 0 or not step.is_guarded:
            return OpenStep(step, self.run.open(step))
        # The copy of the manifest is as long as the list of files, and this rank needs it only to explain a failure.
        folder, at_hand = self.run.folder(step.number), {MANIFEST: lambda: self.run.open(step).get(MANIFEST)}
        return OpenStep(step, TieredStorage(folder.url, folder, None, at_hand, {}))

    def resumed(self, opened: OpenStep | None, is_whole: bool, damage: Damage) -> None:
        for failed, problem in damage if self._rank == 0 else ():
            self.run.note_damage(failed, problem)
        if opened is not None and (step := opened.step).manifest:
            self.baseline.advance(self.run.folder(step.number), step.manifest.files, self._rank)
            if self._rank == 0 and is_whole and step.state == "damaged":
                self.run.note_damage(step, None)

    def wait(self, is_final: bool) -> None:
        if is_final:
            self._housekeeper.wait(self._timeout)
