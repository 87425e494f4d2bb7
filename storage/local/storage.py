"""A folder on a local or network file system."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence

from ckpt.core import limits
from ckpt.storage.base import TEMPORARY_SUFFIX, FileInfo, Storage, Writer
from ckpt.storage.local import links
from ckpt.storage.local.direct_io import stream_to
from ckpt.storage.local.page_cache import is_cached
from ckpt.storage.local.reads import RangeReader


class LocalStorage(Storage):
    is_local = True
    read_threads = 6  # A thread spends a third of its time copying and hashing, with no read in flight.

    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = os.path.expanduser(path)
        # After a link, ".." is the parent of its target, which the text of the path does not say.
        self.url = os.path.realpath(path) if os.pardir in path.split(os.sep) else os.path.abspath(path)
        self._reader = RangeReader()

    def child(self, name: str) -> LocalStorage:
        return LocalStorage(self._path(name))

    def folders(self) -> list[str]:
        return sorted(entry.name for entry in self._entries() if entry.is_dir())

    def files(self) -> dict[str, FileInfo]:
        found = {}
        for entry in self._entries():
            with contextlib.suppress(FileNotFoundError):
                if entry.is_file():
                    found[entry.name] = FileInfo(entry.stat().st_size, entry.stat().st_mtime)
        return found

    def get(self, name: str) -> bytes:
        with open(links.readable(self.url, name), "rb") as file:
            limits.check(os.fstat(file.fileno()).st_size, limits.FILE_BYTES, self.describe(name), "bytes")
            return file.read()

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        self._reader.read_into(self.url, name, offset, buffers)

    def in_memory(self, name: str) -> bool:
        try:
            with open(links.readable(self.url, name), "rb", buffering=0) as file:
                return is_cached(file.fileno(), 0, os.fstat(file.fileno()).st_size)
        except OSError:
            return False

    def put(self, name: str, data: bytes, *, exclusive: bool = False) -> None:
        path = links.writable(self.url, name)
        # Never in a folder further down, where no clean-up would look for it after a crash.
        temporary = self._path(f"{os.path.basename(name)}.{secrets.token_hex(4)}{TEMPORARY_SUFFIX}")
        _make_folder(os.path.dirname(path), adopt=True)
        try:
            with _naming(path), open(temporary, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            (_place_if_absent if exclusive else os.replace)(temporary, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary)
        _sync_folder(os.path.dirname(path))

    @contextlib.contextmanager
    def create(self, name: str, size: int) -> Iterator[Writer]:
        path = links.writable(self.url, name)
        _make_folder(os.path.dirname(path))
        with contextlib.suppress(FileNotFoundError):
            # Writing in place would cut another checkpoint's file short, or whatever a link leads to.
            if (found := os.lstat(path)).st_nlink > 1 or not stat.S_ISREG(found.st_mode):
                os.unlink(path)
        with _naming(path), open(path, "wb", buffering=0) as file:
            with stream_to(file.fileno(), size) as writer:
                yield writer
            os.fsync(file.fileno())
        _sync_folder(os.path.dirname(path))

    def clone(
        self, name: str, source: Storage, original: str, size: int, tag: str | None, on_progress: Callable[[], object]
    ) -> str | None:
        if not isinstance(source, LocalStorage):
            return super().clone(name, source, original, size, tag, on_progress)
        path = links.writable(self.url, name)
        _make_folder(os.path.dirname(path))
        if os.path.islink(linked := links.readable(source.url, original)):
            raise OSError(f"{linked} is a symbolic link")
        os.link(linked, path)
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size != size:
                raise OSError(f"{source.describe(original)} is no longer {size} bytes long")
            os.fsync(file.fileno())  # The count of links is the file's, not the folder's.
        _sync_folder(os.path.dirname(path))
        return None

    def delete(self, names: Iterable[str]) -> None:
        folders = set()
        for name in names:
            if links.behind_link(self.url, name):
                continue
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path(name))
                folders.add(os.path.dirname(self._path(name)))
        for folder in sorted(folders, reverse=True):
            while folder != self.url and _remove_if_empty(folder):
                folder = os.path.dirname(folder)
            with contextlib.suppress(FileNotFoundError):
                _sync_folder(folder)

    def is_link(self) -> bool:
        return os.path.islink(self.url)

    def prune(self) -> None:
        _remove_if_empty(self.url)

    def _path(self, name: str) -> str:
        return os.path.join(self.url, name)

    def _entries(self) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(self.url) as entries:
                # A link that leads nowhere, or in a circle, is neither a file nor a folder.
                return [entry for entry in entries if not entry.is_symlink() or os.path.exists(entry.path)]
        except FileNotFoundError:
            return []


class LinkedFile(LocalStorage):
    """The folder of a link that the caller named. That one link is followed wherever it leads."""

    def __init__(self, path: str) -> None:
        super().__init__(os.path.dirname(path))
        self._name = os.path.basename(path)
        self._target = os.path.split(os.path.realpath(path))

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        if name == self._name:
            LocalStorage(self._target[0]).read_into(self._target[1], offset, buffers)
        else:
            super().read_into(name, offset, buffers)


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    """Errors from a descriptor, such as a full disk, do not say which file they are about."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = path
        raise


def _place_if_absent(temporary: str, path: str) -> None:
    try:
        os.link(temporary, path)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        # A file system without hard links, such as a mounted bucket. Here two writers at one instant can both win.
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path) from None
        os.replace(temporary, path)


def _make_folder(path: str, adopt: bool = False) -> None:
    """Like `makedirs`, but a power loss cannot take the new folders away with the files in them.

    With `adopt`, nor the innermost one that was there already: its maker, a user or a killed job, may not have synced.
    """
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        _make_folder(parent, adopt)
        try:
            os.mkdir(path)
        except FileExistsError:
            if not os.path.isdir(path):
                raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path) from None
        _sync_folder(parent)
    elif adopt:
        with contextlib.suppress(OSError):  # The folder above need not be ours to read.
            _sync_folder(os.path.dirname(path))


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def _remove_if_empty(folder: str) -> bool:
    try:
        os.rmdir(folder)
    except OSError:
        return False
    return True
