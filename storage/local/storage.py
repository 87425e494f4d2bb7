"""A folder on a local or network file system."""

from __future__ import annotations

import contextlib
import copy
import errno
import os
import secrets
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial

from ckpt.core import limits
from ckpt.storage.base import TEMPORARY_SUFFIX, FileInfo, Storage, Writer
from ckpt.storage.chunks import ChunkWriter
from ckpt.storage.local import direct_io, links, lookups, mounts, renames
from ckpt.storage.local.options import LocalOptions
from ckpt.storage.local.page_cache import is_cached
from ckpt.storage.local.reads import RangeReader
from ckpt.storage.parallel import in_parallel


class LocalStorage(Storage):
    """A directory. It syncs what it writes, and allows for the stale caches of an NFS client."""

    is_local = True
    read_threads = 6  # A thread spends a third of its time copying and hashing, with no read in flight.

    def __init__(self, path: str | os.PathLike[str], options: Mapping[str, object] | None = None) -> None:
        path = os.path.expanduser(path)
        # After a link, ".." is the parent of its target, which the text of the path does not say.
        self.url = os.path.realpath(path) if os.pardir in path.split(os.sep) else os.path.abspath(path)
        self._options, self._defers_names = LocalOptions.checked(options), False
        self._reader = RangeReader(self._options.direct_io is not False)

    def child(self, name: str) -> LocalStorage:
        return LocalStorage(self._path(name), self._options._asdict())

    def folders(self) -> list[str]:
        return sorted(entry.name for entry in lookups.entries(self.url) if entry.is_dir())

    def files(self) -> dict[str, FileInfo]:
        return lookups.details(self.url, self._names())

    def skim(self, detailed: Collection[str] = ()) -> Mapping[str, FileInfo | None]:
        names = self._names()
        plain: dict[str, FileInfo | None] = {name: None for name in names if name not in detailed}
        return plain | lookups.details(self.url, [name for name in names if name in detailed])

    def names_below(self, folders: Iterable[str]) -> list[str]:
        return lookups.names_below(self.url, folders)

    def walk(self) -> dict[str, FileInfo]:
        return lookups.details(self.url, self.names_below([""]))

    def get(self, name: str) -> bytes:
        def read() -> bytes:
            with open(links.readable(self.url, name), "rb") as file:
                limits.check(os.fstat(file.fileno()).st_size, limits.FILE_BYTES, self.describe(name), "bytes")
                return file.read()

        return lookups.afresh(self._path(name), read)

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        lookups.afresh(self._path(name), partial(self._reader.read_into, self.url, name, offset, buffers))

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
            (renames.place_if_absent if exclusive else renames.place)(temporary, path, data)
        finally:
            with contextlib.suppress(OSError):  # A mount may refuse this too, which must not hide the outcome.
                os.unlink(temporary)
        _sync_folder(os.path.dirname(path))

    def put_empty(self, name: str) -> None:
        if self._is_fuse:  # A save begins with this, so it learns at once if the mount cannot rename over a file.
            self.put(name, b"")
            self.put(name, b"")
            return
        path = links.writable(self.url, name)
        _make_folder(os.path.dirname(path))
        open(path, "xb").close()

    def deferring_names(self) -> LocalStorage:
        deferring = copy.copy(self)
        deferring._defers_names = True
        return deferring

    def settle_names(self) -> None:
        def sync(folder: str) -> None:
            with contextlib.suppress(FileNotFoundError, PermissionError):  # It is not one of the save's.
                _sync_folder(folder)

        in_parallel(sync, (entry.path for entry in lookups.entries(self.url) if entry.is_dir(follow_symlinks=False)))
        _sync_folder(self.url)

    @contextlib.contextmanager
    def create(self, name: str, size: int) -> Iterator[Writer]:
        with self._new_name(name) as path:
            with contextlib.suppress(FileNotFoundError):
                # Writing in place would cut another checkpoint's file short, or whatever a link leads to.
                if (found := os.lstat(path)).st_nlink > 1 or not stat.S_ISREG(found.st_mode):
                    os.unlink(path)
            with _naming(path), open(path, "wb", buffering=0) as file:
                with self._stream_to(file.fileno(), size) as writer:
                    yield writer
                os.fsync(file.fileno())

    def clone(
        self, name: str, source: Storage, original: str, size: int, tag: str | None, on_progress: Callable[[], object]
    ) -> str | None:
        if not isinstance(source, LocalStorage):
            return super().clone(name, source, original, size, tag, on_progress)
        with self._new_name(name) as path:
            if os.path.islink(linked := links.readable(source.url, original)):
                raise OSError(f"{linked} is a symbolic link")
            os.link(linked, path)
            with open(path, "rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_size != size:
                    raise OSError(f"{source.describe(original)} is no longer {size} bytes long")
                os.fsync(file.fileno())  # The count of links is the file's, not the folder's.
        return None

    def delete(self, names: Iterable[str]) -> None:
        def unlink(name: str) -> str | None:
            """Delete one file. Returns its folder if that has changed, or may be left empty."""
            if is_behind_link[folder := os.path.dirname(name)]:
                return None
            return folder if _unless_gone(os.unlink, self._path(name)) or folder else None

        def tidy(folder: str) -> str | None:
            """Remove a folder if it is empty, and otherwise sync it. Returns the parent of a removed folder."""
            if folder and _remove_if_empty(self._path(folder)):
                return os.path.dirname(folder)
            _unless_gone(_sync_folder, self._path(folder))
            return None

        names = list(names)
        one_of_each = {os.path.dirname(name): name for name in names}
        linked = in_parallel(partial(links.behind_link, self.url), one_of_each.values())
        is_behind_link = dict(zip(one_of_each, linked, strict=True))
        changed = {folder for folder in in_parallel(unlink, names) if folder is not None}
        while changed:  # The deepest first, so that each folder is removed or synced once.
            deepest = max(map(_depth, changed))
            level = {folder for folder in changed if _depth(folder) == deepest}
            changed = (changed - level) | {above for above in in_parallel(tidy, level) if above is not None}

    def is_link(self) -> bool:
        return os.path.islink(self.url)

    def prune(self) -> None:
        _remove_if_empty(self.url)

    def _path(self, name: str) -> str:
        return os.path.join(self.url, name)

    def _names(self) -> list[str]:
        return [entry.name for entry in lookups.entries(self.url) if entry.is_file()]

    @cached_property
    def _mount_type(self) -> str | None:
        return mounts.file_system_type(self.url)

    @property
    def _is_fuse(self) -> bool:
        return mounts.is_fuse(self._mount_type)

    def _stream_to(self, descriptor: int, size: int) -> ChunkWriter:
        is_direct, threads = self._options
        if size > direct_io.CHUNK_BYTES and self._options == LocalOptions() and self._mount_type == "tmpfs":
            return direct_io.stream_to_memory(descriptor, size)
        in_order = size <= direct_io.CHUNK_BYTES or self._is_fuse
        is_direct = not in_order if is_direct is None else is_direct
        return direct_io.stream_to(descriptor, size, is_direct, threads or (1 if in_order else direct_io.THREADS))

    @contextlib.contextmanager
    def _new_name(self, name: str) -> Iterator[str]:
        """The path of a file that the block makes. Its name is synced afterwards, unless `settle_names` will do so."""
        folder = os.path.dirname(path := links.writable(self.url, name))
        is_deferred = self._defers_names and _depth(name) <= 2
        _make_folder(folder, is_deferred=is_deferred and folder != self.url)
        yield path
        if not is_deferred:
            _sync_folder(folder)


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
    """Add the path to errors from a descriptor, such as a full disk, which do not name their file."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = path
        raise


def _depth(name: str) -> int:
    return name.count("/") + 1 if name else 0


def _unless_gone(call: Callable[[str], object], path: str) -> bool:
    """Make the call on the path, and return False if the path does not exist."""
    try:
        lookups.afresh(path, partial(call, path))
    except FileNotFoundError:
        return False
    return True


def _make_folder(path: str, adopt: bool = False, is_deferred: bool = False) -> None:
    """Like `makedirs`, but a power loss cannot take the new folders away with the files in them.

    With `adopt`, the name of the innermost existing folder is synced too, since a user or a killed job may have made
    it without a sync. With `is_deferred`, the name of the last folder is left for `settle_names` to sync.
    """
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        _make_folder(parent, adopt)
        try:
            os.mkdir(path)
        except FileExistsError:
            lookups.revalidate(parent)  # Another host has made it, since this one was told that it is not there.
            if os.path.lexists(path) and not os.path.isdir(path):
                raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path) from None
        if not is_deferred:
            _sync_folder(parent)
    elif adopt:
        with contextlib.suppress(OSError):  # The folder above need not be ours to read.
            _sync_folder(os.path.dirname(path))


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # Some mounts cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def _remove_if_empty(folder: str) -> bool:
    try:
        os.rmdir(folder)
    except OSError:
        return False
    return True
