"""The layout of a checkpoint: which rank writes which box. A commit is checked against it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ckpt.core.box import Box, Shape, tiling_fault
from ckpt.core.dtypes import ITEMSIZE
from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Path, TensorEntry
from ckpt.core.placement import Placement, compress, expand
from ckpt.planning.metadata import PackedMetadata, group_tensors

_REGULAR_LENGTH = 32


Owners = Sequence[tuple[Box, int]]
"""The boxes of a tensor, each with the rank that writes it."""


@dataclass(frozen=True, slots=True)
class Outline:
    """The state tree of all ranks together."""

    paths: Mapping[str, Path]
    tuples: tuple[Path, ...] = ()
    ties: Mapping[str, str] = field(default_factory=dict)
    sharded: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Layout:
    """What the manifest will say of the tensors, and how much each rank must have written before the commit."""

    outline: Outline
    tensors: dict[str, TensorEntry]
    regular: tuple[Placement, ...]
    """The placements that are short enough for the manifest. The first is that of a tensor with no data."""
    irregular: tuple[Placement, ...]
    workloads: tuple[tuple[int, int], ...]
    """How many shards and bytes each rank is to write."""

    def without(self, keys: Collection[str]) -> Layout:
        """The same layout for the other tensors. These, and whatever is tied to them, are stored as values."""
        if not (dropped := [self.tensors[key] for key in keys if key in self.tensors]):
            return self
        workloads, placements = list(self.workloads), self.regular + self.irregular
        for entry in dropped:
            for box, rank in expand(placements[entry.placement]):
                workloads[rank] = workloads[rank][0] - 1, workloads[rank][1] - box.numel * ITEMSIZE[entry.dtype]
        tensors = {key: entry for key, entry in self.tensors.items() if (entry.tied_to or key) not in keys}
        return replace(self, tensors=tensors, workloads=tuple(workloads))


def build_layout(
    placed: Sequence[tuple[Sequence[str], str, Shape, Owners]], size: int, outline: Outline | None
) -> Layout:
    """The layout of groups of like tensors, each given as its keys, dtype, shape and owners.

    Without an outline, each key is at the top of the state's tree.
    """
    counts, sizes = [0] * size, [0] * size
    for keys, dtype, _, owners in placed:
        for box, rank in owners:
            counts[rank] += len(keys)
            sizes[rank] += len(keys) * box.numel * ITEMSIZE[dtype]
    placements = [compress(owners) for *_, owners in placed]
    distinct = dict.fromkeys([(), *placements])
    regular = tuple(placement for placement in distinct if len(placement) <= _REGULAR_LENGTH)
    irregular = tuple(placement for placement in distinct if len(placement) > _REGULAR_LENGTH)
    numbers = {placement: number for number, placement in enumerate(regular + irregular)}
    stored: dict[str, tuple[str, Shape, int]] = {}
    for (keys, dtype, shape, _), placement in zip(placed, placements, strict=True):
        stored |= dict.fromkeys(keys, (dtype, shape, numbers[placement]))
    outline = outline or Outline({key: (key,) for key in stored}, sharded=frozenset(stored))
    tensors = {
        key: TensorEntry(path, *found, outline.ties.get(key), key in outline.sharded)
        for key, path in outline.paths.items()
        if (found := stored.get(outline.ties.get(key, key)))
    }
    return Layout(outline, tensors, regular, irregular, tuple(zip(counts, sizes, strict=True)))


def plan_layout(reports: Sequence[PackedMetadata], outline: Outline | None) -> Layout:
    """The layout of shards whose writers a strategy has chosen. Raises unless they cover each tensor exactly once."""
    placed = []
    for group in group_tensors(reports):
        dtype, shape = group.layout()
        owners = [(box, rank) for rank, metadata in group.holders for box, main in metadata.pieces if main]
        if fault := tiling_fault([box for box, _ in owners], shape):
            raise CheckpointError(
                f"Cannot save {group.keys[0]!r}: {fault}. Each element must be in exactly one shard with "
                "replica_id 0. Nothing was written."
            )
        placed.append((group.keys, dtype, shape, owners))
    return build_layout(placed, len(reports), outline)
