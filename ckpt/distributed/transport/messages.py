"""Boxes of tensors as messages: rows of bytes, in which small boxes are packed together and large ones cut up."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from ckpt.core.box import Box
from ckpt.core.memory import aligned, carve, copy, flat_bytes, is_dense
from ckpt.core.shard import ShardedTensor, deliver

_ALONE_BYTES = 256 << 10  # From this size on, a message of its own costs less than being packed and unpacked.


class Transfer(NamedTuple):
    """A box to be sent or received, and the local shards that it comes from or goes to."""

    box: Box
    dtype: torch.dtype
    shards: Sequence[ShardedTensor]

    @property
    def nbytes(self) -> int:
        return self.box.numel * self.dtype.itemsize


class Message(list[Transfer]):
    """Transfers that travel as one row of bytes."""

    @property
    def nbytes(self) -> int:
        return sum(aligned(transfer.nbytes) for transfer in self[:-1]) + self[-1].nbytes

    def own_memory(self, device: torch.device) -> torch.Tensor | None:
        """The bytes of a shard, if they can travel from that device as they are."""
        box, dtype, shards = self[0]
        if len(self) == 1 and shards and shards[0].box.intersect(box) == box:
            view = shards[0].view(box)
            if view.dtype == dtype and view.device == device and is_dense(view):
                return flat_bytes(view)
        return None

    def pack(self, row: torch.Tensor) -> None:
        for transfer, slot in self._slots(row):  # A copy costs nothing if the two are the same memory.
            copy(slot, transfer.shards[0].view(transfer.box), non_blocking=not row.is_cpu)

    def unpack(self, row: torch.Tensor) -> None:
        for transfer, slot in self._slots(row):
            deliver(transfer.box, slot, transfer.shards, non_blocking=not row.is_cpu)

    def _slots(self, row: torch.Tensor) -> Iterator[tuple[Transfer, torch.Tensor]]:
        start = 0
        for transfer in self:
            yield transfer, carve(row, start, transfer.dtype, transfer.box.shape)
            start += aligned(transfer.nbytes)


def messages(transfers: Iterable[Transfer], bucket_bytes: int, pack_all: bool = False) -> Iterator[Message]:
    """Pack transfers into messages of at most a bucket's size.

    Large transfers are cut up. Small ones share a message, and with `pack_all` so do all that fit.
    """
    small, size = Message(), 0
    for transfer in transfers:
        if transfer.nbytes >= (bucket_bytes if pack_all else min(_ALONE_BYTES, bucket_bytes)):
            for box in transfer.box.blocks(max(bucket_bytes // transfer.dtype.itemsize, 1)):
                yield Message([transfer._replace(box=box)])
            continue
        if size + transfer.nbytes > bucket_bytes:
            yield small
            small, size = Message(), 0
        small.append(transfer)
        size += aligned(transfer.nbytes)
    if small:
        yield small


class Bucket:
    """Memory for the messages that are under way, allocated when the first needs it."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._size, self._used = size, 0
        self._memory = torch.empty(0, dtype=torch.uint8, device=device)

    def has_room(self, size: int) -> bool:
        return self._used + size <= self._size

    def take(self, size: int) -> torch.Tensor:
        """The next `size` bytes. Only an empty bucket may be asked for more than it has room for."""
        if len(self._memory) < self._used + size:
            with torch.inference_mode(False):  # A stream's caller may be in that mode at one time and not the next.
                self._memory = self._memory.new_empty(max(size, self._size))
        start, self._used = self._used, self._used + aligned(size)
        return self._memory[start : start + size]

    def clear(self) -> None:
        self._used = 0
