"""Spreads shards evenly over the ranks that hold them. One pure function serves both save and load."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ckpt.core.box import Box, ShardId
from ckpt.core.dtypes import ITEMSIZE
from ckpt.core.errors import CheckpointError, name_ranks
from ckpt.planning.metadata import PackedMetadata, group_tensors


class ShardBatch(NamedTuple):
    """The same box of each of several tensors: shards of one size, with the same holders."""

    keys: tuple[str, ...]
    box: Box
    nbytes: int
    holders: Sequence[int]
    """A tuple or a range."""


@dataclass(frozen=True)
class ShardDistribution:
    """The rank of a group that writes, or reads, each shard."""

    batches: tuple[ShardBatch, ...]
    choices: tuple[Sequence[int] | None, ...]
    """For each batch, the rank chosen for each key. None where there is only one holder."""

    @cached_property
    def main_rank_for_shard(self) -> dict[ShardId, int]:
        return dict(sorted(self._assignments()))

    @cached_property
    def shards_in_this_group(self) -> frozenset[ShardId]:
        return frozenset(self.main_rank_for_shard)

    def rank_for(self, batch: int, position: int) -> int:
        chosen = self.choices[batch]
        return self.batches[batch].holders[0] if chosen is None else chosen[position]

    def _assignments(self) -> Iterator[tuple[ShardId, int]]:
        for number, (keys, box, _, _) in enumerate(self.batches):
            for position, key in enumerate(keys):
                yield (key, box.offset, box.shape), self.rank_for(number, position)


def distribute(batches: Sequence[ShardBatch], size: int) -> ShardDistribution:
    """Take shards by fewest holders, then largest size, then id, and give each to its least loaded holder."""
    load = [0] * size
    choices: list[list[int] | None] = []
    heap_for: dict[Sequence[int], list[tuple[int, int]]] = {}
    heaps, queue = {}, []
    for number, (keys, box, nbytes, holders) in enumerate(batches):
        if len(holders) == 1:
            load[holders[0]] += nbytes * len(keys)
            choices.append(None)
            continue
        choices.append([0] * len(keys))
        if holders not in heap_for:
            heap_for[holders] = [(0, rank) for rank in sorted(holders)]
        heaps[number] = heap_for[holders]
        queue += [(len(holders), -nbytes, key, box.offset, box.shape, number, i) for i, key in enumerate(keys)]
    for _, negative_size, _, _, _, number, position in sorted(queue):
        heap = heaps[number]
        # Loads only grow, so an entry that is out of date can be corrected when it comes to the top.
        while heap[0][0] != load[rank := heap[0][1]]:
            heapq.heapreplace(heap, (load[rank], rank))
        load[rank] -= negative_size
        choices[number][position] = rank  # type: ignore[index]
    return ShardDistribution(tuple(batches), tuple(choices))


WriterShare = list[tuple[tuple[str, ...], Box]]
"""The shards that one rank writes: for each box, the keys."""


def plan_writers(reports: Sequence[PackedMetadata]) -> tuple[ShardDistribution, list[WriterShare]]:
    """Distribute the shards whose main replica is among these ranks, as the public wrapper does."""
    batches = []
    for group in group_tensors(reports):
        itemsize = ITEMSIZE[group.layout()[0]]
        for box, (holders, mains) in group.replicas().items():
            if len(mains) > 1:
                raise CheckpointError(
                    f"Cannot save {group.keys[0]!r}: the shard {box} has replica_id 0 on {name_ranks(mains)}, so "
                    "these overlap. Give each further copy another replica_id. Nothing was written."
                )
            if mains:
                batches.append(ShardBatch(group.keys, box, box.numel * itemsize, holders))
    distribution = distribute(batches, len(reports))
    shares: list[WriterShare] = [[] for _ in reports]
    for batch, chosen in zip(batches, distribution.choices, strict=True):
        if chosen is None:
            shares[batch.holders[0]].append((batch.keys, batch.box))
            continue
        keys_of: dict[int, list[str]] = {}
        for key, rank in zip(batch.keys, chosen, strict=True):
            keys_of.setdefault(rank, []).append(key)
        for rank, keys in keys_of.items():
            shares[rank].append((tuple(keys), batch.box))
    return distribution, shares
