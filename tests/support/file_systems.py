"""Doubles of the file systems of clusters. Each changes this process's `os` calls under one folder of a real disk."""

import builtins
import contextlib
import errno
import os
import secrets
import tempfile
import threading
from typing import NamedTuple
from unittest import mock

from ckpt.storage.local import mounts

_LOOKUPS = ("open", "stat", "lstat", "scandir", "listdir")
_CALLS = (*_LOOKUPS, "mkdir", "rmdir", "unlink", "link", "replace", "rename", "fsync", "pwrite")
_real_lstat = os.lstat


def failure(code, path=None):
    return OSError(code, os.strerror(code), path)


def _is_under(path, top):
    return f"{path}/".startswith(f"{top}/")


@contextlib.contextmanager
def intercepting(top, around):
    """Each call on `top` or a path under it becomes `around(name of the call, path, the call, other arguments)`."""

    def hooked(name, call):
        def run(target=".", *args, **kwargs):
            path = os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else os.fsdecode(target)
            if not _is_under(path, top):
                return call(target, *args, **kwargs)
            return around(name, path, lambda: call(target, *args, **kwargs), args)

        return run

    calls = {name: hooked(name, getattr(os, name)) for name in _CALLS}
    with mock.patch.multiple(os, **calls), mock.patch.object(builtins, "open", hooked("open", open)):
        yield


@contextlib.contextmanager
def mounted_as(top, kind):
    """The system's table of mounts says that `top` is a mount of this type."""
    with tempfile.NamedTemporaryFile("w") as table, mock.patch.object(mounts, "_MOUNT_TABLE", table.name):
        point = str(top).replace(" ", r"\040")
        print(f"1 0 0:9001 / / rw - ext4 /dev/a rw\n2 1 0:9002 / {point} rw shared:1 - {kind} b rw", file=table)
        table.flush()
        yield


@contextlib.contextmanager
def negative_cache(absent, listings=1):
    """An NFS client that remembers `absent` as not found, until its parent has been listed so many times."""

    def around(name, path, call, _):
        nonlocal listings
        if name in ("scandir", "listdir") and path == str(absent.parent):
            listings -= 1
        if listings > 0 and name in _LOOKUPS and _is_under(path, absent):
            raise failure(errno.ENOENT, path)
        return call()

    with mounted_as(absent.parent, "nfs4"), intercepting(absent.parent, around):
        yield


@contextlib.contextmanager
def stale_handles(top, times=2):
    """An NFS client whose first lookups of each file meet a handle that another host has outdated. Yields the files."""
    met = []

    def around(name, path, call, args):
        is_read = name in ("stat", "lstat") or (name == "open" and args[:1] == ("rb",))
        if (
            is_read
            and path.endswith((".json", ".safetensors"))
            and os.access(path, os.F_OK)
            and met.count(path) < times
        ):
            met.append(path)
            raise failure(errno.ESTALE, path)
        return call()

    with mounted_as(top, "nfs"), intercepting(top, around):
        yield met


def lost_replies(top):
    """An NFS server that gets each request for a change twice, and has forgotten the first by then."""

    def around(name, path, call, _):
        if name in ("link", "replace", "unlink", "mkdir"):
            call()
        return call()

    return intercepting(top, around)


@contextlib.contextmanager
def silly_renames(top):
    """An NFS client on which all data files are open: deleting one renames it, until the yielded function is called."""
    hidden = []

    def around(name, path, call, _):
        if name == "unlink" and path in hidden:
            raise failure(errno.EBUSY, path)
        if name == "unlink" and not path.endswith((".json", "-tmp")):
            os.rename(path, renamed := f"{os.path.dirname(path)}/.nfs{secrets.token_hex(12)}")
            return hidden.append(renamed)
        return call()

    def close_all():
        while hidden:
            os.remove(hidden.pop())

    with intercepting(top, around):
        yield close_all


@contextlib.contextmanager
def mounted_bucket(top, kind="fuse.gcsfuse", rename=None, overwrite=None, delete=None):
    """It takes only writes at the end of a file, has no links, and renames no folder.

    `rename`, `overwrite` and `delete` are the error numbers with which it refuses those as well.
    """

    def around(name, path, call, args):
        code = None
        if name == "pwrite" and args[1] != _real_lstat(path).st_size:
            code = errno.EINVAL
        elif name == "link" or (name in ("rename", "replace") and os.path.isdir(path)):
            code = errno.ENOSYS
        elif name in ("rename", "replace"):
            code = rename or (os.path.exists(args[0]) and overwrite)
        elif name == "unlink":
            code = delete
        if code:
            raise failure(code, path)
        return call()

    with mounted_as(top, kind), intercepting(top, around):
        yield


class Call(NamedTuple):
    name: str
    path: str
    thread: str


class _Entry:
    """An entry of a listing whose `stat` can be seen."""

    def __init__(self, entry):
        self._entry = entry

    def __getattr__(self, name):
        return getattr(self._entry, name)

    def stat(self, **options):
        return os.stat(self._entry.path, **options)


@contextlib.contextmanager
def counting_calls(top):
    """Yield a list of the calls. On Lustre each waits for a server, so this is the measure of a slow `stat`."""
    calls = []

    @contextlib.contextmanager
    def listing(entries):
        with entries:
            yield map(_Entry, entries)

    def around(name, path, call, _):
        calls.append(Call(name, path, threading.current_thread().name))
        return listing(call()) if name == "scandir" else call()

    with intercepting(top, around):
        yield calls


def slow_until_parallel(top, slow_call, suffix, width):
    """A server that answers this call on files with this suffix only once `width` of them are waiting together."""
    waiting, released = [], threading.Event()

    def around(name, path, call, _):
        if name == slow_call and path.endswith(suffix):
            waiting.append(path)
            if len(waiting) >= width:
                released.set()
            assert released.wait(30), f"only {len(waiting)} calls are in flight"
        return call()

    return intercepting(top, around)
