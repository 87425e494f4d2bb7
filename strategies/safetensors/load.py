"""Finds the stored blocks that wanted shards overlap."""

from __future__ import annotations

import operator
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from ckpt.core import limits
from ckpt.core.box import Box, tiling_fault
from ckpt.core.dtypes import ITEMSIZE
from ckpt.core.errors import CorruptCheckpointError
from ckpt.core.manifest import MANIFEST, Manifest, StoredFile, TensorEntry
from ckpt.core.memory import TORCH_DTYPE
from ckpt.core.shard import ShardedTensor
from ckpt.storage import Storage
from ckpt.strategies.block_reads import BlockRead, read_blocks
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.data_file import DataFile, shard_name


class _StoredBox(NamedTuple):
    """A box in a file, as it is for all tensors of one layout."""

    rank: int
    suffix: str
    dtype: torch.dtype
    nbytes: int
    blocks: list[tuple[Box, int]]


class SafetensorsCheckpoint(Checkpoint):
    """The reader of the default backend."""

    reads_may_overlap = True

    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        super().__init__(storage, manifest)
        self._overlaps: dict[object, list[_StoredBox]] = {}
        self._blocks: dict[tuple[int, int], list[Box]] = {}
        self._opened: dict[int, list[DataFile]] = {}
        self._looking_up = threading.Lock()

    @property
    def expansion(self) -> int:
        return 1

    def blocks(self, key: str) -> Sequence[Box] | None:
        if (entry := self.manifest.tensors.get(key)) is None:
            return None
        max_numel = self.manifest.block_bytes // ITEMSIZE[entry.dtype]
        if (entry.placement, max_numel) not in self._blocks:
            limits.check(entry.nbytes // self.manifest.block_bytes, limits.BOXES, repr(key), "blocks")
            stored = self.owners(entry.placement, entry.shape)[0].boxes
            self._blocks[entry.placement, max_numel] = [block for box in stored for block in box.blocks(max_numel)]
        return self._blocks[entry.placement, max_numel]

    def readers(self, key: str) -> Sequence[Sequence[int] | None] | None:
        if not self.storage.file_holders or (entry := self.manifest.tensors.get(key)) is None:
            return None
        max_numel = self.manifest.block_bytes // ITEMSIZE[entry.dtype]
        index, ranks = self.owners(entry.placement, entry.shape)
        files = [self._tensor_files(rank) for rank in ranks]
        return [
            self.storage.file_holders.get(own[0].name) if own else None
            for box, own in zip(index.boxes, files, strict=True)
            for _ in box.blocks(max_numel)
        ]

    def read(self, shards: Sequence[ShardedTensor]) -> None:
        with self._looking_up:  # So that no index is fetched twice.
            reads = self._block_reads(shards)
        read_blocks(reads, self.storage, self.on_progress)

    def _block_reads(self, shards: Sequence[ShardedTensor]) -> list[BlockRead]:
        tensors = self.manifest.tensors
        wanted: dict[tuple[int, str], tuple[_StoredBox, list[ShardedTensor]]] = {}
        for shard in shards:
            entry = tensors.get(shard.key)
            form = entry and (entry.placement, entry.dtype, entry.shape, shard.box.offset, shard.box.shape)
            if entry is None or entry.shape != shard.global_shape or (found := self._overlaps.get(form)) is None:
                self.check_wanted(shard)
                entry = tensors[shard.key]
                found = self._overlaps[form] = self._stored_in(entry, shard)
            shard.init_data()
            for stored in found:
                place = stored.rank, (entry.tied_to or shard.key) + stored.suffix
                if place in wanted:
                    wanted[place][1].append(shard)
                else:
                    wanted[place] = stored, [shard]
        files = self._opened
        if ranks := sorted({rank for rank, _ in wanted} - files.keys()):
            self._files.look_up(ranks)
            with ThreadPoolExecutor(self.storage.read_threads) as pool:
                files.update(zip(ranks, pool.map(self._open_tensors, ranks), strict=True))

        reads = []
        for (rank, name), ((_, _, dtype, size, blocks), targets) in wanted.items():
            for file in files[rank]:
                if name in file.extents:
                    break
            offset, _, first, _, _ = file.extent(name, size)
            for number, (block, nbytes) in enumerate(blocks, first):
                if users := targets if len(blocks) == 1 else [t for t in targets if t.box.intersect(block)]:
                    reads.append(BlockRead(file, offset, nbytes, number, block, dtype, users))
                offset += nbytes
        return reads

    def _tensor_files(self, rank: int) -> list[StoredFile]:
        """A rank's files of tensors, the largest first. Only their headers say which of them holds a shard."""
        return sorted((file for file in self._files.of(rank) if file.role == "tensors"), key=lambda file: -file.size)

    def _open_tensors(self, rank: int) -> list[DataFile]:
        if len(stored := self._tensor_files(rank)) < 2:
            return [self.data_file("tensors", rank)]
        return list(map(self._open, stored))

    def _stored_in(self, entry: TensorEntry, shard: ShardedTensor) -> list[_StoredBox]:
        """The stored boxes that overlap a wanted shard."""
        index, ranks = self.owners(entry.placement, entry.shape)
        overlaps = list(index.overlaps(shard.box))
        # Sizes that add up are not enough: an overlap could hide a gap, where the target would keep what it held.
        parts = [Box(tuple(map(operator.sub, part.offset, shard.box.offset)), part.shape) for _, part in overlaps]
        if tiling_fault(parts, shard.box.shape):
            raise CorruptCheckpointError(f"{self.storage.describe(MANIFEST)} leaves a gap in {shard.key!r}.")
        dtype, found = TORCH_DTYPE[entry.dtype], []
        for position, _ in overlaps:
            box = shard.box if index.boxes[position] == shard.box else index.boxes[position]  # `is` beats `==`.
            blocks = [(b, b.numel * dtype.itemsize) for b in box.blocks(self.manifest.block_bytes // dtype.itemsize)]
            found.append(_StoredBox(ranks[position], shard_name("", box), dtype, box.numel * dtype.itemsize, blocks))
        return found
