"""A folder on any file system that fsspec knows."""

from __future__ import annotations

import contextlib
import copy
import errno
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

import fsspec
import fsspec.asyn
from fsspec.implementations.arrow import ArrowFSWrapper

from ckpt.core.buffers import copy_bytes
from ckpt.core.errors import CheckpointError, StorageError
from ckpt.storage.base import TEMPORARY_SUFFIX, FileInfo, Storage, Writer
from ckpt.storage.chunks import ChunkWriter
from ckpt.storage.credentials import login_in, public_url, redacted
from ckpt.storage.parallel import THREADS, in_parallel

_CHUNK_BYTES = 8 << 20
# Where a file appears whole or not at all, and a rename would be a copy.
_ATOMIC_WRITES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss", "oci", "memory"}
_FLAG, _FLAG_LIFETIME = f".lock{TEMPORARY_SUFFIX}", 60.0
_TESTED = {"local", "memory"}
_PROBE = bytes(range(64))
_TIME_FIELDS = ("mtime", "LastModified", "last_modified", "updated", "modification_time", "created")


class FsspecStorage(Storage):
    """A store whose retries, deadlines and durability are the file system's own."""

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        self.url = public_url(url).rstrip("/") if not url.endswith("://") else url
        self._location, self._options, self._folder = url, dict(options), ""
        self._opened: dict[int, tuple[Any, str]] = {}  # By process, and shared with the folders inside.
        protocols = [link.partition("://")[0] for link in url.split("::") if "://" in link]
        self._atomic_writes = protocols[-1] in _ATOMIC_WRITES
        self._proven = {"ranges"} if _TESTED.issuperset(protocols) else set()  # Shared with the folders inside too.
        for protocol in protocols:
            try:
                if fsspec.get_filesystem_class(protocol).async_impl:
                    fsspec.asyn.get_loop()  # Its thread starts now, since a save that is pending at exit may not.
            except (ValueError, ImportError) as error:
                raise CheckpointError(f"There is no store for {protocol}:// URLs: {error}") from None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": {}}

    def child(self, name: str) -> FsspecStorage:
        child = copy.copy(self)
        child.url, child._folder, child._opened = self.describe(name), f"{self._folder}/{name}", self._opened
        return child

    def sibling(self, name: str) -> FsspecStorage:
        first, chained, rest = self._location.partition("::")
        above = f"{first.rstrip('/')}{self._folder}".rpartition("/")[0]
        return type(self)(f"{above}/{name}{chained}{rest}", self._options, 0.0)

    def folders(self) -> list[str]:
        return sorted(name for name, entry in self._entries().items() if entry["type"] == "directory")

    def files(self) -> dict[str, FileInfo]:
        found = {}
        for name, entry in self._entries().items():
            if entry["type"] != "directory":
                with contextlib.suppress(FileNotFoundError), self._at(name) as (fs, path):
                    stamp = next((entry[field] for field in _TIME_FIELDS if entry.get(field)), None)
                    found[name] = FileInfo(int(entry["size"]), _seconds(stamp or fs.modified(path)))
        return found

    def get(self, name: str) -> bytes:
        with self._at(name) as (fs, path):
            fs.invalidate_cache()
            return bytes(fs.cat_file(path))

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        size = sum(map(len, buffers))
        with self._at(name) as (fs, path):
            data = memoryview(self._fetch(fs, path, offset, size) if size else b"")
            if len(data) != size:
                if fs.size(path) < offset + size:
                    raise EOFError(f"{self.describe(name)} ends before byte {offset + size}")
                raise OSError(f"{len(data)} bytes arrived in place of {size}")
        for buffer in buffers:
            copy_bytes(buffer, data[: len(buffer)])
            data = data[len(buffer) :]

    def put(self, name: str, data: bytes, *, exclusive: bool = False) -> None:
        with self._at(name) as (fs, path):
            self._make_parent(fs, path)
            if self._atomic_writes:
                self._create_object(fs, path, data) if exclusive else fs.pipe_file(path, data)
                return
            if exclusive:  # The generic `pipe_file` looks first and writes afterwards, so that two can win.
                with contextlib.suppress(NotImplementedError, ValueError), fs.open(path, "xb") as file:
                    file.write(data)
                    return
                with _alone_at(fs, path):  # The file system lacks that mode.
                    if fs.exists(path):
                        raise FileExistsError(path)
                    _replace(fs, path, data)
                return
            _replace(fs, path, data)

    def put_empty(self, name: str) -> None:
        if not self._proven:
            self._try_ranges()
            self._proven.add("ranges")
        super().put_empty(name)

    @contextlib.contextmanager
    def create(self, name: str, size: int) -> Iterator[Writer]:
        def send(_: int, chunk: memoryview) -> None:
            with self._at(name):
                file.write(bytes(chunk))

        with self._at(name) as (fs, path):
            self._make_parent(fs, path)
            file = self._open_stream(fs, path)
        try:
            with ChunkWriter(send, size, _CHUNK_BYTES, 0) as writer:
                yield writer
        except BaseException:
            # Closing first, since some file systems publish a file when it is collected.
            for undo in (file.close, lambda: fs.rm_file(path)):
                with contextlib.suppress(Exception):
                    undo()
            raise
        with self._at(name):
            file.close()

    def delete(self, names: Iterable[str]) -> None:
        def remove(name: str) -> None:
            with contextlib.suppress(FileNotFoundError), self._at(name) as (fs, path):
                fs.rm_file(path)  # Not `rm`, which takes brackets for a pattern.

        names, folders = list(names), set()
        # The client of an object store is made for many requests at once. Others may have a single connection.
        in_parallel(remove, names, THREADS if self._atomic_writes else self.read_threads)
        for name in names:
            while name := name.rpartition("/")[0]:
                folders.add(name)
        for folder in () if self._atomic_writes else sorted(folders, reverse=True):
            self.child(folder).prune()

    def prune(self) -> None:
        # On an object store there is nothing to remove, except a bucket.
        with contextlib.suppress(OSError, StorageError), self._at("") as (fs, path):
            if not self._atomic_writes and not self._entries():
                fs.rmdir(path)

    def _fetch(self, fs: Any, path: str, offset: int, size: int) -> bytes:
        # Given a start of 0, Arrow's file systems, such as HDFS, open a stream that cannot seek, and then seek.
        seeking = {"seekable": True} if isinstance(fs, ArrowFSWrapper) else {}
        data: bytes = fs.cat_file(path, start=offset, end=offset + size, **seeking)
        return data

    def _create_object(self, fs: Any, path: str, data: bytes) -> None:
        fs.pipe_file(path, data, mode="create")

    def _open_stream(self, fs: Any, path: str) -> Any:
        return fs.open(path, "wb")

    def _try_ranges(self) -> None:
        """Raise unless ranges of a streamed file can be read back. A load needs that, and a save does not."""
        name, problem = f"ranges.{secrets.token_hex(4)}{TEMPORARY_SUFFIX}", None
        with self.create(name, len(_PROBE)) as writer:
            writer.write(memoryview(_PROBE))
        try:
            for start, stop in ((0, 8), (24, 40), (56, 64)):
                self.read_into(name, start, [memoryview(found := bytearray(stop - start))])
                problem = problem if found == _PROBE[start:stop] else "Other bytes came back than were written."
        except (OSError, EOFError, StorageError) as error:
            problem = str(error)
        finally:
            self.delete([name])
        if problem:
            raise StorageError(
                f"{self.url} does not give back a range of a file that was just written, so a checkpoint there could "
                f"not be loaded, and none was saved. Use another store, such as the service's S3 endpoint. {problem}"
            )

    def _make_parent(self, fs: Any, path: str) -> None:
        if not self._atomic_writes:  # There it would create a misspelt bucket.
            fs.makedirs(path.rpartition("/")[0], exist_ok=True)

    def _entries(self) -> dict[str, dict[str, Any]]:
        with self._at("") as (fs, path):
            fs.invalidate_cache()
            try:
                entries = fs.ls(path, detail=True)
            except FileNotFoundError:
                # Object stores say the same of a missing bucket as of an empty prefix.
                bucket = path.partition("/")[0]
                if self._atomic_writes and bucket and not fs.exists(bucket):
                    raise OSError(f"the bucket {bucket!r} does not exist or cannot be reached") from None
                return {}
        inside = (entry for entry in entries if entry["name"].strip("/") != path.strip("/"))
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry for entry in inside}

    @contextlib.contextmanager
    def _at(self, name: str) -> Iterator[tuple[Any, str]]:
        """The file system and a file's path on it. Whatever it raises becomes one of the interface's errors."""
        opened = self._opened.get(os.getpid())
        try:
            opened = opened or self._opened.setdefault(os.getpid(), fsspec.url_to_fs(self._location, **self._options))
            yield opened[0], f"{opened[1].rstrip('/')}{self._folder}/{name}".rstrip("/") or "/"
        except (EOFError, CheckpointError):
            raise
        except Exception as error:
            # A missing key file or a failed request is not a missing file, though some file systems call it that.
            if opened and isinstance(error, FileNotFoundError) and not _is_outage(error.__cause__):
                raise FileNotFoundError(errno.ENOENT, "No such file", self.describe(name)) from None
            if opened and isinstance(error, FileExistsError):
                raise FileExistsError(errno.EEXIST, "File exists", self.describe(name)) from None
            password = (login_in(self._location) or ("", ""))[1]
            cause = redacted(f"{type(error).__name__} ({error})", {"password": password, "options": self._options})
            raise StorageError(
                f"A request for {self.describe(name)} failed: {cause}. Check the URL and storage_options."
            ) from None


