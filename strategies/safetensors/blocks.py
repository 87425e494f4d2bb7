"""A rank's shards as the blocks of bytes that a file is written from."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator, Sequence

import torch

from ckpt.core.buffers import in_batches
from ckpt.core.devices import devices_of, pinned
from ckpt.core.manifest import BLOCK_BYTES
from ckpt.core.memory import aligned, bytes_of, carve, copy, host_bytes
from ckpt.core.shard import ShardedTensor

_BATCH_BYTES = 4 * BLOCK_BYTES


def blocks_of(shards: Sequence[ShardedTensor]) -> Generator[memoryview, None, None]:
    """The blocks in order. Each is valid until the next is asked for."""
    devices = devices_of(shard.data for shard in shards if shard.data is not None)
    if not devices or (len(shards) == 1 and shards[0].nbytes <= BLOCK_BYTES):  # One copy is not worth pinning for.
        yield from map(bytes_of, _blocks(shards))
    else:
        yield from _through_pinned_memory(list(_blocks(shards)), devices)


def _blocks(shards: Sequence[ShardedTensor]) -> Iterator[torch.Tensor]:
    for shard in shards:
        if shard.data is not None and 0 < shard.data.nbytes <= BLOCK_BYTES:
            yield shard.data
        else:
            yield from map(shard.view, shard.box.blocks(BLOCK_BYTES // shard.dtype.itemsize))


def _through_pinned_memory(blocks: Sequence[torch.Tensor], devices: Sequence[torch.device]) -> Iterator[memoryview]:
    """Copies batches into the two halves of a pinned buffer, on the caller's streams: one while the other is used."""
    size = sum(aligned(block.nbytes) for block in blocks)
    buffer = host_bytes(size if size <= _BATCH_BYTES else 2 * _BATCH_BYTES)
    streams = [torch.accelerator.current_stream(device) for device in devices]

    def begin(batch: list[torch.Tensor], start: int) -> Iterator[torch.Tensor]:
        for block in batch:
            yield block if block.is_cpu else copy(carve(buffer, start, block.dtype, block.shape), block, True)
            start += aligned(block.nbytes)

    batches = in_batches(blocks, lambda block: aligned(block.nbytes), _BATCH_BYTES)
    arrived: list[torch.Tensor] = []
    with pinned(buffer, devices[0]):
        for batch, start in zip(batches, itertools.cycle((0, _BATCH_BYTES))):
            try:
                coming = list(begin(batch, start))
                yield from map(bytes_of, arrived)
            finally:
                for stream in streams:
                    stream.synchronize()
            arrived = coming
        yield from map(bytes_of, arrived)
