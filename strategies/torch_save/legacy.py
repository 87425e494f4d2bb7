"""The layout that `torch.save` wrote before torch 1.6, which many published weights still have.

It is five pickles in a row, and then each storage as a count of 8 bytes and its elements.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ckpt.core import limits
from ckpt.core.errors import CheckpointError
from ckpt.strategies.foreign import PlainFile
from ckpt.strategies.torch_save.pickle_scan import scan
from ckpt.strategies.torch_save.pickles import Allowed, Record, Unpickler, unpickling

MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
"""The number in the first pickle."""
_COUNT_BYTES = 8


@dataclass(frozen=True, eq=False)
class _Storage(Record):
    file: PlainFile
    nbytes: int
    key: str
    offsets: Mapping[str, int]
    """Those of all storages, which are known once the list that follows the main pickle has been read."""
    crc32 = 0

    @property
    def offset(self) -> int:
        return self.offsets[self.key]


def open_legacy(file: PlainFile, size: int, allowed: Allowed, allow_pickle: bool) -> Any:
    """Like `open_archive` with `defer_refusals`, for a whole file in this layout."""
    storages: dict[str, _Storage] = {}
    offsets: dict[str, int] = {}
    position = 0

    def persistent_load(pid: Any) -> Any:
        if pid[0] == "module":  # A module's class, with its source code.
            return pid[1]
        _, dtype, key, _, count, view = pid
        if view is not None:
            raise CheckpointError(f"{file.url} is from before torch 0.4. Load it with torch, and save it again.")
        if type(count) is not int or count < 0 or not isinstance(dtype, torch.dtype):
            raise ValueError("a storage has no size")
        return storages.setdefault(key, _Storage(file, count * dtype.itemsize, key, offsets)), dtype

    def next_pickle() -> Any:
        nonlocal position
        data = _pickle_at(file, position, size, allow_pickle)
        position += len(data)
        return Unpickler(data, file.url, allowed, allow_pickle, persistent_load, defer_refusals=True).load()

    with unpickling(file.url):
        _, _, system = next_pickle(), next_pickle(), next_pickle()
        if system["little_endian"] != (sys.byteorder == "little"):
            raise CheckpointError(f"{file.url} has another byte order than this machine. Save it again with torch.")
        tree, keys = next_pickle(), next_pickle()
        for key in keys:
            offsets[key] = position + _COUNT_BYTES
            position = offsets[key] + storages[key].nbytes
        if position > size or len(offsets) != len(storages):
            raise EOFError("it lacks some of its tensors' data")
    return tree


def _pickle_at(file: PlainFile, offset: int, size: int, is_trusted: bool) -> bytearray:
    """The bytes of the pickle at `offset`. Nothing gives its length, so ever more is read until its end shows."""
    most, length = min(size - offset, limits.FILE_BYTES), 1 << 16
    while True:
        data = bytearray(min(length, most))
        if data:
            file.read_into(offset, [memoryview(data)])
        try:
            return data[: scan(data, file.url, is_trusted)]
        except EOFError:
            if length >= most:
                raise
        length *= 4
