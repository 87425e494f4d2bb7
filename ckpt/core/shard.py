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
    """Whether a shard with this `replica_id` is the copy that gets written.

    Args:
        replica_id: An int or a tuple of ints. That of the main replica is 0, or all zeros.
    """
    return replica_id == 0 if isinstance(replica_id, int) else not any(replica_id)


@dataclass(slots=True, eq=False)
class ShardedTensor:
    """One rank's part of a larger tensor, for a program that shards tensors itself and does not use DTensor.

    Make one with `from_rank_offsets`, and put it anywhere in a state. The parts of all ranks must cover the whole
    tensor exactly once, apart from replicas. Strategies also receive every tensor in this form.

    Attributes:
        key: The name under which the whole tensor is stored, wherever the shard sits in the state.
        data: This rank's part, which a save reads and a load fills. It is None while the shard has no memory.
        dtype: The dtype of the elements.
        global_shape: The shape of the whole tensor.
        box: Where the part lies in the whole tensor. `box.offset` and `box.shape` have one number for each dimension.
        replica_id: An int or a tuple of ints. Of the ranks that hold the same part, exactly one passes 0 or all zeros.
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
        """Describe `data` as one of the equal pieces into which a tensor is split.

        Args:
            key: The name under which the whole tensor is stored.
            data: This rank's piece. The shard refers to it, and makes no copy.
            *rank_offsets: One `(axis, index, count)` for each axis that is split. It says that `data` is piece number
                `index` of `count` along `axis`. With none, `data` is the whole tensor.
            replica_id: 0 on exactly one of the ranks that hold this piece, and any other number on the rest.

        Raises:
            CheckpointError: If an axis is named twice or is not one of `data`, or an index is out of range.
        """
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
        """The tuple `(key, offset, shape)`, which is the same for all replicas of this shard."""
        return self.key, self.box.offset, self.box.shape

    @property
    def global_offset(self) -> Shape:
        """Where this part begins in the whole tensor."""
        return self.box.offset

    @property
    def local_shape(self) -> Shape:
        """The shape of this part."""
        return self.box.shape

    @property
    def nbytes(self) -> int:
        """The size of this part in bytes, whether or not it has `data`."""
        return self.box.numel * self.dtype.itemsize

    def init_data(self, device: torch.device | str = "cpu") -> torch.Tensor:
        """Return `data`. If that is None, first allocate it on `device`, uninitialised."""
        if self.data is None:
            self.data = torch.empty(self.box.shape, dtype=self.dtype, device=device)
        return self.data

    def view(self, box: Box | None = None) -> torch.Tensor:
        """Return the shard's memory, or a view of a part of it.

        Args:
            box: The part, in the coordinates of the whole tensor. It must lie inside the shard's own box.

        Raises:
            CheckpointError: If the shard has no `data`.
        """
        if self.data is None:
            raise CheckpointError(f"The shard {self.box} of {self.key!r} has no data. Call init_data() on it first.")
        return self.data if box is None or box is self.box or box == self.box else self.data[box.slices(self.box)]

    def narrow(self, box: Box) -> ShardedTensor:
        """The part of the shard inside `box`, on the same memory."""
        return ShardedTensor(self.key, self.view(box), self.dtype, self.global_shape, box, self.replica_id)

    def with_data(self, data: torch.Tensor | None, replica_id: ReplicaId) -> ShardedTensor:
        """A shard for the same box of the same tensor, with other memory and another replica id."""
        return ShardedTensor(self.key, data, self.dtype, self.global_shape, self.box, replica_id)


def deliver(box: Box, data: torch.Tensor, shards: Iterable[ShardedTensor], non_blocking: bool = False) -> None:
    """Copy from `data`, which holds `box`, into whatever part of each shard it covers."""
    for shard in shards:
        if shard.box == box:
            copy(shard.view(), data, non_blocking)
        elif common := shard.box.intersect(box):
            copy(shard.view(common), data[common.slices(box)], non_blocking)
