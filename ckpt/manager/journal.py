"""The folder `history/` of a run: numbered records, each written by an exclusive create. The newest one counts.

That create is the run's only conditional write, and all decisions go through it. A job that has missed a record finds
its number taken. If that record has been pruned since, its own lands among the old ones, which nobody reads.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import re
import secrets
import threading
import time
from collections.abc import Callable

from pydantic import ValidationError

from ckpt.core.errors import CheckpointError, StorageError
from ckpt.core.manifest import is_sealed, seal
from ckpt.manager.history import VERSION, History
from ckpt.storage import FileInfo, Storage
from ckpt.storage.base import TEMPORARY_SUFFIX
from ckpt.strategies.folder import MARKER_LIFETIME, store_time

FOLDER = "history"
_RECORD = re.compile(r"(\d{10})\.json")
_HOLD = re.compile(r"hold-(\d+)-[0-9a-f]+")
_KEPT_RECORDS = 4
_TRIES = 100

log = logging.getLogger("ckpt")


class Journal:
    """Reads and appends the records of one run's history. Several threads may share it."""

    def __init__(self, root: Storage) -> None:
        self.storage = root.child(FOLDER)
        self._lock = threading.RLock()
        self._files: dict[str, FileInfo] = {}
        self._parsed: tuple[str, FileInfo | None, History | None] = ("", None, None)

    def read(self) -> History | None:
        with self._lock:
            for tries in range(_TRIES):
                if not (records := self._list()):
                    return None
                with contextlib.suppress(FileNotFoundError):  # It has been pruned, so there is a newer one.
                    if history := self._parse(records[-1]):
                        return history
                    if tries:
                        return self._fall_back(records)
                    time.sleep(0.5)  # Some stores show a file while it is being written.
        raise StorageError(f"{self.storage.url} lists records that cannot be read. Check the store.")

    def update(self, change: Callable[[History | None], History], *, even_if_equal: bool = False) -> History:
        """Record what `change` makes of the newest record. It is called again if that is no longer the newest.

        It may then be shown its own result, and must leave that as it is.
        """
        with self._lock:
            for tries in range(_TRIES):
                current = self.read()
                records = self._records()
                if (new := change(current)) == current and not even_if_equal:
                    return new
                name = f"{int(records[-1][:10]) + 1 if records else 1:010d}.json"
                with contextlib.suppress(FileExistsError):
                    self._create(name, new, records)
                    if self._list()[-1:] == [name]:
                        self._parsed = name, self._files[name], new
                        self._prune()
                        return new
                time.sleep(secrets.randbelow(1 + 4 * tries) / 1000)
        raise StorageError(f"{self.storage.url} keeps changing, or its listing is stale. Check the store.")

    def held(self, now: float = 0.0) -> set[int]:
        """The steps that readers held at the last look. Holds expire by the time of the newest record.

        If one would expire by `now`, this host's time, the store is asked for its own.
        """
        if any(map(_HOLD.fullmatch, set(self._expired(now)).difference(self._expired()))):
            now = store_time(self.storage)
        return {int(match[1]) for name in self._files.keys() - self._expired(now) if (match := _HOLD.fullmatch(name))}

    def _list(self) -> list[str]:
        try:
            self._files = self.storage.files()
        except NotADirectoryError:
            raise CheckpointError(f"{self.storage.url} must be a folder, and a file is in its way. Move it.") from None
        return self._records()

    def _records(self) -> list[str]:
        return sorted(filter(_RECORD.fullmatch, self._files))

    def _parse(self, name: str) -> History | None:
        if self._parsed[:2] != (name, self._files[name]):
            data = self.storage.get(name)
            try:
                history = History.model_validate_json(data) if is_sealed(data) else None
            except ValidationError:
                history = None
            if history is None:
                return None
            if history.version > VERSION:
                raise CheckpointError(f"{self.storage.describe(name)} is of a newer format: upgrade ckpt to read it.")
            self._parsed = name, self._files[name], history
        return self._parsed[2]

    def _fall_back(self, records: list[str]) -> History | None:
        log.warning(
            "%s is damaged, so the last change to the run's history is lost. If that was a rollback, make it again.",
            self.storage.describe(records[-1]),
        )
        return next(filter(None, map(self._parse, reversed(records[:-1]))), None)

    def _create(self, name: str, history: History, records: list[str]) -> None:
        covered = f'"version":{VERSION},{history.model_dump_json(exclude_defaults=True)[1:]}\n'.replace(",}\n", "}\n")
        data = seal(covered.encode()) + covered.encode()
        try:
            self.storage.put(name, data, exclusive=True)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or len(records) < 2:
                raise
            self.storage.delete(records[:-1])  # A full disk can only be swept once this record is written.
            self.storage.put(name, data, exclusive=True)

    def _prune(self) -> None:
        if len(records := self._records()) >= 2 * _KEPT_RECORDS:
            stale = [name for name in self._expired() if _HOLD.fullmatch(name) or name.endswith(TEMPORARY_SUFFIX)]
            with contextlib.suppress(OSError, StorageError):
                self.storage.delete([*records[:-_KEPT_RECORDS], *stale])

    def _expired(self, now: float = 0.0) -> list[str]:
        now = max([now, *(self._files[name].modified for name in self._records())])
        return [name for name, info in self._files.items() if now - info.modified > MARKER_LIFETIME]


def new_hold(step: int) -> str:
    """The name of a file in the journal that keeps a step for as long as it is rewritten now and then."""
    return f"hold-{step}-{secrets.token_hex(6)}"


def copy_of(attempt: str) -> str:
    """The name of a guarded step's manifest in the journal."""
    return f"manifest-{attempt}.json"
