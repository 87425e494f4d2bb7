"""Keeps the symbolic links and special files inside a folder from leading anywhere else.

The folder itself may be reached through links. This looks at what is there now: it is no defence against a process
that changes the folder during the call.
"""

from __future__ import annotations

import os
import stat
from pathlib import Path

from ckpt.core.errors import CheckpointError, CorruptCheckpointError, StorageError


def behind_link(folder: str, name: str) -> bool:
    """Whether one of the folders in a file's name is a link."""
    parts = name.split("/")
    return any(os.path.islink(os.path.join(folder, *parts[:depth])) for depth in range(1, len(parts)))


def writable(folder: str, name: str) -> str:
    """The path of a file that is about to be written."""
    path = os.path.join(folder, name)
    if behind_link(folder, name):
        raise CheckpointError(f"{path} lies behind a symbolic link, and ckpt writes through none. Remove the link.")
    return path


def readable(folder: str, name: str) -> str:
    """The path of a file that is about to be read."""
    path = os.path.join(folder, name)
    mode = os.lstat(path).st_mode
    if stat.S_ISLNK(mode) or behind_link(folder, name):
        mode = os.stat(path).st_mode
        target = Path(os.path.realpath(path))
        is_inside = any(map(target.is_relative_to, _homes(Path(os.path.realpath(folder)))))
        if not is_inside and os.environ.get("CKPT_FOLLOW_LINKS") != "1":
            raise CheckpointError(
                f"{path} leads out of its folder by a symbolic link, to {target}. If you trust that, set "
                "CKPT_FOLLOW_LINKS=1, or copy the folder with `cp -rL`."
            )
    if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):  # Opening a FIFO would wait for ever.
        raise CorruptCheckpointError(f"{path} is not a regular file.")
    return path


def check_unbroken(path: str) -> None:
    """Raise if the path passes through a broken link. Its target may be a volume that is just not mounted."""
    for part in (Path(path), *Path(path).parents):
        if part.is_symlink() and not part.exists():
            raise StorageError(f"{part} is a broken link to {os.readlink(part)}. Mount or restore that, or remove it.")


def _homes(folder: Path) -> list[Path]:
    """Where a folder's files may be. A snapshot in the Hugging Face cache has them among the cache's blobs."""
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    shared = [repository.parent for repository in repositories if repository.name.startswith("models--")]
    return [folder, *(owner / "blobs" for owner in (*repositories, *shared))]
