"""Looks up and lists names on a file system whose client may remember what is no longer true.

An NFS client remembers that a name was not found, and keeps the handle of a file that another host has replaced. It
checks both with the server when the name's folder is opened.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from ckpt.storage.base import FileInfo
from ckpt.storage.parallel import in_parallel

T = TypeVar("T")

_STALE_TRIES = 5
# What NFS and libfuse call a file that has been deleted while it is open. It goes when it is closed.
_DELETED = re.compile(r"\.nfs[0-9a-fA-F]{8,}|\.fuse_hidden[0-9a-f]{16}")


def afresh(path: str, call: Callable[[], T]) -> T:
    """The result of a call on `path`. It is repeated if it may have failed only because of the client's caches."""
    for tries in range(_STALE_TRIES):
        try:
            return call()
        except OSError as error:
            if error.errno != errno.ESTALE and (error.errno != errno.ENOENT or tries):
                raise
        revalidate(os.path.dirname(path))
    return call()


def revalidate(folder: str) -> None:
    """Make the client ask its server about the names in a folder, which may itself be remembered as absent."""
    if not _begin_listing(folder) and (parent := os.path.dirname(folder)) != folder:
        revalidate(parent)
        _begin_listing(folder)


def _begin_listing(folder: str) -> bool:
    try:
        with os.scandir(folder) as found:
            next(found, None)
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ESTALE)
    return True


def entries(folder: str) -> list[os.DirEntry[str]]:
    """What a folder holds, without a stat for each. One that does not exist holds nothing."""

    def scan() -> list[os.DirEntry[str]]:
        with os.scandir(folder) as found:
            return [entry for entry in found if not _DELETED.fullmatch(entry.name)]

    try:
        # A link that leads nowhere, or in a circle, is neither a file nor a folder.
        return [entry for entry in afresh(folder, scan) if not entry.is_symlink() or os.path.exists(entry.path)]
    except FileNotFoundError:
        return []


def names_below(top: str, folders: Iterable[str]) -> list[str]:
    """The files at any depth in these folders, named from `top`, where "" stands for that. No link is entered."""

    def scan(folder: str) -> list[os.DirEntry[str]]:
        path = os.path.join(top, folder) if folder else top
        return [] if folder and os.path.islink(path) else entries(path)

    names, level = [], list(folders)
    while level:
        scanned = zip(level, in_parallel(scan, level), strict=True)
        found = [(os.path.join(folder, entry.name), entry) for folder, inside in scanned for entry in inside]
        names += [name for name, entry in found if entry.is_file()]
        level = [name for name, entry in found if entry.is_dir()]
    return names


def details(folder: str, names: list[str]) -> dict[str, FileInfo]:
    """The size and time of those of the files that are still there. On Lustre each costs a call to a server."""

    def look(name: str) -> FileInfo | None:
        path = os.path.join(folder, name)
        with contextlib.suppress(FileNotFoundError):
            found = afresh(path, partial(os.stat, path))
            return FileInfo(found.st_size, found.st_mtime)
        return None

    return {name: info for name, info in zip(names, in_parallel(look, names), strict=True) if info is not None}
