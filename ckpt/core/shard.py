"""The shard: a key, a global shape, a box inside it, and local memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ckpt.core.box import Box, Shape, ShardId
from ckpt.core.errors import CheckpointError
from ckpt.core.memory import copy

ReplicaId = int | tuple[int, ...]


def is_main_replica(replica_id: ReplicaId) -> bool:
    """Whether this is the copy of a shard that gets written: its id is 0, or all zeros."""
    return replica_id == 0 if isinstance(replica_id, int) else not any(replica_id)


@dataclass(slots=True, eq=False)
class ShardedTensor:
    """One rank's part of the tensor that is stored under `key`.

    Of the ranks that hold the same part, exactly one passes `replica_id=0`.
    """

    key: str
    data: torch.Tensor | None
    dtype: torch.dtype
    global_shape: Shape
    box: Box
    replica_id: ReplicaId = 0

    @classmethod
    def from_rank_offsets(
        cls, key: str, data: torch.Tensor, *rank_offsets: tuple[int, int, int], replica_id: ReplicaId = 0
    ) -> ShardedTensor:
        """A part of an evenly split tensor. Each `(axis, index, count)` says: piece `index` of `count` on `axis`."""
        shape = tuple(data.shape)
        global_shape, offset = list(shape), [0] * len(shape)
        free = set(range(len(shape)))
        for axis, index, count in rank_offsets:
            if axis not in free or not 0 <= index < count:
                raise CheckpointError(
                    f"{key!r}: (axis, index, count) = {(axis, index, count)} does not fit data of shape {shape}. "
                    "Name each axis of the data at most once, with 0 <= index < count."
                )
            free.remove(axis)
            global_shape[axis], offset[axis] = shape[axis] * count, shape[axis] * index
        return cls(key, data, data.dtype, tuple(global_shape), Box(tuple(offset), shape), replica_id)

    @property
    def id(self) -> ShardId:
        return self.key, self.box.offset, self.box.shape

    @property
    def global_offset(self) -> Shape:
        return self.box.offset

    @property
    def local_shape(self) -> Shape:
        return self.box.shape

    @property
    def nbytes(self) -> int:
        return self.box.numel * self.dtype.itemsize

    def init_data(self, device: torch.device | str = "cpu") -> torch.Tensor:
        """Allocate `data` if there is none, and return it."""
        if self.data is None:
            self.data = torch.empty(self.box.shape, dtype=self.dtype, device=device)
        return self.data

    def view(self, box: Box | None = None) -> torch.Tensor:
        """The memory of the shard, or of a box inside it."""
        if self.data is None:
            raise CheckpointError(f"The shard {self.box} of {self.key!r} has no data. Call init_data() on it first.")
        return self.data if box is None or box is self.box or box == self.box else self.data[box.slices(self.box)]

    def narrow(self, box: Box) -> ShardedTensor:
        """The part of the shard inside `box`, on the same memory."""
        return ShardedTensor(self.key, self.view(box), self.dtype, self.global_shape, box, self.replica_id)

    def with_data(self, data: torch.Tensor | None, replica_id: ReplicaId) -> ShardedTensor:
        return ShardedTensor(self.key, data, self.dtype, self.global_shape, self.box, replica_id)


def deliver(box: Box, data: torch.Tensor, shards: Iterable[ShardedTensor], non_blocking: bool = False) -> None:
    """Copy from `data`, which holds `box`, into whatever part of each shard it covers."""
    for shard in shards:
        if shard.box == box:
            copy(shard.view(), data, non_blocking)
        elif common := shard.box.intersect(box):
            copy(shard.view(common), data[common.slices(box)], non_blocking)
