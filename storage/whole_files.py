"""Reads of the files that a manifest lists, and checksums for those that have no index of their own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import xxhash

from ckpt.core import limits
from ckpt.core.errors import CorruptCheckpointError
from ckpt.core.manifest import StoredFile
from ckpt.storage.base import Storage

_READ_BYTES = 16 << 20


@contextlib.contextmanager
def missing_is_corrupt(storage: Storage, name: str) -> Iterator[None]:
    """Report a missing or short file as damage. It goes around a read of a file that a manifest lists."""
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise CorruptCheckpointError(f"{storage.describe(name)} is missing.") from None
    except EOFError:
        raise CorruptCheckpointError(f"{storage.describe(name)} is cut short.") from None


def buffer_for(storage: Storage, name: str, offset: int, size: int) -> bytearray:
    """Memory for a range whose size a checkpoint states. A large one must first show that its last byte is there."""
    if size > limits.UNBACKED_BYTES:
        with missing_is_corrupt(storage, name):
            storage.read_into(name, offset + size - 1, [memoryview(bytearray(1))])
    return bytearray(size)


def describe_whole_file(storage: Storage, name: str, size: int, rank: int) -> StoredFile:
    digest, buffer = xxhash.xxh3_64(), memoryview(bytearray(min(size, _READ_BYTES)))
    for offset in range(0, size, _READ_BYTES):
        storage.read_into(name, offset, [buffer[: size - offset]])
        digest.update(buffer[: size - offset])
    return StoredFile(name, "other", rank, size, size, 0, digest.hexdigest())


def check_whole_file(storage: Storage, file: StoredFile) -> None:
    with missing_is_corrupt(storage, file.name):
        intact = describe_whole_file(storage, file.name, file.size, file.rank).checksum == file.checksum
        with contextlib.suppress(EOFError):
            storage.read_into(file.name, file.size, [memoryview(bytearray(1))])
            intact = False  # It has grown.
    if not intact:
        raise CorruptCheckpointError(f"{storage.describe(file.name)} fails its checksum.")


committed = missing_is_corrupt
"""The name under which backends outside ckpt import it."""
