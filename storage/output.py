"""An output folder that is never overwritten, and never left half written."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator

from ckpt.core.errors import CheckpointError
from ckpt.storage import Storage, open_storage
from ckpt.storage.base import TEMPORARY_SUFFIX
from ckpt.storage.local import mounts


def check_vacant(storage: Storage) -> None:
    if (storage.is_local and os.path.isfile(storage.url)) or storage.files() or storage.folders():
        raise CheckpointError(f"{storage.url} exists and is not empty. Nothing is overwritten: choose a new folder.")


@contextlib.contextmanager
def new_folder(storage: Storage) -> Iterator[Storage]:
    """Yield the folder to write an output in. On a disk it is a draft beside the output, and is renamed at the end.

    Object storage cannot rename a folder, even through a mount, so there the caller writes last the file that makes the
    folder usable.
    """
    check_vacant(storage)
    if is_mounted := storage.is_local and mounts.is_fuse(mounts.file_system_type(storage.url)):
        storage.put_empty(trial := f"trial{TEMPORARY_SUFFIX}")  # A mount that cannot rename even a file fails here.
        storage.delete([trial])
    if is_mounted or not storage.is_local:
        yield storage
        return
    path = os.path.realpath(storage.url)
    draft = f"{path}.{secrets.token_hex(4)}.partial"
    try:
        yield open_storage(draft)
        os.rename(draft, path)  # This replaces an empty folder, and no other.
    finally:
        shutil.rmtree(draft, ignore_errors=True)
