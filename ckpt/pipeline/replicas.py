"""Compares replicas across ranks, so that a checkpoint is never a mix of ranks that have drifted apart."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import xxhash

from ckpt.core.agreement import Ranks
from ckpt.core.box import Box, Shape
from ckpt.core.errors import CheckpointError, name_ranks
from ckpt.core.manifest import BLOCK_BYTES
from ckpt.core.memory import as_integers, bytes_of, sample
from ckpt.core.values import Encoded
from ckpt.state.tensors import SMALL_BYTES

_Item = tuple[str, Shape]


class ReplicaCheck:
    def __init__(self, whole: bool) -> None:
        self._whole = whole
        self._digests: dict[int, dict[_Item, bytes]] = {}
        self._on_device: dict[torch.device, list[tuple[int, _Item, torch.Tensor]]] = {}
        self._may_differ: set[str] = set()

    def add_value(self, cohort: int, key: str, value: Encoded) -> None:
        self._may_differ.add(key)
        self._record(cohort, (key, ()), value.to_bytes())

    def add_tensor(self, cohort: int, key: str, box: Box, data: torch.Tensor, may_differ: bool) -> None:
        if may_differ:
            self._may_differ.add(key)
        if data.nbytes > SMALL_BYTES and self._whole:
            digest = xxhash.xxh3_64()
            for block in box.blocks(BLOCK_BYTES // data.itemsize):
                digest.update(bytes_of(data[block.slices(box)]))
            self._record(cohort, (key, box.offset), digest.digest())
            return
        if data.nbytes > SMALL_BYTES:
            data = sample(data)
        if data.is_cpu:
            self._record(cohort, (key, box.offset), bytes_of(data))
        else:
            flat = as_integers(data).reshape(-1).contiguous().view(torch.uint8)
            self._on_device.setdefault(data.device, []).append((cohort, (key, box.offset), flat))

    def differing(self, ranks: Ranks) -> frozenset[str]:
        """The values and small tensors that differ between ranks. Raises if anything else does.

        While all agree, a rank sends one digest for each cohort, however many tensors it holds.
        """
        for samples in self._on_device.values():  # One transfer, since each waits for the device.
            parts = torch.cat([flat for _, _, flat in samples]).cpu().split([len(flat) for _, _, flat in samples])
            for (cohort, item, _), part in zip(samples, parts, strict=True):
                self._record(cohort, item, bytes_of(part))
        summary = {
            cohort: xxhash.xxh3_64_digest(repr(sorted(items.items())).encode())
            for cohort, items in self._digests.items()
        }
        split = ranks.decide("comparing replicas", summary, _split_cohorts)
        if not split:
            return frozenset()
        details = {
            item: (digest, item[0] in self._may_differ)
            for cohort in split & self._digests.keys()
            for item, digest in self._digests[cohort].items()
        }
        return ranks.decide("comparing replicas", details, _differing_keys)

    def _record(self, cohort: int, item: _Item, data: bytes | memoryview) -> None:
        self._digests.setdefault(cohort, {})[item] = xxhash.xxh3_64_digest(data)


def _split_cohorts(summaries: Sequence[dict[int, bytes]]) -> set[int]:
    first: dict[int, bytes] = {}
    return {c for summary in summaries for c, digest in summary.items() if first.setdefault(c, digest) != digest}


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
