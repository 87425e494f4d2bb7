"""Checks that only a mounted file system has."""

from __future__ import annotations

import errno
import mmap
import os

from ckpt.storage import Storage
from ckpt.storage.local.mounts import file_system_type, is_fuse
from ckpt.tools.doctor.findings import Verdict
from ckpt.tools.doctor.storage_checks import ELSEWHERE
from ckpt.tools.doctor.team import Team, seconds_of

_FLEETING = {"tmpfs": "in memory", "ramfs": "in memory", "overlay": "the container's own, and goes with it"}


def file_system(team: Team, folder: Storage) -> Verdict:
    kind = team.first("the file system", lambda: file_system_type(folder.url)) or "of an unknown type"
    if kind in _FLEETING:
        advice = "Keep checkpoints on a mounted volume or in a bucket. This path can be a manager's local_dir."
        return Verdict("warning", f"{kind}, which is {_FLEETING[kind]}", advice)
    return Verdict("ok", kind)


def fsync(team: Team, folder: Storage) -> Verdict:
    """Checks that files and folders take fsync. Only a power cut could show whether the disk honours it."""

    def sync() -> Verdict:
        seconds = seconds_of(lambda: folder.put("synced", b"synced"))
        descriptor = os.open(folder.url, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
            advice = f"Unless the server makes each rename durable, a power cut can undo a commit. {ELSEWHERE}"
            return Verdict("warning", "files can be synced, but folders cannot", advice)
        finally:
            os.close(descriptor)
        return Verdict("ok", f"accepted for files and folders; a small durable write takes {seconds * 1000:.1f} ms")

    return team.first("fsync", sync)


def direct_io(team: Team, folder: Storage) -> Verdict:
    if team.agree("direct I/O", lambda: is_fuse(file_system_type(folder.url)), any):
        return Verdict("ok", "not used for writes on this kind of mount, which gets each file in order")
    if team.agree("direct I/O", lambda: has_direct_io(folder.describe(f"direct{team.rank}")), all):
        return Verdict("ok", "large files go past the page cache")
    return Verdict(
        "warning",
        "not supported, so saves go through the page cache",
        "Leave free memory on each host for its ranks' share, or a save will evict cached training data.",
    )


def has_direct_io(path: str) -> bool:
    """Whether direct I/O works, which is found by writing a page to a new file at `path`."""
    if not hasattr(os, "O_DIRECT"):
        return False
    try:
        with open(path, "wb", buffering=0, opener=open_direct) as file, mmap.mmap(-1, mmap.PAGESIZE) as page:
            os.pwrite(file.fileno(), page, 0)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
        return False
    return True


def open_direct(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_DIRECT, 0o666)
