"""The interface that every store implements."""

from __future__ import annotations

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from ckpt.core.extras import lazy
from ckpt.storage.parallel import in_parallel

TEMPORARY_SUFFIX = ".ckpt-tmp"
"""Ends the name of a file that a store has not yet renamed into place. A clean-up deletes old ones."""


class FileInfo(NamedTuple):
    """What a store's listing says about one file.

    Attributes:
        size: The file's size in bytes.
        modified: When the file was last written, in seconds since the epoch, by the store's clock.
    """

    size: int
    modified: float


class Writer(Protocol):
    """A file that is being written as a stream. `Storage.create` yields one."""

    def write(self, data: memoryview, /) -> object:
        """Append bytes to the file. The caller may reuse `data` as soon as this returns."""


def lender(writer: Writer) -> Callable[[memoryview], object]:
    """The writer's method for bytes that stay unchanged until the file is closed.

    That is `lend`, which need not copy the bytes, if the writer has it, and otherwise `write`.
    """
    return getattr(writer, "lend", writer.write)


class Storage(ABC):
    """One folder of a store, such as a directory on a disk or a prefix in a bucket.

    Every call that takes a path takes a `Storage` too. To add a store, subclass this, set `url` and implement the
    abstract methods. Files are named by relative paths with forward slashes. ckpt calls a store from several threads
    at once.

    Only a file that is known to be absent may raise `FileNotFoundError`, and only a read past a file's end `EOFError`,
    because ckpt takes those two for damage. Any other failure, such as an outage, must be another `OSError` or a
    `CheckpointError`.

    Attributes:
        url: The folder's name for messages and comparisons. It must hold no credentials.
    """

    url: str

    is_local = False
    """Whether `url` is a path that other programs on this host can open."""

    read_threads = 4
    """How many reads in flight keep the store busy."""
    read_bytes = 8 << 20
    """Up to which size neighbouring reads are merged."""
    small_writes = 8
    """How many small files are best written at a time. Each waits for a sync or a request of its own."""

    backup: Storage | None = None
    """Another copy of the same files, for bytes that fail their checksum here."""
    file_holders: Mapping[str, Sequence[int]] = {}
    """For a folder that is spread over hosts: by file name, the numbers of the readers that have it at hand."""

    @abstractmethod
    def child(self, name: str) -> Storage:
        """The folder `name` inside this one. It need not exist, and this call does not create it."""

    @abstractmethod
    def folders(self) -> list[str]:
        """The sorted names of the folders directly inside this one. The listing must not come from a cache."""

    @abstractmethod
    def files(self) -> dict[str, FileInfo]:
        """The files directly inside this folder, by name. The listing must not come from a cache.

        A folder that does not exist has no files, which is not an error.
        """

    @abstractmethod
    def get(self, name: str) -> bytes:
        """Read the whole of a small file, such as a manifest.

        Raises:
            FileNotFoundError: If there is no such file.
        """

    @abstractmethod
    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        """Read a range of a file into the caller's memory.

        Args:
            name: The file.
            offset: The position in the file of the first byte to read.
            buffers: Each is filled completely, in order, with consecutive bytes of the file.

        Raises:
            FileNotFoundError: If there is no such file.
            EOFError: If the file ends before the buffers are full.
        """

    @abstractmethod
    def put(self, name: str, data: bytes, *, exclusive: bool = False) -> None:
        """Write a small file, so that a reader sees all of it or none. It is durable when this returns.

        Args:
            name: The file. Any folders that it needs are created.
            data: The file's whole content.
            exclusive: Create the file only if it does not exist. Of two writers at once, only one may succeed.

        Raises:
            FileExistsError: If `exclusive` is set and the file exists.
        """

    @abstractmethod
    def create(self, name: str, size: int) -> AbstractContextManager[Writer]:
        """Write a large file as a stream.

        Args:
            name: The file. Any folders that it needs are created.
            size: Exactly how many bytes will be written.

        Returns:
            A context manager that yields a `Writer`. The file is durable once the block ends without an exception.
        """

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """Delete these files durably. A file that does not exist is passed over."""

    def sibling(self, name: str) -> Storage:
        """A folder beside this one. By default it is opened by its URL, without any options."""
        above = (os.path.realpath(self.url) if self.is_local else self.url).rpartition("/")[0]
        opened: Storage = lazy("ckpt.storage.registry:open_storage")(f"{above}/{name}")
        return opened

    def publish(self, name: str, data: bytes) -> None:
        """Write the manifest, which commits the folder. By default this calls `put`.

        Override it in a store that repeats failed requests: a repeated write must not replace a manifest that another
        job has written since the first try.
        """
        self.put(name, data)

    def skim(self, detailed: Collection[str] = ()) -> Mapping[str, FileInfo | None]:
        """Like `files`, but a store on which sizes and times cost extra gives them only for those in `detailed`."""
        return self.files()

    def names_below(self, folders: Iterable[str]) -> list[str]:
        """The files at any depth in these folders, named from this one, but for those behind a link to a folder."""

        def names_in(folder: str) -> list[str]:
            return [] if (child := self.child(folder)).is_link() else [f"{folder}/{name}" for name in child.walk()]

        return [name for names in in_parallel(names_in, folders, self.read_threads) for name in names]

    def put_empty(self, name: str) -> None:
        """Make an empty file under a new name. It need not be durable, and raises if a commit could not work here."""
        self.put(name, b"")

    def deferring_names(self) -> Storage:
        """A view of this folder for one of many writers, which leaves syncing the folders to `settle_names`.

        The names of the files that the view creates or clones may be durable only after that call.
        """
        return self

    def settle_names(self) -> None:  # noqa: B027
        """Make durable what any process has written through `deferring_names`."""

    def clone(
        self, name: str, source: Storage, original: str, size: int, tag: str | None, on_progress: Callable[[], object]
    ) -> str | None:
        """Durably give `name` the `size` bytes of a file in `source` without sending them, or raise OSError.

        Either file outlives the other. A store that can tell when a file's bytes change returns a tag for the clone.
        Given such a `tag`, it clones the original only if that still has it.
        """
        raise OSError(errno.ENOTSUP, f"{self.url} cannot link or copy a file from {source.url}")

    def in_memory(self, name: str) -> bool:
        """Whether reading the file would be no more than a copy from this host's memory."""
        return False

    def is_link(self) -> bool:
        """Whether the folder is a symbolic link to one that lies elsewhere."""
        return False

    def prune(self) -> None:  # noqa: B027
        """Remove the folder itself if it is empty, on stores that have real folders."""

    def abort_uploads(self, is_dead: Callable[[str], bool]) -> None:  # noqa: B027
        """Free the unfinished streams, at any depth, whose names `is_dead` picks, on stores that do not list them."""

    def identity(self) -> str:
        """The folder's URL, in the one spelling that all its names share."""
        return os.path.realpath(self.url) if self.is_local else self.url

    def describe(self, name: str) -> str:
        """The full path or URL of a file in this folder, for messages."""
        return f"{self.url.rstrip('/')}/{name}"

    def walk(self) -> dict[str, FileInfo]:
        """The files at any depth, but for those behind a link to a folder."""
        found = self.files()
        for folder in self.folders():
            if not (child := self.child(folder)).is_link():
                found |= {f"{folder}/{name}": info for name, info in child.walk().items()}
        return found
