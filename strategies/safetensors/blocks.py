"""A rank's shards as the blocks of bytes that a file is written from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ckpt.core.manifest import BLOCK_BYTES
from ckpt.core.memory import bytes_of
from ckpt.core.shard import ShardedTensor


def blocks_of(shards: Sequence[ShardedTensor]) -> Iterator[memoryview]:
    for shard in shards:
        if shard.data is not None and 0 < shard.data.nbytes <= BLOCK_BYTES:
            yield bytes_of(shard.data)
            continue
        for block in shard.box.blocks(BLOCK_BYTES // shard.dtype.itemsize):
            yield bytes_of(shard.view(block))
