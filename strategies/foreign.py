"""What the readers of other tools' formats share. Such a format has no manifest of ours, and no checksums."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from ckpt.core import limits
from ckpt.core.box import Box, BoxIndex, Shape, tiling_fault
from ckpt.core.dtypes import ITEMSIZE
from ckpt.core.errors import CheckpointError, CorruptCheckpointError
from ckpt.core.manifest import BLOCK_BYTES, Manifest
from ckpt.core.memory import TORCH_DTYPE
from ckpt.core.shard import ShardedTensor
from ckpt.core.values import Encoded, encode_value
from ckpt.planning.load import RowBlocks
from ckpt.storage import FileInfo, Storage
from ckpt.storage.whole_files import missing_is_corrupt
from ckpt.strategies.block_reads import BlockRead, read_blocks
from ckpt.strategies.checkpoint import Checkpoint


@dataclass(frozen=True, slots=True)
class Found:
    """A folder in which a format was recognised."""

    storage: Storage
    files: Mapping[str, FileInfo]
    allow_pickle: bool = False
    one_file: bool = False
    """Whether the caller named the one file in `files`, rather than its folder."""


class ForeignCheckpoint(Checkpoint):
    """Another tool's checkpoint. A subclass builds a manifest in memory, and says where each tensor's pieces lie.

    It also overrides `value` and `attachment`, if the format has any.
    """

    has_checksums = False

    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        super().__init__(storage, manifest)
        self._layouts: dict[object, tuple[BoxIndex, RowBlocks]] = {}

    def pieces(self, key: str) -> tuple[Box, ...]:
        """The boxes in which a tensor is stored."""
        raise NotImplementedError

    def piece_reads(self, key: str, piece: int, shard: ShardedTensor) -> Iterable[BlockRead]:
        """The reads that give a shard its part of one of those boxes. Finding them may take a small read."""
        raise NotImplementedError

    def blocks(self, key: str) -> Sequence[Box] | None:
        entry = self.manifest.tensors.get(key)
        return None if entry is None else self._layout(key, entry.dtype, entry.shape)[1]

    def read(self, shards: Sequence[ShardedTensor]) -> None:
        wanted: dict[tuple[str, int], list[ShardedTensor]] = {}
        for shard in shards:
            self.check_wanted(shard)
            shard.init_data()
            entry = self.manifest.tensors[shard.key]
            for piece, _ in self._layout(shard.key, entry.dtype, entry.shape)[0].overlaps(shard.box):
                wanted.setdefault((shard.key, piece), []).append(shard)

        def find(place: tuple[str, int]) -> list[BlockRead]:
            return [read for shard in wanted[place] for read in self.piece_reads(*place, shard)]

        with ThreadPoolExecutor(self.storage.read_threads) as pool:  # On an object store, small reads must not queue.
            reads = [read for found in pool.map(find, wanted) for read in found]
        read_blocks(reads, self.storage, self.on_progress)

    def _layout(self, key: str, dtype: str, shape: Shape) -> tuple[BoxIndex, RowBlocks]:
        if (form := (dtype, shape, pieces := self.pieces(key))) not in self._layouts:
            limits.check(math.prod(shape) * ITEMSIZE[dtype] // BLOCK_BYTES, limits.BOXES, repr(key), "blocks")
            if fault := tiling_fault(pieces, shape):
                raise CorruptCheckpointError(f"In {key!r} of {self.storage.url}, {fault}.")
            blocks = (block for box in pieces for block in box.blocks(BLOCK_BYTES // ITEMSIZE[dtype]))
            self._layouts[form] = BoxIndex(pieces), RowBlocks(blocks, shape)
        return self._layouts[form]

    def encoded(self, key: str, rank: int = 0) -> Encoded:
        value = self.value(key, rank)
        try:
            return encode_value(value, key)
        except CheckpointError:
            raise CheckpointError(
                f"{key!r} in {self.storage.url} is not a plain value, so it can be neither compared nor converted. "
                "Name the rest with --match, or use ckpt.read and ckpt.save, which take codecs."
            ) from None

    def verify(self) -> None:
        """Read everything once. Without checksums, that is all that can be checked."""
        for key, entry in self.manifest.tensors.items():
            dtype = TORCH_DTYPE[entry.dtype]
            for box in Box.whole(entry.shape).blocks(16 * BLOCK_BYTES // dtype.itemsize):
                self.read([ShardedTensor(key, None, dtype, entry.shape, box)])
        for key, value in self.manifest.values.items():
            for rank in value.holders:
                self.value(key, rank)


class PlainFile:
    """A file of which any range can be read, and none verified."""

    def __init__(self, storage: Storage, name: str) -> None:
        self._storage, self._name, self.url = storage, name, storage.describe(name)

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        with missing_is_corrupt(self._storage, self._name):
            self._storage.read_into(self._name, offset, buffers)

    def verify(self, block: int, offset: int, data: memoryview, key: str) -> None:
        pass


def row_major_reads(
    file: PlainFile, offset: int, stored: Box, dtype: torch.dtype, shard: ShardedTensor
) -> Iterator[BlockRead]:
    """The reads that give a shard its part of a box that lies in row-major order from `offset` on."""
    if (common := stored.intersect(shard.box)) is None:
        return
    # The shortest run of the file that holds the part: whole rows, from the first dimension that has several.
    first = next((d for d, size in enumerate(common.shape) if size > 1), len(common.shape))
    run = Box(
        (*common.offset[: first + 1], *stored.offset[first + 1 :]),
        (*common.shape[: first + 1], *stored.shape[first + 1 :]),
    )
    position = 0
    for start, origin, size in zip(run.offset, stored.offset, stored.shape, strict=True):
        position = position * size + start - origin
    offset += position * dtype.itemsize
    for block in run.blocks(BLOCK_BYTES // dtype.itemsize):
        nbytes = block.numel * dtype.itemsize
        if block.intersect(common):
            yield BlockRead(file, offset, nbytes, 0, block, dtype, [shard])
        offset += nbytes


@contextlib.contextmanager
def parsing(url: str) -> Iterator[None]:
    """Report the errors of code that takes a file's structure on trust as damage of the file at `url`."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, ArithmeticError) as error:
        raise CorruptCheckpointError(f"{url} is malformed ({type(error).__name__}: {error}).") from error
