"""A rank's `.distcp` file, and the index beside it that holds a checksum for each of its blocks."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

import xxhash
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from ckpt.core import limits
from ckpt.core.box import Box
from ckpt.core.errors import CorruptCheckpointError
from ckpt.core.manifest import BLOCK_BYTES, StoredFile, checksum
from ckpt.core.shard import ShardedTensor
from ckpt.storage import Storage
from ckpt.storage.whole_files import missing_is_corrupt
from ckpt.strategies.data_file import Extent, shard_name
from ckpt.strategies.listed_files import listing_of, read_listed, write_listed
from ckpt.strategies.safetensors.blocks import blocks_of
from ckpt.strategies.torch_dist.archive import Frame

METADATA, FOLDER = ".metadata", "distcp"
VALUES = f"{FOLDER}/values.distcp"
INDEX_SUFFIX = ".blocks.json"


def data_name(rank: int) -> str:
    return f"{FOLDER}/__{rank}_0.distcp"


class Chunk(NamedTuple):
    """Where the archive of a shard lies in its rank's file."""

    key: str
    box: Box
    offset: int
    length: int


_PartBytes = Annotated[int, Field(ge=0, le=limits.BLOCK_BYTES)]


class _Archive(NamedTuple):
    head: _PartBytes
    nbytes: NonNegativeInt
    tail: _PartBytes
    head_checksum: str
    tail_checksum: str
    blocks: list[tuple[_PartBytes, str]]
    """The size and the checksum of each."""


class _Index(BaseModel):
    archives: dict[str, _Archive]
    """In the order of the file, which holds nothing else."""


def write_data(
    storage: Storage, attempt: str, rank: int, shards: Sequence[ShardedTensor]
) -> tuple[list[Chunk], StoredFile]:
    """Stream the shards, a block at a time, and return where they lie and the index."""
    frame_of = functools.cache(Frame)
    frames = [frame_of(shard.dtype, shard.box.shape) for shard in shards]
    chunks, archives, offset, stream = [], {}, 0, blocks_of(shards)
    with contextlib.closing(stream), storage.create(data_name(rank), sum(frame.size for frame in frames)) as file:
        for shard, frame in zip(shards, frames, strict=True):
            file.write(memoryview(frame.head))
            crc, blocks = 0, []
            for _ in shard.box.blocks(BLOCK_BYTES // shard.dtype.itemsize):
                data = next(stream)
                crc = zlib.crc32(data, crc)
                blocks.append((len(data), xxhash.xxh3_64_hexdigest(data)))
                file.write(data)
            tail = frame.tail(crc)
            file.write(memoryview(tail))
            archives[shard_name(shard.key, shard.box)] = _Archive(
                len(frame.head), shard.nbytes, len(tail), checksum(frame.head), checksum(tail), blocks
            )
            chunks.append(Chunk(shard.key, shard.box, offset, frame.size))
            offset += frame.size
    index = _Index.model_construct(archives=archives).model_dump_json().encode()
    return chunks, write_listed(storage, f"rank{rank}-{attempt}{INDEX_SUFFIX}", index, rank)


def write_whole(storage: Storage, name: str, data: bytes, rank: int) -> StoredFile:
    """Write a file that torch reads. It appears atomically, since torch would not notice that a part is missing."""
    storage.put(name, data)
    return listing_of(name, data, rank)


class DistcpFile:
    """A data file whose index has been read and verified. `on_start` is called when its first byte is read."""

    def __init__(self, storage: Storage, index: StoredFile, on_start: Callable[[], object]) -> None:
        self._storage, self._name, self._on_start = storage, data_name(index.rank), on_start
        self.url = storage.describe(self._name)
        text = read_listed(storage, index)
        try:
            archives = _Index.model_validate_json(text).archives
        except ValidationError:
            raise CorruptCheckpointError(f"{storage.describe(index.name)} is malformed.") from None
        self.extents: dict[str, Extent] = {}
        self._blocks: list[tuple[int, int, str, str]] = []
        self._heads: dict[int, tuple[int, str, str]] = {}
        self._tails: dict[int, tuple[int, str, str]] = {}
        offset = 0
        for name, archive in archives.items():
            key, offset = name.rpartition("@")[0], offset + archive.head
            self.extents[name] = Extent(offset, archive.nbytes, len(self._blocks), (archive.nbytes,), 1)
            self._heads[offset] = archive.head, archive.head_checksum, key
            for size, digest in archive.blocks:
                self._blocks.append((offset, size, digest, key))
                offset += size
            self._tails[offset] = archive.tail, archive.tail_checksum, key
            offset += archive.tail

    def extent(self, name: str, nbytes: int) -> Extent:
        if (extent := self.extents.get(name)) is None or extent.nbytes != nbytes:
            raise CorruptCheckpointError(f"{self.url} does not hold {name!r} as the manifest describes it.")
        return extent

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """The zip records next to the range come with the same request, and are checked here."""
        frames = self._heads.get(offset), self._tails.get(offset + sum(map(len, buffers)))
        head, tail = (memoryview(bytearray(frame[0] if frame else 0)) for frame in frames)
        with missing_is_corrupt(self._storage, self._name):
            self._storage.read_into(self._name, offset - len(head), [b for b in (head, *buffers, tail) if len(b)])
        for frame, data in zip(frames, (head, tail), strict=True):
            if frame:
                self._check(data, *frame[1:])
        if offset == len(head):
            self._on_start()

    def verify(self, block: int, offset: int, data: memoryview, key: str) -> None:
        self._check(data, self._blocks[block][2] if block < len(self._blocks) else "", key)

    def verify_all(self) -> None:
        buffer = memoryview(bytearray(max((size for _, size, _, _ in self._blocks), default=0)))
        for offset, size, digest, key in self._blocks:
            self.read_into(offset, [buffer[:size]])
            self._check(buffer[:size], digest, key)

    def _check(self, data: memoryview, digest: str, key: str) -> None:
        if xxhash.xxh3_64_hexdigest(data) != digest:
            raise CorruptCheckpointError(f"{self.url} fails its checksum in {key!r}.")
