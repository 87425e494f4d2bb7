"""One checkpoint, read from this node's disk as far as that has it, and otherwise from the shared store."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, NoReturn

from ckpt.storage.base import FileInfo, Storage

log = logging.getLogger("ckpt")


class Excerpt(NamedTuple):
    """The first bytes of a file, and those from `start` to its end."""

    head: bytes
    start: int
    rest: bytes

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> bool:
        """Fill the buffers, and return True, if it has those bytes."""
        data, offset = (self.head, offset) if offset < self.start else (self.rest, offset - self.start)
        if offset + sum(map(len, buffers)) > len(data):
            return False
        for buffer in buffers:
            buffer[:] = memoryview(data)[offset : offset + len(buffer)]
            offset += len(buffer)
        return True


class TieredStorage(Storage):
    """A read-only view of both tiers. Data files carry their attempt's id, so one name means the same bytes in both.

    `backup` is None while the checkpoint has not been uploaded, and `elsewhere` then gives what other nodes show of
    their files. `at_hand` are small files that stand in for the folder's, each as its bytes or a function that fetches
    them. A step that was uploaded again has new names, which `local_name` turns back. Only rank 0, which plans, knows
    the `file_holders`.
    """

    def __init__(
        self,
        url: str,
        local: Storage,
        backup: Storage | None,
        at_hand: Mapping[str, bytes | Callable[[], bytes]],
        file_holders: Mapping[str, Sequence[int]],
        local_name: Callable[[str], str] = str,
        elsewhere: Callable[[str], Excerpt | None] = lambda name: None,
    ) -> None:
        self.url, self.backup, self.file_holders = url, backup, file_holders
        self._local, self._at_hand, self._local_name, self._elsewhere = local, at_hand, local_name, elsewhere
        slowest = backup or local
        self.read_threads, self.read_bytes = slowest.read_threads, slowest.read_bytes

    def get(self, name: str) -> bytes:
        if (data := self._at_hand.get(name)) is not None:
            return data() if callable(data) else data
        try:
            return (self.backup or self._local).get(name)
        except OSError:
            if (excerpt := self._elsewhere(name)) is None or excerpt.start != len(excerpt.head):
                raise
            return excerpt.head + excerpt.rest

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        try:
            self._local.read_into(self._local_name(name), offset, buffers)
        except (OSError, EOFError) as error:
            if self.backup is None:
                if (excerpt := self._elsewhere(name)) is None or not excerpt.read_into(offset, buffers):
                    raise
                return
            if not isinstance(error, FileNotFoundError):
                log.warning("Fetching a part of %s, since the local copy fails: %s", self.backup.describe(name), error)
            self.backup.read_into(name, offset, buffers)

    def describe(self, name: str) -> str:
        return (self.backup or self._local).describe(name)

    def files(self) -> dict[str, FileInfo]:
        return self._local.files() | (self.backup.files() if self.backup else {})

    def folders(self) -> list[str]:
        return (self.backup or self._local).folders()

    def child(self, name: str) -> Storage:
        return (self.backup or self._local).child(name)

    def sibling(self, name: str) -> Storage:
        return (self.backup or self._local).sibling(name)

    def put(self, name: str, data: bytes, *, exclusive: bool = False) -> NoReturn:
        raise PermissionError(f"{self.url} is open for reading only")

    def create(self, name: str, size: int) -> NoReturn:
        self.put(name, b"")

    def delete(self, names: Iterable[str]) -> NoReturn:
        self.put("", b"")
