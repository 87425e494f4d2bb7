"""Reads stored blocks into shards: neighbours in one request, on several threads, in bounded memory."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

import torch

from ckpt.core.box import Box
from ckpt.core.devices import Scratch, devices_of, on_device, synchronize
from ckpt.core.memory import aligned, bytes_of, carve, is_dense
from ckpt.core.shard import ShardedTensor, deliver
from ckpt.storage import Storage
from ckpt.storage.parallel import take

_SCRATCH_BYTES = 160 << 20  # Of all threads, unless a block each is more.
_PADDING_BYTES = 64 << 10


class BlockFile(Protocol):
    """A file from which blocks are read and verified."""

    url: str

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None: ...

    def verify(self, block: int, offset: int, data: memoryview, key: str) -> None:
        """Raise unless `data`, which was read from `offset`, is that block, or can be made so."""


class BlockRead(NamedTuple):
    """A box that is stored in row-major order at `offset`, and the shards that overlap it."""

    file: BlockFile
    offset: int
    nbytes: int
    number: int
    box: Box
    dtype: torch.dtype
    targets: Sequence[ShardedTensor]


def read_blocks(reads: Sequence[BlockRead], storage: Storage | None, on_progress: Callable[[int, int], object]) -> None:
    """Read and verify the blocks, and copy each into its targets.

    The requests are as many at a time, and as large, as suits `storage`. Without one, they run on the caller's thread.
    """
    threads, most_bytes = (storage.read_threads, storage.read_bytes) if storage else (1, Storage.read_bytes)
    devices = devices_of(target.view() for read in reads for target in read.targets)
    # The threads copy on their own streams, which must not overtake work that the caller has queued.
    synchronize(devices)
    device, total = next(iter(devices), None), sum(read.nbytes for read in reads)
    most_scratch = min(most_bytes, _SCRATCH_BYTES // threads) + _PADDING_BYTES
    waiting = deque(_requests(reads, most_bytes))

    def work() -> None:
        try:
            with on_device(device), torch.inference_mode():  # That mode may write to any tensor, however it was made.
                reader = _Reader(devices, scratch, most_scratch)
                while request := take(waiting):
                    reader.run(request)
                    on_progress(request[-1].offset + request[-1].nbytes - request[0].offset, 0)
        finally:
            waiting.clear()  # After a failure, no further request begins.

    on_progress(0, total)
    # With room to align the blocks of a full request, so that a thread seldom has to pin again.
    scratch = Scratch(min(total + _PADDING_BYTES, most_scratch), device)
    with scratch, ThreadPoolExecutor(threads, thread_name_prefix="ckpt-read") as pool:
        helpers = [pool.submit(work) for _ in range(min(threads, len(waiting)) - 1)]
        work()
        for helper in helpers:
            helper.result()


class _Reader:
    """One thread's scratch memory and streams. While it waits for a transfer to a device, the others read."""

    def __init__(self, devices: Collection[torch.device], scratch: Scratch, most_scratch: int) -> None:
        self._streams = [torch.Stream(device) for device in devices]
        self._scratch, self._most_scratch = scratch, most_scratch

    def run(self, request: list[BlockRead]) -> None:
        places = [_in_place(read) for read in request]
        needed = sum(aligned(read.nbytes) for read, place in zip(request, places, strict=True) if place is None)
        if needed > self._most_scratch and (half := len(request) // 2):
            self.run(request[:half])
            self.run(request[half:])
            return
        landed, start = [], 0
        for read, place in zip(request, places, strict=True):
            landed.append(
                carve(self._scratch.take(needed), start, read.dtype, read.box.shape) if place is None else place
            )
            start += aligned(read.nbytes) if place is None else 0
        buffers = [bytes_of(tensor) for tensor in landed]
        request[0].file.read_into(request[0].offset, buffers)
        with contextlib.ExitStack() as streams:
            for stream in self._streams:
                streams.callback(stream.synchronize)  # Before the scratch memory is used again.
                streams.enter_context(stream)
            for read, place, tensor, buffer in zip(request, places, landed, buffers, strict=True):
                read.file.verify(read.number, read.offset, buffer, read.targets[0].key)
                if place is None or len(read.targets) > 1:
                    deliver(read.box, tensor, read.targets if place is None else read.targets[1:], non_blocking=True)


def _in_place(read: BlockRead) -> torch.Tensor | None:
    """The first target's own memory for the block, if the stored bytes can go straight there."""
    target = read.targets[0]
    if target.box is read.box or target.box.intersect(read.box) == read.box:
        view = target.view(read.box)
        if view.dtype == read.dtype and view.is_cpu and is_dense(view):
            return view
    return None


def _requests(reads: Sequence[BlockRead], most_bytes: int) -> Iterator[list[BlockRead]]:
    request: list[BlockRead] = []
    for read in sorted(reads, key=lambda read: (read.file.url, read.offset)):
        if request and (
            read.file is not request[0].file
            or read.offset != request[-1].offset + request[-1].nbytes
            or read.offset + read.nbytes - request[0].offset > most_bytes
        ):
            yield request
            request = []
        request.append(read)
    if request:
        yield request
