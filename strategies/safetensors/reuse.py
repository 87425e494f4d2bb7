"""Writes a rank's shards such that those which stay the same have files of their own, for later saves to reuse."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate
from string import ascii_lowercase

import xxhash

from ckpt.core.manifest import StoredFile
from ckpt.core.shard import ShardedTensor
from ckpt.strategies.base import Destination
from ckpt.strategies.data_file import file_head, shard_name
from ckpt.strategies.safetensors.baseline import Baseline
from ckpt.strategies.safetensors.blocks import blocks_of
from ckpt.strategies.safetensors.save import SafetensorsSaveStrategy, entries_of, write_tensors

_SLIGHT_SHARE = 0.002
_MAX_REUSED = 3  # With the three that a save may add, this bounds a rank's files, and so the manifest.


class ReusingSaveStrategy(SafetensorsSaveStrategy):
    """The default backend, for one save that takes unchanged files from `baseline`. Content alone decides which.

    `frozen` are the keys that are expected to stay the same. They are set apart before any save has shown that.
    """

    def __init__(self, baseline: Baseline, frozen: Collection[str]) -> None:
        super().__init__()
        self.baseline, self.frozen = baseline, frozen

    def write_shards(self, shards: Sequence[ShardedTensor], destination: Destination) -> list[StoredFile]:
        left = {shard_name(shard.key, shard.box): shard for shard in shards}
        files: list[StoredFile] = []
        unchanged: dict[str, bool] = {}
        parts = iter(["", *(f".{letter}" for letter in ascii_lowercase)])

        def next_name() -> str:
            """Never one that a copy has been tried under, since that may still land."""
            return f"rank{destination.ranks.rank}-{destination.attempt}{next(parts)}.safetensors"

        for stored, index in self.baseline.indexes():
            for name in index.extents.keys() & left.keys():
                unchanged[name] = index.has_digests(name, map(xxhash.xxh3_64_digest, blocks_of([left[name]])))
            if len(files) < _MAX_REUSED and not stored.has_values and all(map(unchanged.get, index.extents)):
                file = replace(stored, name=next_name())
                head, _, _ = file_head(entries_of([left[name] for name in index.extents]))
                if head == index.head and self.baseline.provide(file, destination.storage):
                    files.append(file)
                    for name in index.extents:
                        del left[name]

        groups: dict[str, list[ShardedTensor]] = {"frozen": [], "resting": [], "changing": []}
        slight = _slight(shards)
        for name, shard in left.items():
            is_frozen = shard.key in self.frozen
            stays = unchanged.get(name, is_frozen) and shard not in slight
            kind = "changing" if not stays else "frozen" if is_frozen else "resting"
            groups[kind].append(shard)
        for kind, group in groups.items():
            if group:  # Values differ from save to save, so they would spoil a file that is to be reused.
                blobs = destination.blobs if kind == "changing" else {}
                files.append(write_tensors(group, destination, next_name(), blobs))
        return files


def _slight(shards: Sequence[ShardedTensor]) -> set[ShardedTensor]:
    """The smallest shards. Writing them every time costs less than a large file that one of them spoils."""
    ordered = sorted(shards, key=lambda shard: shard.nbytes)
    totals = list(accumulate(shard.nbytes for shard in ordered))
    return {shard for shard, total in zip(ordered, totals, strict=True) if total <= totals[-1] * _SLIGHT_SHARE}