@contextlib.contextmanager
def _alone_at(fs: Any, path: str) -> Iterator[None]:
    """A lock of files alone: whoever finds no other flag after raising its own has it. A dead job's flag lapses."""
    folder, _, name = path.rpartition("/")
    flag, first_seen = f"{name}.{secrets.token_hex(4)}{_FLAG}", dict[str, float]()
    while True:
        fs.pipe_file(f"{folder}/{flag}", b"")
        try:
            fs.invalidate_cache()
            listed = {entry.rpartition("/")[2] for entry in fs.ls(folder, detail=False)} - {flag}
            rivals, now = [n for n in listed if n.startswith(f"{name}.") and n.endswith(_FLAG)], time.monotonic()
            if all(now - first_seen.setdefault(rival, now) > _FLAG_LIFETIME for rival in rivals):
                for rival in rivals:
                    with contextlib.suppress(FileNotFoundError):
                        fs.rm_file(f"{folder}/{rival}")
                yield
                return
        finally:
            fs.rm_file(f"{folder}/{flag}")
        flag = f"{name}.{secrets.token_hex(4)}{_FLAG}"
        time.sleep(secrets.randbelow(200) / 1000)


def _replace(fs: Any, path: str, data: bytes) -> None:
    temporary = f"{path}.{secrets.token_hex(4)}{TEMPORARY_SUFFIX}"
    try:
        fs.pipe_file(temporary, data)
        _rename(fs, temporary, path)
    except BaseException:
        with contextlib.suppress(Exception):
            fs.rm_file(temporary)
        raise


def _rename(fs: Any, source: str, target: str) -> None:
    """Where `mv` is fsspec's generic one, it takes brackets for a pattern, so its two steps are taken here."""
    if type(fs).mv is not fsspec.AbstractFileSystem.mv:
        fs.mv(source, target)
    else:
        fs.cp_file(source, target)
        fs.rm_file(source)


def _is_outage(cause: BaseException | None) -> bool:
    unreachable = isinstance(cause, ConnectionError | TimeoutError) or hasattr(cause, "os_error")
    return unreachable or getattr(cause, "status", 404) != 404


def _seconds(stamp: datetime | str | float) -> float:
    stamp = datetime.fromisoformat(stamp) if isinstance(stamp, str) else stamp
    return stamp.timestamp() if isinstance(stamp, datetime) else float(stamp)
