"""A data file: valid safetensors, whose last tensor holds a checksum for each block of the others."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, zip_longest
from typing import Literal, NamedTuple

import xxhash

from ckpt.core import limits
from ckpt.core.box import Box, Shape
from ckpt.core.buffers import in_batches, page_buffer
from ckpt.core.dtypes import ITEMSIZE, SAFETENSORS_CODE
from ckpt.core.errors import CorruptCheckpointError
from ckpt.core.manifest import BLOCK_BYTES, StoredFile, checksum
from ckpt.storage import Storage
from ckpt.storage.base import lender
from ckpt.storage.whole_files import buffer_for, missing_is_corrupt

log = logging.getLogger("ckpt")

CHECKSUMS = "checksums"
_DIGEST_BYTES = 8
_ITEMSIZE_OF_CODE = {code: ITEMSIZE[name] for name, code in SAFETENSORS_CODE.items()}


class Entry(NamedTuple):
    """A tensor in a data file, as the header describes it."""

    name: str
    dtype: str
    shape: Shape


def shard_name(key: str, box: Box) -> str:
    return key + _suffix(box.offset)


@lru_cache(maxsize=1024)
def _suffix(offset: Shape) -> str:
    return f"@{','.join(map(str, offset))}"


def _block_count(shape: Sequence[int], itemsize: int, block_bytes: int) -> int:
    nbytes = math.prod(shape) * itemsize
    return min(nbytes, 1) if nbytes <= block_bytes else len(Box.whole(shape).blocks(block_bytes // itemsize))


def encode_header(header: Mapping[str, object]) -> bytes:
    """What precedes the data in a safetensors file, padded so that the data is aligned."""
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    return len(text).to_bytes(8, "little") + text


def file_head(entries: Sequence[Entry]) -> tuple[bytes, int, int]:
    """The head of a file of these entries, and the sizes of its data and of its checksums."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    size = count = 0
    for entry in entries:
        itemsize = ITEMSIZE[entry.dtype]
        code, shape = SAFETENSORS_CODE.get(entry.dtype), entry.shape
        start, size = size, size + math.prod(shape) * itemsize
        count += _block_count(shape, itemsize, BLOCK_BYTES)
        header[entry.name] = {
            "dtype": code or "U8",
            "shape": shape if code else (*shape, itemsize),
            "data_offsets": (start, size),
        }
    table_bytes = count * _DIGEST_BYTES
    header[CHECKSUMS] = {"dtype": "U8", "shape": (count, _DIGEST_BYTES), "data_offsets": (size, size + table_bytes)}
    return encode_header(header), size, table_bytes


def write_file(
    storage: Storage,
    name: str,
    role: Literal["tensors", "values"],
    rank: int,
    entries: Sequence[Entry],
    blocks: Iterable[memoryview],
    blobs: Mapping[str, bytes] = {},
    are_lasting: bool = False,
) -> StoredFile:
    """Write a data file as a stream, and return its entry for the manifest.

    `blocks` yields the entries' data in order, cut by `Box.blocks`. `blobs` follow them, as tensors of bytes. Blocks
    that `are_lasting` stay as they are until this returns, so the store may send them from where they lie.
    """
    entries = [*entries, *(Entry(label, "uint8", (len(data),)) for label, data in blobs.items())]
    cut = (memoryview(data)[i : i + BLOCK_BYTES] for data in blobs.values() for i in range(0, len(data), BLOCK_BYTES))
    head, data_bytes, table_bytes = file_head(entries)
    size = len(head) + data_bytes + table_bytes
    table = bytearray()
    with storage.create(name, size) as file:
        file.write(memoryview(head))
        write = lender(file) if are_lasting else file.write
        for block in chain(blocks, cut):
            table += xxhash.xxh3_64_digest(block)
            write(block)
        file.write(memoryview(table))
    value_bytes = sum(map(len, blobs.values())) if role == "tensors" else 0
    return StoredFile(name, role, rank, size, len(head), len(table), checksum(head + table), value_bytes)


def write_blobs(storage: Storage, attempt: str, rank: int, blobs: Mapping[str, bytes]) -> StoredFile:
    """A file of values alone, for a rank whose backend has not put them with its tensors."""
    return write_file(storage, f"rank{rank}-{attempt}.values.safetensors", "values", rank, (), (), blobs)


class Extent(NamedTuple):
    """Where an entry lies in its file."""

    offset: int
    nbytes: int
    first_block: int
    shape: Sequence[int]
    itemsize: int


