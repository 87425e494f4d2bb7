"""Which kind of file system a path is on."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

_MOUNT_TABLE = "/proc/self/mountinfo"
_OF_ONE_HOST = {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "tmpfs", "xfs", "zfs"}


def file_system_type(path: str | os.PathLike[str]) -> str | None:
    """The type of the mount that holds `path`, such as "ext4", "nfs4", "lustre" or "fuse.gcsfuse".

    The path need not exist yet. The result is None where the system does not say, as on macOS.
    """
    real = Path(os.path.realpath(os.path.expanduser(path)))
    device = _device_of(real)  # Before the table is read, since this makes an automounter mount.
    try:
        table = os.fsdecode(Path(_MOUNT_TABLE).read_bytes())
    except OSError:
        return None
    candidates = []
    for order, line in enumerate(table.split("\n")):
        mount, separator, source = line.partition(" - ")
        if separator:
            _, _, number, _, point, *_ = mount.split(" ")
            point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), point)
            if real.is_relative_to(point):
                # The device tells a mount from one that it hides. It matches none on a subvolume of btrfs.
                candidates.append((number == device, len(point), order, source.partition(" ")[0]))
    return max(candidates)[-1] if candidates else None


def is_fuse(kind: str | None) -> bool:
    """Whether a program serves mounts of this type, or may do so behind a virtual machine's share."""
    return kind is not None and kind.partition(".")[0] in ("fuse", "virtiofs", "9p")


def is_of_one_host(kind: str | None) -> bool:
    """Whether mounts of this type are known to have no server, and so no cache that could be out of date."""
    return kind in _OF_ONE_HOST


def _device_of(path: Path) -> str | None:
    """The device of the path or of its nearest ancestor that exists, as the mount table spells it."""
    for part in (path, *path.parents):
        with contextlib.suppress(OSError):
            device = os.stat(part).st_dev
            return f"{os.major(device)}:{os.minor(device)}"
    return None
