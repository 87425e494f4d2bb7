"""The one folder in which the doctor writes."""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

from ckpt.core.errors import StorageError
from ckpt.storage import Storage, open_storage

PREFIX = "ckpt-doctor-"
_PAUSES = (0, 0.2, 1, 2)  # NFS keeps a deleted file while it is open, and a late rank may still be writing.


class Scratch:
    """A new folder inside `root`. `absent` are the URLs of `root` and its parents that do not exist yet."""

    def __init__(self, root: Storage, name: str, absent: Sequence[str]) -> None:
        self.storage, self._absent = root.child(name), absent

    def remove(self) -> None:
        """Any number of ranks may do this at once. A parent stays if something else has been put into it."""
        for pause in _PAUSES:
            time.sleep(pause)
            self.storage.delete(self.storage.walk())
            _prune_all(self.storage)
            if not (os.path.lexists(self.storage.url) if self.storage.is_local else self.storage.walk()):
                break
        else:
            raise StorageError(f"{self.storage.url} is still there after its deletion.")
        with contextlib.suppress(OSError, StorageError):  # It takes a permission that a job can do without.
            self.storage.abort_uploads(lambda name: True)
        for url in self._absent:
            open_storage(url).prune()


def new_name() -> str:
    return PREFIX + secrets.token_hex(6)


def absent_folders(root: Storage) -> list[str]:
    """The folders that a write to `root` would make, innermost first."""
    if root.is_local:
        paths = map(str, (root.url, *Path(root.url).parents))
        return list(itertools.takewhile(lambda path: not os.path.lexists(path), paths))
    absent, url = [], root.url
    has_folders = type(root).prune is not Storage.prune
    while has_folders and "/" in url.partition("://")[2].strip("/"):
        parent, _, name = url.rpartition("/")
        try:
            if name in open_storage(parent).folders():
                break
        except (OSError, StorageError):  # The folder above need not be ours to read.
            break
        absent.append(url)
        url = parent
    return absent


def _prune_all(storage: Storage) -> None:
    for name in storage.folders():
        _prune_all(storage.child(name))
    storage.prune()
