"""What the readers of other tools' formats share. Such a format has no manifest of ours, and no checksums."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from ckpt.core.box import Box, Shape
from ckpt.core.errors import CheckpointError, CorruptCheckpointError
from ckpt.core.manifest import BLOCK_BYTES
from ckpt.core.memory import TORCH_DTYPE
from ckpt.core.shard import ShardedTensor
from ckpt.core.values import Encoded, encode_value
from ckpt.storage import FileInfo, Storage
from ckpt.storage.whole_files import committed
from ckpt.strategies.block_reads import BlockRead
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.load_plan import RowBlocks


@dataclass(frozen=True, slots=True)
class Found:
    """A folder in which a format was recognised."""

    storage: Storage
    files: Mapping[str, FileInfo]
    allow_pickle: bool = False
    one_file: bool = False
    """Whether the caller named the one file in `files`, rather than its folder."""


class ForeignCheckpoint(Checkpoint):
    """Builds a manifest in memory, and overrides `read`, and `value` and `attachment` if it has any."""

    has_checksums = False

    def encoded(self, key: str, rank: int = 0) -> Encoded:
        value = self.value(key, rank)
        try:
            return encode_value(value, key)
        except CheckpointError:
            raise CheckpointError(
                f"{key!r} in {self.storage.url} is not a plain value, so it can be neither compared nor converted. "
                "Leave it out with --match, or use ckpt.read and ckpt.save, which take codecs."
            ) from None

    def verify(self) -> None:
        """Without checksums, all that can be told is whether everything can be read."""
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
        with committed(self._storage, self._name):
            self._storage.read_into(self._name, offset, buffers)

    def verify(self, block: int, offset: int, data: memoryview, key: str) -> None:
        pass


def row_blocks(stored: Sequence[Box], shape: Shape, itemsize: int) -> RowBlocks:
    return RowBlocks((block for box in stored for block in box.blocks(BLOCK_BYTES // itemsize)), shape)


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
    """Around code that takes a file's structure on trust."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError) as error:
        raise CorruptCheckpointError(f"{url} is malformed ({type(error).__name__}: {error}).") from error
