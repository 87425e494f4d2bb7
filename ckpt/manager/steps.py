"""The steps in a run's folder, and what its history makes of each."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ckpt.core.errors import CheckpointError, CorruptCheckpointError, NoCheckpointError, StorageError
from ckpt.core.manifest import MANIFEST, Manifest
from ckpt.manager import foreign, journal
from ckpt.manager.history import Base, History, without
from ckpt.manager.journal import Journal, copy_of
from ckpt.manager.tiered_storage import TieredStorage
from ckpt.storage.base import FileInfo, Storage
from ckpt.storage.local import links
from ckpt.storage.parallel import in_parallel
from ckpt.storage.whole_files import missing_is_corrupt
from ckpt.strategies import folder
from ckpt.strategies.folder import Leftovers, step_name

IDENTITY = "local-tier.json"
"""The file by which a node's own folder names its node and its run."""
_SPOT_CHECKS = 4


@dataclass(frozen=True, slots=True)
class Step:
    """What is known of a step without reading its data."""

    number: int
    state: Literal["committed", "unfinished", "damaged", "unreadable", "abandoned", "foreign"]
    """Unreadable is for what may be whole, but is not ours to judge, such as a newer format. Foreign is
    for another tool's checkpoint."""
    problem: str = ""
    manifest: Manifest | None = None
    """Without its tensors and values."""
    is_guarded: bool = False
    """Whether its manifest is to be read from the journal."""

    @property
    def version(self) -> tuple[int, str]:
        """The step's number and its save's id, which tells two saves of one step apart."""
        return self.number, self.manifest.save_id if self.manifest else ""

    @property
    def is_whole(self) -> bool:
        """Whether it is committed and not known to be damaged, on the chain or off it."""
        return self.state in ("committed", "abandoned")

    @property
    def was_committed(self) -> bool:
        """Whether ckpt has committed it, whatever has become of it since."""
        return self.state not in ("unfinished", "foreign")

    def judged(self, is_on_chain: bool) -> Step:
        """A whole step as committed if it is on the chain, and otherwise as abandoned."""
        if not self.is_whole:
            return self
        return replace(self, state="committed" if is_on_chain else "abandoned")


