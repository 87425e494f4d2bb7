"""The index in each rank's file of a version, which says how each block comes about."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import NamedTuple

from pydantic import TypeAdapter

from ckpt.core import limits
from ckpt.core.errors import CorruptCheckpointError
from ckpt.core.manifest import Size
from ckpt.strategies.data_file import DataFile

BACKEND = "delta"
INDEX, PATCHES = "index", "patches"
"""The keys of a file's last two entries. Those of weights begin with "model."."""


class Record(NamedTuple):
    """One block in one version. Offsets count from the end of the file's header."""

    base: str | None
    """The block's checksum in the version before, if this one builds on that."""
    result: str
    whole: Size | None = None
    """Where the block lies, if it is stored."""
    patch: tuple[Size, Size, str] | None = None
    """The offset, the size and the checksum of the patch from `base` to `result`."""


_RECORDS = TypeAdapter(dict[str, Record])


def pack_index(records: Mapping[str, Record]) -> bytes:
    return zlib.compress(_RECORDS.dump_json(dict(records)))


def read_index(file: DataFile) -> dict[str, Record]:
    """The records of a file's blocks, each under the block's `shard_name`."""
    try:
        return _RECORDS.validate_json(zlib.decompressobj().decompress(file.read_whole(f"{INDEX}@0"), limits.FILE_BYTES))
    except (zlib.error, ValueError):
        raise CorruptCheckpointError(f"{file.url} has a malformed index.") from None
