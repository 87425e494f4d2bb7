"""The checkpoints under ModelCheckpoint's names: finding the last, and deleting one only once its successor stands."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from ckpt.core.errors import CheckpointError, CorruptCheckpointError, NoCheckpointError
from ckpt.core.manifest import MANIFEST
from ckpt.distributed.background import BackgroundTask
from ckpt.storage import Storage
from ckpt.strategies import folder

log = logging.getLogger("ckpt")

RUN = "steps"
"""The folder, beside ModelCheckpoint's checkpoints, of the run that takes the saves on a signal."""
METADATA = "meta.pt"
"""The file that Lightning writes last into a sharded checkpoint of its own."""
_NESTING = 3


class Candidate(NamedTuple):
    created: float
    url: str


def candidates_in(directory: Storage, last: str, extension: str) -> list[Candidate]:
    """The checkpoints whose names begin with `last`, or else all of ckpt's from which training can go on."""
    named = [
        Candidate(info.modified, directory.describe(name))
        for name, info in directory.files().items()
        if name.startswith(last) and name.endswith(extension)
    ]
    others: list[Candidate] = []
    for name, inner in _folders(directory, extension, _NESTING):
        try:
            manifest = folder.read_manifest(inner)
        except NoCheckpointError:
            if name.startswith(last) and (info := inner.files().get(METADATA)):
                named.append(Candidate(info.modified, inner.url))
        except CorruptCheckpointError:  # Its load fails, and says why.
            (named if name.startswith(last) else others).append(Candidate(0.0, inner.url))
        else:
            if "trainer.lr_schedulers" in manifest.values:
                (named if name.startswith(last) else others).append(Candidate(manifest.created, inner.url))
    return named or others


def _folders(directory: Storage, extension: str, depth: int) -> Iterator[tuple[str, Storage]]:
    """The checkpoint folders, with their names. A metric such as `val/loss` in the `filename` nests them."""
    for name in directory.folders():
        if name.endswith(extension):
            yield name, directory.child(name)
        elif depth and name != RUN:
            yield from _folders(directory.child(name), extension, depth - 1)


def earlier_versions(directory: Storage, open_folder: Callable[[str], Storage]) -> list[Storage]:
    """For `logs/version_3/checkpoints`, the same folder in the logger's earlier versions, the newest first."""
    if not (match := re.fullmatch(r"(.+)/version_(\d+)/([^/]+)", directory.url)):
        return []
    logs = open_folder(match[1])
    numbers = sorted(int(name[8:]) for name in logs.folders() if re.fullmatch(r"version_\d+", name))
    return [logs.child(f"version_{number}").child(match[3]) for number in reversed(numbers) if number < int(match[2])]


class Janitor:
    """Deletes old checkpoints on a thread of rank 0's. `remove_other` deletes one that Lightning has written."""

    def __init__(self, remove_other: Callable[[str], object]) -> None:
        self._remove_other, self._pool = remove_other, ThreadPoolExecutor(1, "ckpt-janitor")
        self._saves: list[BackgroundTask] = []
        self._removals: dict[str, Future[None]] = {}

    def make_room(self, target: Storage) -> str | None:
        """Make the folder for a save. A file or link of that name is moved aside, and its new path returned."""
        if (removal := self._removals.pop(target.url, None)) is not None:
            removal.result()
        if not target.is_local:
            return None
        aside = None
        if os.path.islink(target.url) or os.path.isfile(target.url):
            stem, extension = os.path.splitext(target.url)
            os.rename(target.url, aside := f"{stem}.replaced{extension}")
        os.makedirs(target.url, exist_ok=True)  # ModelCheckpoint looks whether a name is taken.
        return aside

    def note_save(self, task: BackgroundTask) -> None:
        self._saves = [*(save for save in self._saves if not save.done() or save.outcome()), task]

    def remove(self, checkpoint: Storage) -> None:
        """Delete a checkpoint once the saves that have begun are committed. If one of them fails, it stays."""
        self._removals = {url: removal for url, removal in self._removals.items() if not removal.done()}
        self._removals[checkpoint.url] = self._pool.submit(self._remove, checkpoint, list(self._saves))

    def close(self) -> None:
        self._pool.shutdown()

    def _remove(self, checkpoint: Storage, saves: Iterable[BackgroundTask]) -> None:
        if any(save.outcome() is not None for save in saves):
            return
        try:
            if not is_ours(checkpoint) or checkpoint.is_link():
                self._remove_other(checkpoint.url)
                return
            folder.retire(checkpoint, folder.read_manifest(checkpoint))
            folder.leftovers(checkpoint, all_are_dead=True).delete()
        except (OSError, CheckpointError) as error:
            log.warning("Could not delete the old checkpoint %s: %s", checkpoint.url, error)


def is_ours(checkpoint: Storage) -> bool:
    with contextlib.suppress(NotADirectoryError):
        return MANIFEST in checkpoint.files()
    return False


def is_folder(checkpoint: Storage) -> bool:
    with contextlib.suppress(NotADirectoryError):
        return bool(checkpoint.files() or checkpoint.folders())
    return False