class RunFolder:
    """One folder of steps with its journal: a run's root, or a node's own disk. It knows no ranks."""

    def __init__(self, storage: Storage, partial: bool = False) -> None:
        """`partial` is for one node's disk, which has only some of each step's files."""
        self.storage, self.is_partial, self.journal = storage, partial, Journal(storage)
        self._target = ""
        self._summaries: dict[int, tuple[object, Manifest]] = {}
        self._whole: dict[int, Manifest] = {}
        """The saves whose files this process has all seen at their full sizes."""
        self._retired: dict[int, set[str]] = {}
        """The steps that it has deleted and whose folders have remained, each with the folders that it had inside."""

    def folder(self, step: int) -> Storage:
        return self.storage.child(step_name(step))

    def numbers(self) -> list[int]:
        """The steps that have a folder, ascending. Anything else under the root is not ours."""
        return sorted(int(match[1]) for name in self.storage.folders() if (match := folder.STEP.fullmatch(name)))

    def check_links(self) -> None:
        """Raises if a broken link may hide the run, or the root leads elsewhere than it did at the first call."""
        if not self.storage.is_local:
            return
        root = self.storage.url
        links.check_unbroken(root)
        self._target = self._target or os.path.realpath(root)
        if (target := os.path.realpath(root)) != self._target:
            raise StorageError(f"{root} led to {self._target} and now leads to {target}. Pass the real folder as root.")
        if os.path.isdir(root) and not self.numbers():
            for name in filter(folder.STEP.fullmatch, os.listdir(root)):
                links.check_unbroken(os.path.join(root, name))

    def history(self) -> History:
        return self.journal.read() or self.history_of_steps()

    def history_of_steps(self) -> History:
        """The history that the steps themselves record, for a run that has no journal, or was copied without it."""
        steps = (self.inspect(number, History()) for number in reversed(self.numbers()))
        manifests = (step.manifest for step in steps if step.manifest)
        if self.is_partial or (newest := next(manifests, None)) is None or not newest.lineage:
            return History()
        run = newest.lineage.run
        lineages = [m.lineage for m in (newest, *manifests) if m.lineage and m.lineage.run == run]
        bases = {own.generation: Base(*own.base) for own in lineages if own.base[0] < own.generation}
        return History(run=run, generation=max(bases, default=0), bases=bases)

    def update(self, change: Callable[[History], History], *, even_if_equal: bool = False) -> History:
        return self.journal.update(lambda old: change(old or self.history_of_steps()), even_if_equal=even_if_equal)

    def steps(self, history: History | None = None) -> list[Step]:
        history = history or self.history()
        return [self.inspect(number, history) for number in self.numbers()]

    def inspect(self, number: int, history: History) -> Step:
        """Judge a step by its manifest and the listing of its folder."""
        step = self._judge(number, history, self.folder(number).files())
        if step.state == "committed" and step.manifest:
            self._whole[number] = step.manifest
        else:
            self._whole.pop(number, None)
        return step

    def glance(self, number: int, history: History) -> Step:
        """`inspect` for every save's retention. Of a save that was whole, it checks all names but only a few sizes."""
        if (whole := self._whole.get(number)) is not None:
            names = [file.name for file in whole.files if "/" not in file.name]
            sample = secrets.SystemRandom().sample(names, min(len(names), _SPOT_CHECKS))
            step = self._judge(number, history, self.folder(number).skim({MANIFEST, *sample}))
            if step.state == "committed" and step.manifest and step.manifest.attempt == whole.attempt:
                return step
        return self.inspect(number, history)

    def _judge(self, number: int, history: History, files: Mapping[str, FileInfo | None]) -> Step:
        storage = self.folder(number)
        guard = history.guarded.get(number)
        is_guarded = guard in folder.data_in(files).values()  # Otherwise the user has deleted or replaced the step.
        try:
            manifest = self._summary(number, guard if is_guarded else files.get(MANIFEST))
        except NoCheckpointError:
            kind = None if folder.markers_in(files) or number in history.contested else foreign.kind_of(files)
            return Step(number, "foreign", kind) if kind else Step(number, "unfinished")
        except CorruptCheckpointError as error:
            if MANIFEST not in files and not guard and number in {*history.contested, *history.retiring}:
                return Step(number, "unfinished")  # A superseded job went on writing after its marker was swept.
            return Step(number, "damaged", str(error))
        except StorageError:
            raise
        except CheckpointError as error:
            return Step(number, "unreadable", str(error))
        if history.retiring.get(number) == manifest.attempt:
            return Step(number, "unfinished")
        if problem := folder.misnamed(storage, manifest):
            return Step(number, "damaged", problem, manifest)
        if MANIFEST not in files and not is_guarded:  # It was committed just now, after the listing.
            files = storage.files()
        is_on_chain = (history.includes_local if self.is_partial else history.includes)(number, manifest)
        problem = self._damage(storage, manifest, files, is_on_chain)
        return Step(number, "damaged" if problem else "committed", problem, manifest, is_guarded).judged(is_on_chain)

    def foreign_steps(self, steps: Iterable[Step]) -> list[foreign.ForeignStep]:
        """The other tools' steps in the folder, beside these of its own."""
        ours = [step_name(step.number) for step in steps if step.state != "foreign"]
        return foreign.foreign_steps(self.storage, [journal.FOLDER, *ours])

    def open(self, step: Step) -> Storage:
        """The folder to load a step from."""
        storage = self.folder(step.number)
        if not step.is_guarded or step.manifest is None:
            return storage
        return TieredStorage(storage.url, storage, None, {MANIFEST: self._copy(step.manifest.attempt)}, {})

    def note_damage(self, step: Step, problem: str | None) -> None:
        """Record that a load found damage, so that no later job counts the step as kept; with None, that it did not."""
        with contextlib.suppress(OSError, StorageError):  # A run may be read-only.
            storage, own = self.folder(step.number), self.inspect(step.number, self.history())
            if own.manifest is None or own.version != step.version or folder.misnamed(storage, own.manifest):
                return
            if problem is None:
                storage.delete([folder.damage_note(own.manifest)])
            else:
                storage.put(folder.damage_note(own.manifest), json.dumps({"problem": problem}).encode())

    def leftovers(self, number: int, history: History, all_are_dead: bool = False) -> Leftovers:
        def guarded() -> Manifest | None:
            step = self.inspect(number, self.history())
            return step.manifest if step.is_guarded else None

        return folder.leftovers(
            self.folder(number), all_are_dead=all_are_dead, needs_no_marker=number in history.contested, guarded=guarded
        )

    def guard(self, history: History, numbers: Collection[int]) -> History:
        """The history with these steps contested, and a copy of the manifest of each that has one."""
        guarded = dict(history.guarded)
        for number in numbers:
            step = self.inspect(number, history)
            if step.manifest and step.manifest.step in (None, number) and not step.is_guarded:
                with contextlib.suppress(FileNotFoundError, CorruptCheckpointError):
                    data = self.folder(number).get(MANIFEST)
                    attempt = Manifest.from_bytes(data, MANIFEST).attempt
                    self.journal.storage.put(copy_of(attempt), data)
                    guarded[number] = attempt
        return history.changed(contested=history.contested.union(numbers), guarded=guarded)

    def guard_as(self, history: History, number: int, manifest: Manifest) -> History:
        """The history in which this is the step's manifest, whatever its folder says."""
        self.journal.storage.put(copy_of(manifest.attempt), manifest.to_bytes())
        guarded = history.guarded | {number: manifest.attempt}
        return history.changed(contested=history.contested | {number}, guarded=guarded)

    def mend(self, number: int) -> None:
        """Put a guarded step's manifest back, for readers of its folder alone. This write may itself come too late."""
        storage = self.folder(number)
        for _ in range(3):
            if not (step := self.inspect(number, self.history())).is_guarded:
                return
            data = self.open(step).get(MANIFEST)
            with contextlib.suppress(FileNotFoundError):
                if storage.get(MANIFEST) == data:
                    return
            storage.publish(MANIFEST, data)

    def finish_retiring(self, history: History, update: Callable[[Callable[[History], History]], History]) -> None:
        """Delete the files of the steps that this record retires, and record that with `update`."""
        for number, attempt in history.retiring.items():
            storage, step = self.folder(number), self.glance(number, history.changed(retiring={}))
            if step.manifest is not None and step.manifest.attempt == attempt:
                folder.retire(storage, step.manifest)
                if storage.is_local and os.path.isdir(storage.url):
                    self._retired[number] = {name.partition("/")[0] for name in folder.fixed_names(step.manifest)}
            else:
                for marker in [name for name, own in folder.markers_in(storage.skim()).items() if own == attempt]:
                    owns = () if step.manifest else folder.Marker.read(storage, marker).owns
                    folder.discard(storage, attempt, owns, marker)
                    storage.prune()
            self.forget(number)

        def forgotten(now: History) -> History:
            done = [number for number, attempt in history.retiring.items() if now.retiring.get(number) == attempt]
            unguarded = [number for number in done if now.guarded.get(number) == now.retiring[number]]
            return now.changed(retiring=without(now.retiring, done), guarded=without(now.guarded, unguarded))

        if history.retiring:
            is_overtaken = True
            try:
                is_overtaken = not update(forgotten).guarded.keys().isdisjoint(history.retiring)
            finally:  # If this process froze meanwhile, it may have deleted the manifest of a later save.
                for number in history.retiring if is_overtaken else ():
                    self.mend(number)
            self.journal.storage.delete(copy_of(a) for a in history.retiring.values() if a in history.guarded.values())

    def forget(self, number: int) -> None:
        self._summaries.pop(number, None)
        self._whole.pop(number, None)

    def prune_retired(self, history: History) -> None:
        """Remove the emptied folders of deleted steps. On NFS, a file that was still open has kept its folder."""
        for number, inner in list(self._retired.items()):
            storage = self.folder(number)
            if number not in history.writing and not storage.skim():
                in_parallel(lambda child: child.prune(), map(storage.child, inner.intersection(storage.folders())))
                storage.prune()
            if not os.path.isdir(storage.url) or storage.skim():
                self._retired.pop(number, None)

    def _damage(
        self, storage: Storage, manifest: Manifest, files: Mapping[str, FileInfo | None], is_on_chain: bool
    ) -> str:
        """The damage that a listing shows, or "".

        Off the chain, missing files are no damage: those of a superseded job's late commit may have been swept.
        """
        if (note := folder.damage_note(manifest)) in files:
            with contextlib.suppress(
                FileNotFoundError, ValueError, LookupError, TypeError, RecursionError, CheckpointError
            ):
                if problem := str(json.loads(storage.get(note))["problem"]):
                    return problem
            return f"{storage.describe(note)} says that a load failed."
        for file in manifest.files if is_on_chain and not self.is_partial else ():
            info = files.get(file.name)
            if "/" not in file.name and (file.name not in files or (info is not None and info.size < file.size)):
                return f"{storage.describe(file.name)} is missing or cut short."
        return ""

    def _copy(self, attempt: str) -> bytes:
        with missing_is_corrupt(self.journal.storage, copy_of(attempt)):
            return self.journal.storage.get(copy_of(attempt))

    def _summary(self, number: int, source: FileInfo | str | None) -> Manifest:
        """A step's manifest without its tensors and values. It is read again only if `source` has changed.

        `source` is manifest.json as it was listed, or the attempt whose copy in the journal is to be read.
        """
        if (known := self._summaries.get(number)) and known[0] == source:
            return known[1]
        if isinstance(source, str):
            manifest = Manifest.from_bytes(self._copy(source), self.journal.storage.describe(copy_of(source)))
        else:
            manifest = folder.read_manifest(self.folder(number))
        manifest = _summarised(manifest)
        if source is not None:
            self._summaries[number] = source, manifest
        return manifest


def _summarised(manifest: Manifest) -> Manifest:
    return manifest.model_copy(update={"tensors": {}, "values": {}})
