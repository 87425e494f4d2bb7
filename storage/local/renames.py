"""Gives a finished file its name, in one step. Every commit on a file system rests on this."""

from __future__ import annotations

import errno
import os
from pathlib import Path

from ckpt.core.errors import StorageError
from ckpt.storage.local import mounts

_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_UNSUPPORTED_BY_FUSE = (errno.EPERM, errno.EEXIST, errno.EINVAL, errno.EXDEV)  # On a disk these mean other things.


def place(temporary: str, path: str, data: bytes) -> None:
    """Rename the file, which holds `data`, over whatever has that name."""
    try:
        os.replace(temporary, path)
    except OSError as error:
        # NFS sends a request again if its reply is lost, and the second then fails because the first has worked.
        if error.errno == errno.ENOENT and os.path.isfile(path) and Path(path).read_bytes() == data:
            return
        kind = mounts.file_system_type(path)
        if error.errno in _UNSUPPORTED or (error.errno in _UNSUPPORTED_BY_FUSE and mounts.is_fuse(kind)):
            raise StorageError(
                f"{os.path.dirname(path)} is on a mount{f' of type {kind}' if kind else ''} that cannot rename one "
                f"file over another ({error.strerror}), so no save can be committed there. If it shows a bucket, pass "
                "the bucket's URL in place of the path: s3://bucket/folder, which needs the package s3fs, or "
                "gs://bucket/folder, which needs gcsfs. Otherwise save to another file system."
            ) from None
        raise


def place_if_absent(temporary: str, path: str, data: bytes) -> None:
    """Like `place`, but it raises FileExistsError if the name is taken."""
    try:
        os.link(temporary, path)
    except FileExistsError:
        if not _are_one_file(temporary, path):  # As above, the name may have been taken by this very request.
            raise
    except OSError as error:
        if error.errno not in (errno.EPERM, *_UNSUPPORTED):
            raise
        # A file system without hard links, such as a mounted bucket. Here two writers at one instant can both win.
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path) from None
        place(temporary, path, data)


def _are_one_file(first: str, second: str) -> bool:
    try:
        return os.path.samestat(os.lstat(first), os.lstat(second))
    except OSError:
        return False
