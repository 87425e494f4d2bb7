"""Finds the stored blocks that wanted shards overlap."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ckpt.core.box import Box, BoxIndex
from ckpt.core.dtypes import ITEMSIZE
from ckpt.core.errors import CorruptCheckpointError
from ckpt.core.manifest import MANIFEST, Manifest
from ckpt.core.memory import TORCH_DTYPE
from ckpt.core.placement import expand
from ckpt.core.shard import ShardedTensor
from ckpt.storage import Storage
from ckpt.strategies.block_reads import BlockRead, read_blocks
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.safetensors.file import shard_name


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        super().__init__(storage, manifest)
        self._owners: dict[int, tuple[BoxIndex, list[int]]] = {}
        self._overlaps: dict[tuple[int, Box], list[tuple[Box, int]]] = {}
        self._blocks: dict[tuple[int, int], list[Box]] = {}

    def blocks(self, key: str) -> Sequence[Box] | None:
        if (entry := self.manifest.tensors.get(key)) is None:
            return None
        max_numel = self.manifest.block_bytes // ITEMSIZE[entry.dtype]
        if (entry.placement, max_numel) not in self._blocks:
            stored = self._owners_of(entry.placement)[0].boxes
            self._blocks[entry.placement, max_numel] = [block for box in stored for block in box.blocks(max_numel)]
        return self._blocks[entry.placement, max_numel]

    def readers(self, key: str) -> Sequence[Sequence[int] | None] | None:
        if not self.local_to or (entry := self.manifest.tensors.get(key)) is None:
            return None
        max_numel = self.manifest.block_bytes // ITEMSIZE[entry.dtype]
        index, ranks = self._owners_of(entry.placement)
        files = [self._files.get(("tensors", rank)) for rank in ranks]
        return [
            self.local_to.get(file.name) if file else None
            for box, file in zip(index.boxes, files, strict=True)
            for _ in box.blocks(max_numel)
        ]

    def read(self, shards: Sequence[ShardedTensor]) -> None:
        wanted: dict[tuple[int, str, Box], list[ShardedTensor]] = {}
        for shard in shards:
            self.check_wanted(shard)
            shard.init_data()
            entry = self.manifest.tensors[shard.key]
            for box, rank in self._stored_in(entry.placement, shard):
                wanted.setdefault((rank, entry.tied_to or shard.key, box), []).append(shard)
        ranks = sorted({rank for rank, _, _ in wanted})
        with ThreadPoolExecutor(self.storage.read_threads) as pool:
            files = dict(zip(ranks, pool.map(partial(self.data_file, "tensors"), ranks), strict=True))

        reads = []
        for (rank, key, box), targets in wanted.items():
            dtype = TORCH_DTYPE[self.manifest.tensors[targets[0].key].dtype]
            offset, _, first, _, _ = files[rank].extent(shard_name(key, box), box.numel * dtype.itemsize)
            blocks = box.blocks(self.manifest.block_bytes // dtype.itemsize)
            for number, block in enumerate(blocks, first):
                nbytes = block.numel * dtype.itemsize
                if users := targets if len(blocks) == 1 else [t for t in targets if t.box.intersect(block)]:
                    reads.append(BlockRead(files[rank], offset, nbytes, number, block, dtype, users))
                offset += nbytes
        read_blocks(reads, self.storage.read_threads, self.on_progress)

    def _owners_of(self, placement: int) -> tuple[BoxIndex, list[int]]:
        if placement not in self._owners:
            owners = list(expand(self.placement(placement)))
            self._owners[placement] = BoxIndex([box for box, _ in owners]), [rank for _, rank in owners]
        return self._owners[placement]

    def _stored_in(self, placement: int, shard: ShardedTensor) -> list[tuple[Box, int]]:
        """The stored boxes that overlap a wanted shard, each with the rank that wrote it."""
        found = self._overlaps.get((placement, shard.box))
        if found is None:
            index, ranks = self._owners_of(placement)
            overlaps = list(index.overlaps(shard.box))
            if sum(common.numel for _, common in overlaps) != shard.box.numel:
                raise CorruptCheckpointError(f"{self.storage.describe(MANIFEST)} leaves a gap in {shard.key!r}.")
            found = self._overlaps[placement, shard.box] = [(index.boxes[i], ranks[i]) for i, _ in overlaps]
        return found
