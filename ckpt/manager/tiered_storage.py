"""One checkpoint, read from this node's disk as far as that has it, and otherwise from the shared store."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn

from ckpt.storage.base import FileInfo, Storage

log = logging.getLogger("ckpt")


class TieredStorage(Storage):
    """A read-only view of both tiers. Data files carry their attempt's id, so one name means the same bytes in both.

    `backup` is None while the checkpoint has not been uploaded. `at_hand` are small files that came from other nodes.
    A step that was uploaded again has new names, which `local_name` turns back. Only rank 0, which plans, knows the
    `file_holders`.
    """

    def __init__(
        self,
        url: str,
        local: Storage,
        backup: Storage | None,
        at_hand: Mapping[str, bytes],
        file_holders: Mapping[str, Sequence[int]],
        local_name: Callable[[str], str] = str,
    ) -> None:
        self.url, self.backup, self.file_holders = url, backup, file_holders
        self._local, self._at_hand, self._local_name = local, at_hand, local_name
        self.read_threads = (backup or local).read_threads

    def get(self, name: str) -> bytes:
        if name in self._at_hand:
            return self._at_hand[name]
        return (self.backup or self._local).get(name)

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        if name in self._at_hand:
            for buffer in buffers:
                if offset + len(buffer) > len(self._at_hand[name]):
                    raise EOFError(name)
                buffer[:] = memoryview(self._at_hand[name])[offset : offset + len(buffer)]
                offset += len(buffer)
            return
        try:
            self._local.read_into(self._local_name(name), offset, buffers)
        except (OSError, EOFError) as error:
            if self.backup is None:
                raise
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

    def put(self, name: str, data: bytes, *, exclusive: bool = False) -> NoReturn:
        raise PermissionError(f"{self.url} is open for reading only")

    def create(self, name: str, size: int) -> NoReturn:
        self.put(name, b"")

    def delete(self, names: Iterable[str]) -> NoReturn:
        self.put("", b"")
