"""Finds and verifies the chunks that wanted shards overlap. A chunk is a block: it is read and verified whole."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import xxhash
from pydantic import TypeAdapter, ValidationError

from ckpt.core import limits
from ckpt.core.box import Box
from ckpt.core.errors import CorruptCheckpointError
from ckpt.core.manifest import MANIFEST, Manifest, Size, StoredFile
from ckpt.core.memory import TORCH_DTYPE
from ckpt.core.shard import ShardedTensor
from ckpt.storage import Storage
from ckpt.storage.whole_files import buffer_for, check_whole_file, missing_is_corrupt
from ckpt.strategies.block_reads import BlockRead, read_blocks
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.listed_files import listing_of
from ckpt.strategies.zarr.compression import zstd
from ckpt.strategies.zarr.grid import Grid
from ckpt.strategies.zarr.metadata import METADATA, Array, serialize
from ckpt.strategies.zarr.save import index_name

log = logging.getLogger("ckpt")

_NODE_NAME = re.compile(r"[A-Za-z0-9_.~-]{1,255}")
_INDEX = TypeAdapter(dict[str, tuple[Size, str]])


class ZarrCheckpoint(Checkpoint):
    """The reader of the zarr backend, with or without compression."""

    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        super().__init__(storage, manifest)
        self._indexes: dict[int, dict[str, tuple[int, str]]] = {}
        self._chunks: dict[Grid, list[Box]] = {}

    @property
    def expansion(self) -> int:
        return limits.EXPANSION if any(array.zstd_level is not None for array in self._group[0].values()) else 1

    def blocks(self, key: str) -> Sequence[Box] | None:
        if key not in self.manifest.tensors:
            return None
        grid = self._array(key).grid
        if grid not in self._chunks:
            self._chunks[grid] = [grid.clip(chunk) for chunk in grid.chunks()]
        return self._chunks[grid]

    def read(self, shards: Sequence[ShardedTensor]) -> None:
        wanted: dict[tuple[Array, Box], list[ShardedTensor]] = {}
        for shard in shards:
            self.check_wanted(shard)
            shard.init_data()
            array = self._array(shard.key)
            for chunk in array.grid.chunks(shard.box):
                wanted.setdefault((array, chunk), []).append(shard)
        reads = []
        for ((array, chunk), targets), file in zip(wanted.items(), self._chunk_files(wanted), strict=True):
            dtype = TORCH_DTYPE[array.dtype]
            source = _ChunkFile(self.storage, file, array)
            reads.append(BlockRead(source, 0, chunk.numel * dtype.itemsize, 0, chunk, dtype, targets))
        # Other tools depend on an array's own metadata, so the reader of its first chunk checks that too.
        with ThreadPoolExecutor(self.storage.read_threads) as pool:
            described = [array.metadata_file for array, chunk in wanted if not any(chunk.offset)]
            list(pool.map(lambda name: _fetch(self.storage, self._group[1][name]), described))
        read_blocks(reads, self.storage, self.on_progress)

    def unlisted_files(self) -> list[StoredFile]:
        """The arrays' metadata and chunks, with the checksums that the manifest's files give for them."""
        arrays = {self._array(key): None for key in self.manifest.tensors}
        chunks = ((array, chunk) for array in arrays for chunk in array.grid.chunks())
        return [*self._group[1].values(), *self._chunk_files(chunks)]

    def verify(self) -> None:
        super().verify()
        with ThreadPoolExecutor(self.storage.read_threads) as pool:
            list(pool.map(lambda file: check_whole_file(self.storage, file), self.unlisted_files()))

    @cached_property
    def _group(self) -> tuple[dict[str, Array], dict[str, StoredFile]]:
        """The arrays by key, and their metadata files by name."""
        data = self._fetch_listed(METADATA, 0)
        arrays, files = {}, {}
        try:
            for name, document in json.loads(data)["consolidated_metadata"]["metadata"].items():
                if not _NODE_NAME.fullmatch(name) or name in (".", ".."):
                    raise ValueError(f"{name!r} is not a node name")
                array, text = Array.from_document(name, document), serialize(document)
                arrays[array.key] = array
                files[array.metadata_file] = listing_of(array.metadata_file, text, 0)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise CorruptCheckpointError(f"{self.storage.describe(METADATA)} is malformed ({error!r}).") from None
        return arrays, files

    def _array(self, key: str) -> Array:
        entry = self.manifest.tensors[key]
        array = self._group[0].get(key if entry.tied_to is None else entry.tied_to)
        if array is None or (array.dtype, array.grid.shape) != (entry.dtype, entry.shape):
            raise CorruptCheckpointError(
                f"{self.storage.describe(METADATA)} does not hold {key!r} as the manifest describes it."
            )
        return array

    def _chunk_files(self, chunks: Iterable[tuple[Array, Box]]) -> list[StoredFile]:
        """Looks each chunk up in the index of the rank that wrote it. No other index is fetched."""
        located = [(array.chunk_file(chunk), self._writer(array, chunk)) for array, chunk in chunks]
        ranks = sorted({rank for _, rank in located} - self._indexes.keys())
        self._files.look_up(ranks)
        with ThreadPoolExecutor(self.storage.read_threads) as pool:
            self._indexes.update(zip(ranks, pool.map(self._read_index, ranks), strict=True))
        for name, rank in located:
            if name not in self._indexes[rank]:
                index = self.storage.describe(index_name(rank, self.manifest.attempt))
                raise CorruptCheckpointError(f"{index} does not list {name}.")
        return [_chunk_listing(name, rank, *self._indexes[rank][name]) for name, rank in located]

    def _writer(self, array: Array, chunk: Box) -> int:
        index, ranks = self.owners(self.manifest.tensors[array.key].placement, array.grid.shape)
        for position, _ in index.overlaps(chunk):
            return ranks[position]
        raise CorruptCheckpointError(f"{self.storage.describe(MANIFEST)} leaves a gap in {array.key!r}.")

    def _read_index(self, rank: int) -> dict[str, tuple[int, str]]:
        name = index_name(rank, self.manifest.attempt)
        try:
            return _INDEX.validate_json(self._fetch_listed(name, rank))
        except ValidationError:
            raise CorruptCheckpointError(f"{self.storage.describe(name)} is malformed.") from None

    def _fetch_listed(self, name: str, rank: int) -> bytearray:
        for file in self._files.of(rank):
            if file.name == name:
                return _fetch(self.storage, file)
        raise CorruptCheckpointError(f"{self.storage.describe(MANIFEST)} does not list {name}.")


class _ChunkFile:
    """A chunk as a file of one block, which is its decoded bytes."""

    def __init__(self, storage: Storage, file: StoredFile, array: Array) -> None:
        self._storage, self._file, self._where = storage, file, f" in {array.key!r}"
        self._codec = None if array.zstd_level is None else zstd(array.zstd_level)
        self.url = storage.describe(file.name)

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        (buffer,) = buffers
        if self._codec is None:
            _fetch_into(self._storage, self._file, buffer, self._where)
            return
        compressed = _fetch(self._storage, self._file, self._where)
        try:
            self._codec.decode(compressed, buffer)
        except (RuntimeError, ValueError) as error:
            raise CorruptCheckpointError(f"{self.url} cannot be decompressed ({error}).") from None

    def verify(self, block: int, offset: int, data: memoryview, key: str) -> None:
        """The checksum is of the stored bytes, so that damage never reaches the decoder: `read_into` has checked it."""


def _chunk_listing(name: str, rank: int, size: int, digest: str) -> StoredFile:
    return StoredFile(name, "other", rank, size, size, 0, digest)


def _fetch(storage: Storage, file: StoredFile, where: str = "") -> bytearray:
    limits.check(file.size, limits.FILE_BYTES, storage.describe(file.name), "bytes")
    data = buffer_for(storage, file.name, 0, file.size)
    _fetch_into(storage, file, memoryview(data), where)
    return data


def _fetch_into(storage: Storage, file: StoredFile, buffer: memoryview, where: str) -> None:
    with missing_is_corrupt(storage, file.name):
        storage.read_into(file.name, 0, [buffer])
    if xxhash.xxh3_64_hexdigest(buffer) == file.checksum:
        return
    if storage.backup is None:
        raise CorruptCheckpointError(f"{storage.describe(file.name)} fails its checksum{where}.")
    log.warning("The local copy of %s fails its checksum. Fetching it.", storage.describe(file.name))
    _fetch_into(storage.backup, file, buffer, where)
