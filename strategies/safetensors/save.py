"""Writes a rank's shards and values as one stream, a block at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ckpt.core.manifest import StoredFile
from ckpt.core.memory import DTYPE_NAME
from ckpt.core.shard import ShardedTensor
from ckpt.strategies.base import Destination
from ckpt.strategies.commit import CommittingSaveStrategy
from ckpt.strategies.data_file import Entry, shard_name, write_file
from ckpt.strategies.safetensors.blocks import blocks_of


class SafetensorsSaveStrategy(CommittingSaveStrategy):
    """The writer of the default backend, in which each rank writes its shards to a safetensors file with checksums.

    The files' names carry the save's id, so a save can replace a checkpoint atomically. On its own it writes the
    shards that are main replicas. `FullyParallelSaveStrategyWrapper` spreads that work over the ranks.
    """

    fixed_names = False

    def __init__(self) -> None:
        super().__init__("safetensors", 1)

    def write_shards(self, shards: Sequence[ShardedTensor], destination: Destination) -> list[StoredFile]:
        """Stream this rank's shards and values into one file, and return that file. Without shards it writes none."""
        if not shards:
            return []
        name = f"rank{destination.ranks.rank}-{destination.attempt}.safetensors"
        return [write_tensors(shards, destination, name, destination.blobs)]


def write_tensors(
    shards: Sequence[ShardedTensor], destination: Destination, name: str, blobs: Mapping[str, bytes]
) -> StoredFile:
    """Write a file of shards, followed by `blobs`, which are the rank's values and attachments.

    The blobs are left out, for the commit to write, if one has a shard's name, or if all are empty, which the file's
    `value_bytes` could not show.
    """
    # Safetensors allows no padding, and readers that map the file need aligned tensors: so the widest go first.
    mine = sorted(shards, key=lambda shard: -shard.dtype.itemsize)
    entries = entries_of(mine)
    if not any(blobs.values()) or any(entry.name in blobs for entry in entries):
        blobs = {}
    # A user's strategy may have put other shards in place of the snapshot's.
    are_lasting = destination.is_snapshot and all(shard.data is not None and shard.data.is_cpu for shard in mine)
    rank = destination.ranks.rank
    return write_file(destination.storage, name, "tensors", rank, entries, blocks_of(mine), blobs, are_lasting)


def entries_of(shards: Sequence[ShardedTensor]) -> list[Entry]:
    return [Entry(shard_name(s.key, s.box), DTYPE_NAME[s.dtype], s.box.shape) for s in shards]
