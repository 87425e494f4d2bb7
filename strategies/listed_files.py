"""Writes and reads the small files that one checksum covers whole, such as indexes and the placements."""

from __future__ import annotations

from typing import Literal

from ckpt.core.errors import CorruptCheckpointError
from ckpt.core.manifest import StoredFile, checksum
from ckpt.storage import Storage
from ckpt.storage.base import lender
from ckpt.storage.whole_files import missing_is_corrupt


def listing_of(
    name: str, data: bytes | memoryview, rank: int, role: Literal["placements", "other"] = "other"
) -> StoredFile:
    """The manifest's entry for a file with this content."""
    return StoredFile(name, role, rank, len(data), len(data), 0, checksum(data))


def write_listed(storage: Storage, name: str, data: bytes | memoryview, rank: int) -> StoredFile:
    """Write the file and return its entry. Unlike `put`, this leaves the sync of the folder to the commit."""
    with storage.create(name, len(data)) as file:
        lender(file)(memoryview(data))
    return listing_of(name, data, rank)


def read_listed(storage: Storage, file: StoredFile) -> bytes:
    """The file's content, verified."""
    with missing_is_corrupt(storage, file.name):
        data = storage.get(file.name)
    if checksum(data) != file.checksum:
        raise CorruptCheckpointError(f"{storage.describe(file.name)} fails its checksum.")
    return data
