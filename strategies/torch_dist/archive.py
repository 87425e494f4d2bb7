"""The bytes that `torch.save` puts around a tensor's data, so that the data itself can be streamed.

`torch.save` needs the whole tensor in memory, and `zipfile` cannot tell an archive's size beforehand, which a store
must know. So the zip records are packed here, always as zip64: their size then depends on nothing but the names.
"""

from __future__ import annotations

import io
import math
import pickle
import struct
import zlib
from typing import Any

import torch

from ckpt.core.box import Shape
from ckpt.core.compat.dcp import tensor_reduction

_ZIP64_VERSION, _SEE_ZIP64 = 45, 0xFFFFFFFF
_CRC_FOLLOWS_DATA = 8
_JANUARY_1980 = 0x21
_DATA = b"archive/data/0"


class Frame:
    """An archive of one row-major tensor is `head`, the data, and `tail(crc32(data))`."""

    def __init__(self, dtype: torch.dtype, shape: Shape) -> None:
        self._nbytes = math.prod(shape) * dtype.itemsize
        records = {
            b"archive/data.pkl": _pickled(dtype, shape, self._nbytes),
            b"archive/byteorder": b"little",
            b"archive/version": b"3\n",
        }
        self.head = self._listing = b""
        for name, data in records.items():
            self._listing += _listed(name, len(data), zlib.crc32(data), len(self.head))
            self.head += _opening(name) + data + _closing(len(data), zlib.crc32(data))
        self._data_record, self._count = len(self.head), len(records) + 1
        self.head += _opening(_DATA)
        self.size = len(self.head) + self._nbytes + len(self.tail(0))

    def tail(self, crc: int) -> bytes:
        closing = _closing(self._nbytes, crc)
        listing = self._listing + _listed(_DATA, self._nbytes, crc, self._data_record)
        start, count, versions = len(self.head) + self._nbytes + len(closing), self._count, (_ZIP64_VERSION,) * 2
        end64 = struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, *versions, 0, 0, count, count, len(listing), start)
        locator = struct.pack("<4sIQI", b"PK\6\7", 0, start + len(listing), 1)
        end = struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, count, count, len(listing), _SEE_ZIP64, 0)
        return closing + listing + end64 + locator + end


def _description(name: bytes, crc: int, extra: bytes) -> bytes:
    fields = _ZIP64_VERSION, _CRC_FOLLOWS_DATA, 0, 0, _JANUARY_1980, crc, _SEE_ZIP64, _SEE_ZIP64, len(name), len(extra)
    return struct.pack("<5H3I2H", *fields)


def _opening(name: bytes) -> bytes:
    extra = struct.pack("<2H2Q", 1, 16, 0, 0)
    return b"PK\3\4" + _description(name, 0, extra) + name + extra


def _closing(size: int, crc: int) -> bytes:
    return struct.pack("<4sI2Q", b"PK\7\x08", crc, size, size)


def _listed(name: bytes, size: int, crc: int, offset: int) -> bytes:
    extra = struct.pack("<2H3Q", 1, 24, size, size, offset)
    place = struct.pack("<3H2I", 0, 0, 0, 0, _SEE_ZIP64)
    return struct.pack("<4sH", b"PK\1\2", _ZIP64_VERSION) + _description(name, crc, extra) + place + name + extra


def _pickled(dtype: torch.dtype, shape: Shape, nbytes: int) -> bytes:
    storage = object()
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))

    class Tensor:
        def __reduce__(self) -> Any:
            return tensor_reduction(storage, tuple(shape), strides, dtype)

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> object:
            return ("storage", torch.UntypedStorage, "0", "cpu", nbytes) if value is storage else None

    stream = io.BytesIO()
    Pickler(stream, protocol=2).dump(Tensor())
    return stream.getvalue()
