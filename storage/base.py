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
    size: int
    modified: float
    """Seconds since the epoch, by the store's clock."""


class Writer(Protocol):
    def write(self, data: memoryview, /) -> object:
        """Append bytes. The caller may reuse `data` as soon as this returns."""


def lender(writer: Writer) -> Callable[[memoryview], object]:
    """`write` for bytes that stay as they are until the file is closed. A writer with a `lend` need not copy those."""
    return getattr(writer, "lend", writer.write)


class Storage(ABC):
    """A folder of files, named by relative paths with forward slashes. Safe to use from several threads.

    A file that is not there raises FileNotFoundError, and a read past its end EOFError. Any other failure is an
    OSError or a StorageError, and must not be taken to mean that data is absent or damaged.
    """

    url: str
    """The folder's name for messages and comparisons. It holds no credentials."""

    is_local = False
    """Whether `url` is a path that other programs on this host can open."""

    read_threads = 4
    """How many reads in flight keep the store busy."""
    read_bytes = 8 << 20
    """Up to which size neighbouring reads are merged."""
    write_threads = 8
    """How many small files are best written at a time. Each waits for a sync or a request of its own."""

    backup: Storage | None = None
    """Another copy of the same files, for bytes that fail their checksum here."""
    file_holders: Mapping[str, Sequence[int]] = {}
    """For a folder that is spread over hosts: by file name, the numbers of the readers that have it at hand."""

    @abstractmethod
    def child(self, name: str) -> Storage:
        """A folder inside this one, which need not exist."""

    @abstractmethod
    def folders(self) -> list[str]:
        """The folders directly inside this one, as they are now."""

    @abstractmethod
    def files(self) -> dict[str, FileInfo]:
        """The files directly inside this one, as they are now. A folder that does not exist has none."""

    @abstractmethod
    def get(self, name: str) -> bytes:
        """The whole of a small file."""

    @abstractmethod
    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fill the buffers, in order, with the bytes from `offset` on."""

    @abstractmethod
    def put(self, name: str, data: bytes, *, exclusive: bool = False) -> None:
        """Write a small file atomically and durably. If `exclusive`, raise FileExistsError rather than replace one."""

    @abstractmethod
    def create(self, name: str, size: int) -> AbstractContextManager[Writer]:
        """Write a file of `size` bytes as a stream. It is durable once the block ends without an exception."""

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None:
        """Durably delete those of the files that exist."""

    def sibling(self, name: str) -> Storage:
        """A folder beside this one. By default it is opened by its URL, without any options."""
        above = (os.path.realpath(self.url) if self.is_local else self.url).rpartition("/")[0]
        opened: Storage = lazy("ckpt.storage.registry:open_storage")(f"{above}/{name}")
        return opened

    def publish(self, name: str, data: bytes) -> None:
        """Write the file that commits a folder. It is `put`, but a retry must not undo a later commit."""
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
        """This folder for one of many writers. What it creates or clones may be durable only after `settle_names`."""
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
        return f"{self.url.rstrip('/')}/{name}"

    def walk(self) -> dict[str, FileInfo]:
        """The files at any depth, but for those behind a link to a folder."""
        found = self.files()
        for folder in self.folders():
            if not (child := self.child(folder)).is_link():
                found |= {f"{folder}/{name}": info for name, info in child.walk().items()}
        return found
