"""The transport over a process group's own sends and receives, with at most one bucket under way each way."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from ckpt.core.compat.runtime import device_types_of
from ckpt.core.errors import TransferError
from ckpt.core.memory import aligned, carve, copy, flat_bytes, is_dense
from ckpt.core.shard import deliver
from ckpt.distributed.transport.base import Transfer, Transport

_ALONE_BYTES = 256 << 10  # From this size on, a message of its own costs less than being packed and unpacked.
_IN_FLIGHT = 64
_TIME_TO_REPORT = 10.0
_TAG = 0x636B  # Keeps these messages apart from the training's own.


_Message = Sequence[Transfer]


class _Buffer:
    """Memory for the messages that are under way, allocated when the first needs it."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._size, self._used = size, 0
        self._memory = torch.empty(0, dtype=torch.uint8, device=device)

    def has_room(self, size: int) -> bool:
        return self._used + size <= self._size

    def take(self, size: int) -> torch.Tensor:
        """Only an empty bucket may be asked for more than it has room for."""
        if len(self._memory) < self._used + size:
            self._memory = self._memory.new_empty(max(size, self._size))
        start, self._used = self._used, self._used + aligned(size)
        return self._memory[start : start + size]

    def clear(self) -> None:
        self._used = 0


class PointToPoint(Transport):
    def __init__(
        self, group: dist.ProcessGroup, timeout: float, device: torch.device | None, bucket_bytes: int
    ) -> None:
        self._group, self._bucket_bytes = group, bucket_bytes
        # A rank that waits here for a stalled one must report before the others count it as missing too.
        self._timeout = timeout - min(timeout / 3, _TIME_TO_REPORT)
        self._deadline = 0.0
        device_types = device_types_of(group)
        self._device = torch.device("cpu")
        if device is not None and device.type in device_types and dist.get_backend(group) != "gloo":
            self._device = device
        elif "cpu" not in device_types:
            self._device = torch.device(device_types[0], torch.accelerator.current_device_index())
        self._in, self._out = _Buffer(bucket_bytes, self._device), _Buffer(bucket_bytes, self._device)
        self._connected = self._device.type == "cpu"

    def swap(self, outgoing: Mapping[int, Sequence[Transfer]], incoming: Mapping[int, Sequence[Transfer]]) -> None:
        """In step `s` each rank sends to the rank `s` after it, so every message is awaited by a rank that is in the
        same step, and no link carries more than its share.
        """
        self._deadline = time.monotonic() + self._timeout
        rank, size = self._group.rank(), self._group.size()
        if not self._connected:
            # NCCL sets a group up in its first operation, which must include every rank.
            probe = torch.zeros(1, device=self._device)
            self._wait([dist.all_reduce(probe, group=self._group, async_op=True)], "all ranks")
            self._connected = True
        steps = {(peer - rank) % size for peer in outgoing} | {(rank - peer) % size for peer in incoming}
        for step in sorted(steps):
            target, source = (rank + step) % size, (rank - step) % size
            sends = _messages(outgoing.get(target, ()), self._bucket_bytes)
            receives = _messages(incoming.get(source, ()), self._bucket_bytes)
            self._run_step(itertools.zip_longest(sends, receives), target, source)

    def broadcast(self, transfers: Iterable[tuple[int, Transfer]]) -> None:
        self._deadline = time.monotonic() + self._timeout
        for source, transfer in transfers:
            self._in.clear()
            own = self._own_memory([transfer])
            buffer = self._in.take(transfer.nbytes) if own is None else own
            if source == self._group.rank():
                _pack([transfer], buffer)
            work = dist.broadcast(buffer, group=self._group, group_src=source, async_op=True)
            self._wait([work], f"rank {source}")
            if source != self._group.rank():
                _unpack([transfer], buffer)

    def _run_step(self, pairs: Iterable[tuple[_Message | None, _Message | None]], target: int, source: int) -> None:
        """Messages are under way together until a bucket is full, since each wait costs a round trip."""
        peers = f"rank {target}" if target == source else f"rank {target} and rank {source}"
        works: list[dist.Work] = []
        arriving: list[tuple[_Message, torch.Tensor]] = []

        def settle() -> None:
            self._wait(works, peers)
            for message, buffer in arriving:
                _unpack(message, buffer)
            for emptied in (works, arriving, self._in, self._out):
                emptied.clear()

        settle()
        for send, receive in pairs:
            ends = [(m, self._own_memory(m), bucket) for m, bucket in ((receive, self._in), (send, self._out)) if m]
            if len(works) >= _IN_FLIGHT or any(own is None and not b.has_room(_size(m)) for m, own, b in ends):
                settle()
            operations = []
            for message, own, bucket in ends:
                buffer = bucket.take(_size(message)) if own is None else own
                if bucket is self._in:
                    arriving += [(message, buffer)] if own is None or len(message[0].shards) > 1 else []
                    operations.append(dist.P2POp(dist.irecv, buffer, None, self._group, _TAG, source))
                else:
                    leaving = _pack(message, buffer) if own is None else own
                    operations.append(dist.P2POp(dist.isend, leaving, None, self._group, _TAG, target))
            try:
                works += dist.batch_isend_irecv(operations)
            except RuntimeError as error:
                raise _failed(peers, error) from error
        settle()

    def _own_memory(self, message: _Message) -> torch.Tensor | None:
        """The bytes of a shard, if they can travel as they are."""
        box, dtype, shards = message[0]
        if len(message) == 1 and shards and shards[0].box.intersect(box) == box:
            view = shards[0].view(box)
            if view.dtype == dtype and view.device == self._device and is_dense(view):
                return flat_bytes(view)
        return None

    def _wait(self, works: Iterable[dist.Work | None], peers: str) -> None:
        try:
            for work in works:
                if work is not None:
                    work.wait(timedelta(seconds=max(self._deadline - time.monotonic(), 0.01)))
        except RuntimeError as error:
            raise _failed(peers, error) from error


def _size(message: _Message) -> int:
    return sum(aligned(transfer.nbytes) for transfer in message[:-1]) + message[-1].nbytes


def _pack(message: _Message, buffer: torch.Tensor) -> torch.Tensor:
    for transfer, slot in _slots(message, buffer):
        copy(slot, transfer.shards[0].view(transfer.box))  # Costs nothing if the two are the same memory.
    return buffer


def _unpack(message: _Message, buffer: torch.Tensor) -> None:
    for transfer, slot in _slots(message, buffer):
        deliver(transfer.box, slot, transfer.shards)


def _failed(peers: str, error: Exception) -> TransferError:
    return TransferError(f"The exchange with {peers} failed: {error}. Check that rank's log, and the network.")


def _messages(transfers: Iterable[Transfer], bucket_bytes: int) -> Iterator[list[Transfer]]:
    """Large transfers are cut to the size of a bucket, and small ones share one."""
    small: list[Transfer] = []
    size = 0
    for transfer in transfers:
        if transfer.nbytes >= min(_ALONE_BYTES, bucket_bytes):
            for box in transfer.box.blocks(bucket_bytes // transfer.dtype.itemsize):
                yield [transfer._replace(box=box)]
            continue
        if size + transfer.nbytes > bucket_bytes:
            yield small
            small, size = [], 0
        small.append(transfer)
        size += aligned(transfer.nbytes)
    if small:
        yield small


def _slots(message: Sequence[Transfer], buffer: torch.Tensor) -> Iterator[tuple[Transfer, torch.Tensor]]:
    start = 0
    for transfer in message:
        yield transfer, carve(buffer, start, transfer.dtype, transfer.box.shape)
        start += aligned(transfer.nbytes)
