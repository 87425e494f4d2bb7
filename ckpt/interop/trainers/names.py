"""A host's own folder of checkpoints, in which its names for the run's steps are links."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from ckpt.core.manifest import MANIFEST
from ckpt.manager.steps import RunFolder
from ckpt.storage import Storage
from ckpt.strategies.folder import STEP

log = logging.getLogger("ckpt")


class HostFolder(NamedTuple):
    """The folder in which a host expects its checkpoints, such as a Trainer's `output_dir`."""

    storage: Storage
    prefix: str
    """What comes before the number in a name, as in "checkpoint-500"."""
    marker: str
    """The file that the host writes last into a checkpoint of its own."""
    is_export: Callable[[Storage], bool] | None = None
    """Picks the folders that hold a final model and no training state. Those keep their names."""

    def newest_own(self) -> Storage | None:
        """The newest checkpoint that the host itself has finished, or that was copied here."""
        folders = (self.storage.child(f"{self.prefix}{number}") for number in sorted(self._numbers(), reverse=True))
        return next((folder for folder in folders if {self.marker, MANIFEST} & folder.files().keys()), None)

    def step_named(self, folder: Storage) -> int | None:
        """The step that a path such as "checkpoint-500" names, or None if it is elsewhere or no step of the run."""
        parent, _, name = folder.url.rstrip("/").rpartition("/")
        is_inside = self.storage.identity() == (os.path.realpath(parent) if folder.is_local else parent)
        return self._number(name) if is_inside and not self._is_own(folder) else None

    def newest_link(self) -> int | None:
        return max(self._links(), default=None)

    def link(self, run: RunFolder, added: Collection[int], kept: Collection[int] | None = None) -> None:
        """Link committed steps, and drop the links to those that are gone, or not among `kept`. Rank 0 does this."""
        if not (self.storage.is_local and run.storage.is_local):
            return
        try:
            for number, path in self._links().items():
                if not _is_committed(path) or (kept is not None and number not in kept):
                    os.unlink(path)
            for number in (number for number in added if _is_committed(run.folder(number).url)):
                os.makedirs(self.storage.url, exist_ok=True)
                target = os.path.relpath(run.folder(number).identity(), self.storage.identity())
                named = self.storage.child(f"{self.prefix}{number}")
                if self._is_own(named) and not (self.is_export and self.is_export(named)):
                    self._move_aside(named.url)
                with contextlib.suppress(FileExistsError):
                    os.symlink(target, named.url)
        except OSError as error:
            log.warning("The names in %s could not be brought up to date: %s", self.storage.url, error)

    def _is_own(self, folder: Storage) -> bool:
        files = folder.files()
        return self.marker in files or (MANIFEST in files and not folder.is_link())

    def _move_aside(self, path: str) -> None:
        """Rename an earlier run's checkpoint that has the name of a new step, where the host would overwrite it."""
        names = (self.storage.describe(f"replaced-{n}-{os.path.basename(path)}") for n in itertools.count(1))
        os.rename(path, aside := next(name for name in names if not os.path.lexists(name)))
        log.warning("%s is now a step of this run. The checkpoint that had this name is in %s.", path, aside)

    def _links(self) -> dict[int, str]:
        names = os.listdir(self.storage.url) if self.storage.is_local and os.path.isdir(self.storage.url) else []
        paths = {number: self.storage.describe(name) for name in names if (number := self._number(name)) is not None}
        return {
            n: p for n, p in paths.items() if os.path.islink(p) and STEP.fullmatch(os.path.basename(os.readlink(p)))
        }

    def _numbers(self) -> list[int]:
        return [number for number in map(self._number, self.storage.folders()) if number is not None]

    def _number(self, name: str) -> int | None:
        match = re.fullmatch(rf"{re.escape(self.prefix)}(0|[1-9]\d{{0,17}})", name)
        return int(match[1]) if match else None


def _is_committed(path: str) -> bool:
    return os.path.exists(os.path.join(path, MANIFEST))
