"""Compares replicas across ranks, so that a checkpoint is never a mix of ranks that have drifted apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
import xxhash

from ckpt.core.box import Box, Shape
from ckpt.core.errors import CheckpointError, name_ranks
from ckpt.core.manifest import BLOCK_BYTES
from ckpt.core.memory import as_integers, bytes_of, sample
from ckpt.distributed.coordinator import Coordinator
from ckpt.planning.save import SavePlan
from ckpt.state.flatten import FlatState
from ckpt.state.tensors import SMALL_BYTES

T = TypeVar("T")
_Item = tuple[str, Shape]
"""A key, and the offset of a box of it."""


class ReplicaSummary(NamedTuple):
    """What a rank says of its replicas, however many they are: one digest for each replica group, and each suspect."""

    groups: dict[int, bytes]
    suspects: dict[str, bytes]


class Comparison(NamedTuple):
    """The replica groups and the suspects on which the ranks disagree."""

    groups: set[int]
    suspects: set[str]


def compare(summaries: Sequence[ReplicaSummary]) -> Comparison:
    return Comparison(_disputed([own.groups for own in summaries]), _disputed([own.suspects for own in summaries]))


class ReplicaDigests:
    """The digests of one rank's replicas. Large ones are judged by a sample, unless `whole`."""

    def __init__(self, flat: FlatState, whole: bool) -> None:
        self._flat, self._whole = flat, whole
        self._digests: dict[tuple[str, int | None], tuple[_Item, bytes]] = {}

    def summary(self, plan: SavePlan) -> ReplicaSummary:
        self._compute([(key, piece) for _, key, piece, _ in plan.replicas if (key, piece) not in self._digests])
        groups: dict[int, list[tuple[_Item, bytes]]] = {}
        suspects = {}
        for group, key, piece, _ in plan.replicas:
            if key in plan.suspects:
                suspects[key] = self._digests[key, piece][1]
            else:
                groups.setdefault(group, []).append(self._digests[key, piece])
        digests = {group: xxhash.xxh3_64_digest(repr(sorted(items)).encode()) for group, items in groups.items()}
        return ReplicaSummary(digests, suspects)

    def differing(self, plan: SavePlan, comparison: Comparison, ranks: Coordinator) -> frozenset[str]:
        """The values and small tensors that differ between ranks. Raises if anything else does."""
        if not comparison.groups:
            return frozenset(comparison.suspects)
        disputed = [
            (self._digests[r.key, r.piece], r.may_differ) for r in plan.replicas if r.group in comparison.groups
        ]
        details = {item: (digest, may_differ) for (item, digest), may_differ in disputed}
        return ranks.decide("comparing replicas", details, _differing_keys) | comparison.suspects

    def _compute(self, replicas: Sequence[tuple[str, int | None]]) -> None:
        on_device: dict[torch.device, list[tuple[str, int, Box, torch.Tensor]]] = {}
        for key, piece in replicas:
            if piece is None:
                self._digests[key, piece] = (key, ()), xxhash.xxh3_64_digest(self._flat.values[key].to_bytes())
                continue
            box, data = self._flat.pieces(key)[piece]
            if data.nbytes > SMALL_BYTES and self._whole:
                digest = xxhash.xxh3_64()
                for block in box.blocks(BLOCK_BYTES // data.itemsize):
                    digest.update(bytes_of(data[block.slices(box)]))
                self._digests[key, piece] = (key, box.offset), digest.digest()
                continue
            data = sample(data) if data.nbytes > SMALL_BYTES else data
            if data.is_cpu:
                self._digests[key, piece] = (key, box.offset), xxhash.xxh3_64_digest(bytes_of(data))
            else:
                row = as_integers(data).reshape(-1).contiguous().view(torch.uint8)
                on_device.setdefault(data.device, []).append((key, piece, box, row))
        for samples in on_device.values():  # One transfer, since each waits for the device.
            parts = torch.cat([row for *_, row in samples]).cpu().split([len(row) for *_, row in samples])
            for (key, piece, box, _), part in zip(samples, parts, strict=True):
                self._digests[key, piece] = (key, box.offset), xxhash.xxh3_64_digest(bytes_of(part))


def _disputed(digests_by_rank: Sequence[dict[T, bytes]]) -> set[T]:
    first: dict[T, bytes] = {}
    return {name for own in digests_by_rank for name, digest in own.items() if first.setdefault(name, digest) != digest}


def _differing_keys(details: Sequence[dict[_Item, tuple[bytes, bool]]]) -> frozenset[str]:
    sides: dict[_Item, dict[bytes, list[int]]] = {}
    strict = set()
    for rank, items in enumerate(details):
        for item, (digest, may_differ) in items.items():
            sides.setdefault(item, {}).setdefault(digest, []).append(rank)
            if not may_differ:
                strict.add(item)
    differing = [item for item, groups in sides.items() if len(groups) > 1]
    if refused := [item for item in differing if item in strict]:
        one, other, *_ = sides[refused[0]].values()
        more = f", and so do {len(refused) - 1} more shards" if len(refused) > 1 else ""
        raise CheckpointError(
            f"{refused[0][0]!r} should be the same on the ranks that hold it, but differs between {name_ranks(one)} "
            f"and {name_ranks(other)}{more}. Nothing was written. If it is sharded, pass a DTensor or a "
            "ckpt.ShardedTensor; if each rank has its own, wrap it in ckpt.PerRank."
        )
    return frozenset(key for key, _ in differing)
