"""A run: a folder with one checkpoint folder for each step."""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import dataclass
from typing import Literal

from ckpt.core.errors import CheckpointError, CorruptCheckpointError, NoCheckpointError, StorageError
from ckpt.core.manifest import MANIFEST, Manifest
from ckpt.storage.base import TEMPORARY_SUFFIX, FileInfo, Storage
from ckpt.storage.local import links
from ckpt.strategies import folder


@dataclass(frozen=True, slots=True)
class Step:
    """What is known of a step without reading its data."""

    number: int
    state: Literal["committed", "unfinished", "damaged", "unreadable"]
    """Unreadable is for what may be whole, but is not ours to judge, such as a newer format."""
    problem: str = ""
    manifest: Manifest | None = None
    """Without its tensors and values."""
    tidy: bool = False
    """Whether it is committed, with no attempt in or left in its folder."""

    @property
    def version(self) -> tuple[int, str]:
        """Tells two saves of one step apart."""
        return self.number, self.manifest.attempt if self.manifest else ""


class Run:
    def __init__(self, storage: Storage, partial: bool = False) -> None:
        """`partial` is for one node's disk, which has only some of each step's files."""
        self.storage, self._partial = storage, partial
        self._target = ""
        self._summaries: dict[int, tuple[FileInfo, Manifest]] = {}

    def folder(self, step: int) -> Storage:
        return self.storage.child(f"step_{step:08d}")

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

    def steps(self) -> list[Step]:
        return [self.inspect(number) for number in self.numbers()]

    def inspect(self, number: int) -> Step:
        storage = self.folder(number)
        files = storage.files()
        try:
            manifest = self._summary(number, files.get(MANIFEST))
        except NoCheckpointError:
            return Step(number, "unfinished")
        except CorruptCheckpointError as error:
            return Step(number, "damaged", str(error))
        except StorageError:
            raise
        except CheckpointError as error:
            return Step(number, "unreadable", str(error))
        if problem := folder.misnamed(storage, manifest):
            return Step(number, "damaged", problem, manifest)
        if MANIFEST not in files:  # It was committed just now, after the listing.
            return Step(number, "committed", "", manifest)
        for file in () if self._partial else manifest.files:
            if "/" not in file.name and (file.name not in files or files[file.name].size < file.size):
                return Step(number, "damaged", f"{storage.describe(file.name)} is missing or cut short.", manifest)
        if (note := folder.damage_note(manifest)) in files:
            problem = f"{storage.describe(note)} says that a load failed."
            with contextlib.suppress(
                FileNotFoundError, ValueError, LookupError, TypeError, RecursionError, CheckpointError
            ):
                problem = str(json.loads(storage.get(note))["problem"])
            return Step(number, "damaged", problem, manifest)
        tidy = not any(name.endswith(TEMPORARY_SUFFIX) for name in files) and not folder.markers_in(files)
        return Step(number, "committed", "", manifest, tidy)

    def note_damage(self, step: Step, problem: str | None) -> None:
        """Record that a load found damage, so that no later job counts the step as kept; with None, that it did not."""
        if step.manifest is None or folder.misnamed(self.folder(step.number), step.manifest):  # Renaming it is enough.
            return
        storage, note = self.folder(step.number), folder.damage_note(step.manifest)
        with contextlib.suppress(OSError, StorageError):  # A run may be read-only.
            if problem is None:
                storage.delete([note])
            elif self.inspect(step.number).version == step.version:
                storage.put(note, json.dumps({"problem": problem}).encode())

    def _summary(self, number: int, listed: FileInfo | None) -> Manifest:
        """Retention looks at every step after each save, so a manifest is read again only if it has changed."""
        if (known := self._summaries.get(number)) and known[0] == listed:
            return known[1]
        manifest = folder.read_manifest(self.folder(number)).model_copy(update={"tensors": {}, "values": {}})
        if listed is not None:
            self._summaries[number] = listed, manifest
        return manifest

    def forget(self, number: int) -> None:
        self._summaries.pop(number, None)
