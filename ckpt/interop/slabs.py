"""Reads a checkpoint's tensors a slab at a time, so that it may be far larger than memory."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator

import torch

from ckpt.core.box import Box
from ckpt.core.memory import TORCH_DTYPE
from ckpt.core.shard import ShardedTensor
from ckpt.strategies.checkpoint import Checkpoint

SLAB_BYTES = 32 << 20


def unread(checkpoint: Checkpoint, key: str, box: Box | None = None) -> ShardedTensor:
    entry = checkpoint.manifest.tensors[key]
    return ShardedTensor(key, None, TORCH_DTYPE[entry.dtype], entry.shape, box or Box.whole(entry.shape))


def read_box(checkpoint: Checkpoint, key: str, box: Box) -> torch.Tensor:
    shard = unread(checkpoint, key, box)
    checkpoint.read([shard])
    return shard.init_data()


def batches(shards: Iterable[ShardedTensor]) -> Iterator[list[ShardedTensor]]:
    """The shards in order: large ones cut into slabs, and small ones together, to be read in one go."""
    batch: list[ShardedTensor] = []
    size = 0
    for shard in shards:
        for box in shard.box.blocks(SLAB_BYTES // shard.dtype.itemsize):
            slab = ShardedTensor(shard.key, None, shard.dtype, shard.global_shape, box)
            if batch and size + slab.nbytes > SLAB_BYTES:
                yield batch
                batch, size = [], 0
            batch.append(slab)
            size += slab.nbytes
    if batch:
        yield batch


def slabs(checkpoint: Checkpoint, shards: Iterable[ShardedTensor]) -> Iterator[ShardedTensor]:
    for batch in batches(shards):
        checkpoint.read(batch)
        yield from batch


class SlabCache:
    """Serves boxes from the slab that was read last. Writers ask for them nearly in order."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._slab: ShardedTensor | None = None
        self._lock = threading.Lock()

    def read(self, key: str, box: Box) -> torch.Tensor:
        with self._lock:
            if self._slab is None or self._slab.key != key or self._slab.box.intersect(box) != box:
                whole = unread(self._checkpoint, key)
                around = (s for s in whole.box.blocks(SLAB_BYTES // whole.dtype.itemsize) if s.intersect(box) == box)
                self._slab = unread(self._checkpoint, key, next(around, box))
                self._checkpoint.read([self._slab])
            return self._slab.view(box)


class LazyShard(ShardedTensor):
    """A whole stored tensor, of which only the box that a writer asks for is in memory."""

    __slots__ = ("_cache",)

    def __init__(self, stored: ShardedTensor, cache: SlabCache) -> None:
        super().__init__(stored.key, None, stored.dtype, stored.global_shape, stored.box)
        self._cache = cache

    def view(self, box: Box | None = None) -> torch.Tensor:
        return self._cache.read(self.key, box or self.box)