class DataFile:
    """A data file whose index has been read and verified."""

    def __init__(self, storage: Storage, stored: StoredFile, block_bytes: int, index: bytes | None = None) -> None:
        """`index` is the file's head and tail, if they have come another way than from the storage."""
        self._storage, self._name, self._block_bytes = storage, stored.name, block_bytes
        self.url = storage.describe(stored.name)
        if stored.head + stored.tail > min(stored.size, limits.FILE_BYTES):
            raise CorruptCheckpointError(f"{self.url} has an index of an impossible size.")
        if index is None:
            head = buffer_for(storage, stored.name, 0, stored.head)
            table = buffer_for(storage, stored.name, stored.size - stored.tail, stored.tail)
        else:
            head, table = bytearray(index[: stored.head]), bytearray(index[stored.head :])
        parts = [(stored.size - stored.tail, memoryview(table)), (0, memoryview(head))]
        for offset, part in parts if index is None else ():
            self.read_into(offset, [part])
        self._check(lambda: checksum(bytes(head + table)) == stored.checksum, parts, "its index")
        self.head, self._table = head, bytes(table)
        self.extents: dict[str, Extent] = {}
        try:
            block = 0
            for name, entry in json.loads(head[8:]).items():
                if name not in ("__metadata__", CHECKSUMS):
                    (start, stop), itemsize = entry["data_offsets"], _ITEMSIZE_OF_CODE[entry["dtype"]]
                    nbytes = math.prod(limits.checked_shape(entry["shape"])) * itemsize
                    if type(start) is not int or not 0 <= start <= stop <= stored.size or stop - start != nbytes:
                        raise ValueError(name)
                    if nbytes > block_bytes * (len(table) // _DIGEST_BYTES - block):
                        raise ValueError(f"{name} has more blocks than there are checksums")
                    self.extents[name] = Extent(stored.head + start, nbytes, block, entry["shape"], itemsize)
                    block += _block_count(entry["shape"], itemsize, block_bytes)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise CorruptCheckpointError(f"{self.url} has a malformed header ({error!r}).") from None

    def extent(self, name: str, nbytes: int | None = None) -> Extent:
        extent = self.extents.get(name)
        if extent is None or nbytes not in (None, extent.nbytes):
            raise CorruptCheckpointError(f"{self.url} does not hold {name!r} as the manifest describes it.")
        return extent

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        with missing_is_corrupt(self._storage, self._name):
            self._storage.read_into(self._name, offset, buffers)

    def verify(self, block: int, offset: int, data: memoryview, key: str) -> None:
        expected = self._table[block * _DIGEST_BYTES : (block + 1) * _DIGEST_BYTES]
        if xxhash.xxh3_64_digest(data) != expected:
            self._check(lambda: xxhash.xxh3_64_digest(data) == expected, [(offset, data)], repr(key))

    def has_digests(self, name: str, digests: Iterable[bytes]) -> bool:
        """Whether these are the checksums of the entry's blocks. It stops at the first that is not."""
        _, _, first, shape, itemsize = self.extents[name]
        stop = first + _block_count(shape, itemsize, self._block_bytes)
        stored = map(self._digest, range(first, stop))
        return all(ours == theirs for ours, theirs in zip_longest(stored, digests))

    def read_whole(self, name: str) -> bytes:
        """Read and verify a one-dimensional entry of bytes."""
        extent = self.extent(name)
        data = memoryview(buffer_for(self._storage, self._name, extent.offset, extent.nbytes))
        self.read_into(extent.offset, [data])
        key = name.partition(":")[2] or name  # Without "value:" or "file:".
        for block, start in enumerate(range(0, extent.nbytes, self._block_bytes), extent.first_block):
            self.verify(block, extent.offset + start, data[start : start + self._block_bytes], key)
        return data.tobytes()

    def stream(self) -> Iterator[memoryview]:
        """The whole file, verified. Each part is valid until the next is asked for."""
        yield memoryview(self.head)
        buffer = memoryview(page_buffer(2 * self._block_bytes))
        for batch in in_batches(self._blocks(), lambda block: block[2], len(buffer)):
            self.read_into(batch[0][1], [filled := buffer[: sum(size for _, _, size, _ in batch)]])
            start = 0
            for number, offset, size, name in batch:
                self.verify(number, offset, filled[start : start + size], name)
                start += size
            yield filled
        yield memoryview(self._table)

    def checker(self) -> Callable[[memoryview], None]:
        """A function that verifies the data between head and tail, given to it in order, in pieces of any size."""
        blocks, digest, number, left, name = self._blocks(), xxhash.xxh3_64(), 0, 0, ""

        def check(data: memoryview) -> None:
            nonlocal number, left, name
            while len(data):
                if not left:
                    number, _, left, name = next(blocks)
                    digest.reset()
                digest.update(piece := data[:left])
                data, left = data[len(piece) :], left - len(piece)
                if not left and digest.digest() != self._digest(number):
                    raise CorruptCheckpointError(f"{self.url} has arrived from its node with damage in {name!r}.")

        return check

    def damaged_blocks(self) -> list[tuple[int, int]]:
        """The offset and the size of each block that fails its checksum."""
        buffer, found = memoryview(page_buffer(self._block_bytes)), []
        for number, offset, size, _ in self._blocks():
            self.read_into(offset, [buffer[:size]])
            if xxhash.xxh3_64_digest(buffer[:size]) != self._digest(number):
                found.append((offset, size))
        return found

    def _blocks(self) -> Iterator[tuple[int, int, int, str]]:
        """The number, the offset and the size of each block, and the name of its entry."""
        for name, (offset, _, first, shape, itemsize) in self.extents.items():
            for number, box in enumerate(Box.whole(shape).blocks(self._block_bytes // itemsize), first):
                yield number, offset, (size := box.numel * itemsize), name
                offset += size

    def _digest(self, block: int) -> bytes:
        return self._table[block * _DIGEST_BYTES : (block + 1) * _DIGEST_BYTES]

    def _check(self, intact: Callable[[], bool], parts: Sequence[tuple[int, memoryview]], what: str) -> None:
        """Raise unless `intact()` holds, if need be after `parts` have been fetched again from the backup."""
        if not intact() and (backup := self._storage.backup) is not None:
            log.warning("The local copy of %s fails its checksum in %s. Fetching that part.", self.url, what)
            with missing_is_corrupt(backup, self._name):
                for offset, part in parts:
                    backup.read_into(self._name, offset, [part])
        if not intact():
            raise CorruptCheckpointError(f"{self.url} fails its checksum in {what}.")
