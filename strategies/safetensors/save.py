"""Writes a rank's shards as one stream, a block at a time."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt.core.manifest import StoredFile
from ckpt.core.memory import DTYPE_NAME
from ckpt.core.shard import ShardedTensor
from ckpt.strategies.base import Destination
from ckpt.strategies.commit import CommittingSaveStrategy
from ckpt.strategies.data_file import Entry, shard_name, write_file
from ckpt.strategies.safetensors.blocks import blocks_of


class SafetensorsSaveStrategy(CommittingSaveStrategy):
    """The default backend. Its files carry the attempt's id, so a save can replace a checkpoint atomically."""

    fixed_names = False

    def __init__(self) -> None:
        super().__init__("safetensors", 1)

    def write_shards(self, shards: Sequence[ShardedTensor], destination: Destination) -> list[StoredFile]:
        if not shards:
            return []
        return [write_tensors(shards, destination, f"rank{destination.ranks.rank}-{destination.attempt}.safetensors")]


def write_tensors(shards: Sequence[ShardedTensor], destination: Destination, name: str) -> StoredFile:
    # Safetensors allows no padding, and readers that map the file need aligned tensors: so the widest go first.
    mine = sorted(shards, key=lambda shard: -shard.dtype.itemsize)
    return write_file(destination.storage, name, "tensors", destination.ranks.rank, entries_of(mine), blocks_of(mine))


def entries_of(shards: Sequence[ShardedTensor]) -> list[Entry]:
    return [Entry(shard_name(s.key, s.box), DTYPE_NAME[s.dtype], s.box.shape) for s in shards]
