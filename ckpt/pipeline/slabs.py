"""Reads a checkpoint's tensors a slab at a time, so that it may be far larger than memory."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from ckpt.core.box import Box
from ckpt.core.buffers import in_batches
from ckpt.core.manifest import Manifest
from ckpt.core.memory import TORCH_DTYPE, as_integers, carve, copy, host_bytes
from ckpt.core.shard import ShardedTensor
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.torch_save import MODEL_NAMES

SLAB_BYTES = 32 << 20


def model_prefix(manifest: Manifest) -> str:
    """How the keys of the model begin. Its state dict may also have been the whole state."""
    names = {entry.path[0] for entry in manifest.tensors.values() if entry.path[1:]}
    return next((f"{name}." for name in MODEL_NAMES if name in names), "")


def unread(checkpoint: Checkpoint, key: str, box: Box | None = None) -> ShardedTensor:
    """A shard without data for a stored tensor, or for a box of it."""
    entry = checkpoint.manifest.tensors[key]
    checkpoint.check_stored(entry.nbytes, repr(key))
    return ShardedTensor(key, None, TORCH_DTYPE[entry.dtype], entry.shape, box or Box.whole(entry.shape))


def read_box(checkpoint: Checkpoint, key: str, box: Box) -> torch.Tensor:
    shard = unread(checkpoint, key, box)
    checkpoint.read([shard])
    return shard.init_data()


def batches(shards: Iterable[ShardedTensor]) -> Iterator[list[ShardedTensor]]:
    """The shards in order: large ones cut into slabs, and small ones together, to be read in one go."""
    cut = (replace(s, data=None, box=box) for s in shards for box in s.box.blocks(SLAB_BYTES // s.dtype.itemsize))
    return in_batches(cut, lambda slab: slab.nbytes, SLAB_BYTES)


def slabs(checkpoint: Checkpoint, shards: Iterable[ShardedTensor]) -> Iterator[ShardedTensor]:
    """Read the shards a batch at a time, and yield each slab with its data."""
    for batch in batches(shards):
        checkpoint.read(batch)
        yield from batch


def same_tensor(checkpoint: Checkpoint, key: str, other: str) -> bool:
    """Whether two stored tensors are tied, or equal bit for bit."""
    a, b = checkpoint.manifest.tensors[key], checkpoint.manifest.tensors[other]
    if (a.tied_to or key) == (b.tied_to or other):
        return True
    return (a.dtype, a.shape) == (b.dtype, b.shape) and all(
        torch.equal(as_integers(slab.view()), as_integers(read_box(checkpoint, other, slab.box)))
        for slab in slabs(checkpoint, [unread(checkpoint, key)])
    )


class SlabCache:
    """Serves boxes from the two slabs that were read last. A writer's threads ask for them nearly in order."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._buffers = deque(host_bytes(SLAB_BYTES) for _ in range(2))
        self._slabs: deque[ShardedTensor] = deque(maxlen=len(self._buffers))
        self._lock = threading.Lock()

    def read(self, key: str, box: Box) -> torch.Tensor:
        with self._lock:
            slab = next((s for s in self._slabs if s.key == key and s.box.intersect(box) == box), None)
            if slab is None:
                whole = unread(self._checkpoint, key)
                around = (s for s in whole.box.blocks(SLAB_BYTES // whole.dtype.itemsize) if s.intersect(box) == box)
                if (part := next(around, None)) is None:
                    return read_box(self._checkpoint, key, box)
                slab = unread(self._checkpoint, key, part)
                slab.data = carve(self._buffers[0], 0, whole.dtype, part.shape)
                if len(self._slabs) == self._slabs.maxlen:
                    self._slabs.popleft()  # Before the read, which may fail halfway.
                self._checkpoint.read([slab])
                self._buffers.rotate(-1)
                self._slabs.append(slab)
            return copy(carve(host_bytes(box.numel * slab.dtype.itemsize), 0, slab.dtype, box.shape), slab.view(box))


class LazyShard(ShardedTensor):
    """A whole stored tensor, of which only the box that a writer asks for is in memory."""

    __slots__ = ("_cache",)

    def __init__(self, stored: ShardedTensor, cache: SlabCache) -> None:
        super().__init__(stored.key, None, stored.dtype, stored.global_shape, stored.box)
        self._cache = cache

    def view(self, box: Box | None = None) -> torch.Tensor:
        return self._cache.read(self.key, box or self.box)
