"""Plans a save in one pass over all ranks' descriptions: coverage, ties, writers and placements.

Rank 0 runs `plan_save`, whose answer speaks of groups of like tensors. Each rank spells its share out with `own_plan`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ckpt.core.box import Box, Shape, tiling_fault
from ckpt.core.dtypes import ITEMSIZE
from ckpt.core.errors import CheckpointError, name_ranks
from ckpt.core.manifest import Path
from ckpt.planning.balance import ShardBatch, distribute
from ckpt.planning.layout import Layout, Outline, Owners, build_layout
from ckpt.planning.metadata import PackedMetadata, RankMetadata, TensorGroup, group_tensors, pack, unpack

VALUE, OWN, SMALL, PLAIN, SHARDED, EXPLICIT = "value", "own", "small", "plain", "sharded", "explicit"
"""What a key is on one rank: a plain value, its own value, a plain tensor by size, a sharded one, or given shards."""
DRIFTED_PLAIN, DRIFTED_SHARDED = _DRIFTED = "drifted plain", "drifted sharded"
"""A tensor whose replicas differ, so that only the main one may be written."""
_IN_PARTS = SHARDED, EXPLICIT, DRIFTED_SHARDED
_SPLIT_SHARE = 20  # No replicated shard stays larger than this fraction of a rank's even share,
_SPLIT_FLOOR = 256 << 10  # unless it is too small to matter.

PackedDescription = tuple[PackedMetadata, bytes]


@dataclass(frozen=True, slots=True)
class StateDescription:
    """A rank's state without its data. The plan is reused for as long as this stays equal on all ranks."""

    metadata: RankMetadata
    paths: tuple[Path, ...]
    tuples: tuple[Path, ...]
    containers: tuple[str, ...]

    def packed(self) -> PackedDescription:
        return self.metadata.packed(), pack([self.metadata.keys, self.paths, self.tuples, self.containers])


class KeyGroup(NamedTuple):
    """Keys that are alike on every rank, and how they are stored."""

    keys: tuple[str, ...]
    stored_as: Literal["tensor", "value", "own", "tie"]
    tied_to: str | None = None


class GlobalPlan(NamedTuple):
    """The part of rank 0's answer that all ranks get."""

    groups: list[KeyGroup]
    itemize: frozenset[Path] = frozenset()
    """Containers that are one value on some ranks and hold tensors on others. If any, describe again and repeat."""


class BoxRole(NamedTuple):
    """What a rank does with a box that it holds of each key in a group."""

    writes: bool
    replica_group: int | None
    """The number of the set of ranks that hold the box, if there are several, so that they can compare it."""
    parts: int


class RankShare(NamedTuple):
    """The part of rank 0's answer that is one rank's own. Groups go by their position in the global plan."""

    roles: dict[int, dict[Box, BoxRole]]
    elected: list[tuple[int, Box, list[int]]]
    """The parts of replicas that it writes: the group, the part, and the positions of the keys."""
    layout: Layout | None = None


class WriteItem(NamedTuple):
    """One shard that this rank holds, and writes if `replica_id` is 0. It holds no tensor, so it can be cached."""

    key: str
    piece: int | None
    """Its position among the boxes that the rank holds of the key. None for a tensor with no elements."""
    slices: tuple[slice, ...] | None
    """Where it lies in that box, unless it is all of it."""
    dtype: str
    shape: Shape
    box: Box
    replica_id: int


class Replica(NamedTuple):
    """A box or a value that other ranks hold too, and that is compared with theirs at every save."""

    group: int
    key: str
    piece: int | None
    """None for a plain value."""


@dataclass(frozen=True, slots=True)
class SavePlan:
    """All that one rank does in a save. Only rank 0's has the layout."""

    items: tuple[WriteItem, ...]
    values: tuple[str, ...]
    """The values that it writes for all their holders."""
    own: tuple[str, ...]
    """The keys that each rank stores for itself."""
    ties: Mapping[str, str]
    replicas: tuple[Replica, ...]
    """In an order that all their holders share."""
    layout: Layout | None
    itemize: frozenset[Path]


def plan_save(reports: Sequence[PackedDescription], balance: bool) -> tuple[GlobalPlan, list[RankShare]]:
    """Choose how each key is stored and who writes each shard. Returns the answer for all ranks, and one for each.

    Raises on gaps, overlaps and conflicts. Without `balance`, each shard's main replica is the one written.
    """
    shares = [RankShare({}, []) for _ in reports]
    paths, tuples, containers = _merge_trees([packed for _, packed in reports])
    parents = {path[:depth] for path in paths.values() for depth in range(1, len(path))}
    if itemize := frozenset(paths[key] for key in containers if paths[key] in parents):
        return GlobalPlan([], itemize), shares

    groups = group_tensors([metadata for metadata, _ in reports])
    key_groups = _with_ties([KeyGroup(group.keys, _stored_as(group)) for group in groups], groups)
    layouts = {n: groups[n].layout() for n, key_group in enumerate(key_groups) if key_group.stored_as == "tensor"}
    total = sum(len(groups[n].keys) * math.prod(shape) * ITEMSIZE[dtype] for n, (dtype, shape) in layouts.items())
    largest = max(total // len(reports) // _SPLIT_SHARE, _SPLIT_FLOOR)

    batches: list[ShardBatch] = []
    batches_of: dict[int, range] = {}
    replica_groups: dict[tuple[int, ...], int] = {}
    for number, group in enumerate(groups):
        if key_groups[number].stored_as == "own":
            continue
        replicas, first = group.replicas(), len(batches)
        _check_cover(group, replicas)
        itemsize = ITEMSIZE[layouts[number][0]] if number in layouts else 0
        has_drifted = group.holders[0][1].kind in _DRIFTED
        for box, (holders, mains) in replicas.items():
            parts = 1 if has_drifted else min(len(holders), -(-box.numel * itemsize // largest))
            writers = holders if balance and itemsize and not has_drifted else (mains or holders)[:1]
            replica_group = replica_groups.setdefault(holders, len(replica_groups)) if len(holders) > 1 else None
            role = BoxRole(False, replica_group, parts)
            for rank in holders:
                shares[rank].roles.setdefault(number, {})[box] = role
            if len(writers) == 1:
                shares[writers[0]].roles[number][box] = BoxRole(True, replica_group, parts)
            if itemsize:
                batches += [ShardBatch(group.keys, part, part.numel * itemsize, writers) for part in box.split(parts)]
        batches_of[number] = range(first, len(batches))

    choices, placed = distribute(batches, len(reports)).choices, []
    for number, (dtype, shape) in layouts.items():
        chosen = [(batches[i], choices[i]) for i in batches_of[number]]
        placed += [(keys, dtype, shape, owners) for keys, owners in _by_owners(groups[number].keys, chosen)]
        for batch, ranks in chosen:
            positions: dict[int, list[int]] = {}
            for position, rank in enumerate(ranks or ()):
                positions.setdefault(rank, []).append(position)
            for rank, own in positions.items():
                shares[rank].elected.append((number, batch.box, own))

    ties = {key: group.tied_to for group in key_groups if group.tied_to is not None for key in group.keys}
    in_parts = (group for group in groups if any(own.kind in _IN_PARTS for _, own in group.holders))
    outline = Outline(paths, tuples, ties, frozenset(key for group in in_parts for key in group.keys))
    shares[0] = shares[0]._replace(layout=build_layout(placed, len(reports), outline))
    return GlobalPlan(key_groups), shares


def own_plan(description: StateDescription, plan: GlobalPlan, share: RankShare) -> SavePlan:
    """Expand rank 0's answer, which speaks of groups of keys, into this rank's list of shards and values."""
    number_of = {key: number for number, group in enumerate(plan.groups) for key in group.keys}
    elected = {(plan.groups[number].keys[i], part) for number, part, positions in share.elected for i in positions}
    items, values, own, ties = [], [], [], {}
    replicas: list[tuple[tuple[str, Shape], Replica]] = []
    keys = () if plan.itemize else description.metadata.keys
    for key, position in zip(keys, description.metadata.layout_of, strict=False):
        dtype, shape, pieces, kind, _ = description.metadata.layouts[position]
        _, stored_as, tied_to = plan.groups[number_of[key]]
        if stored_as == "own":
            own.append(key)
        elif tied_to is not None:
            ties[key] = tied_to
        elif stored_as == "value":
            (role,) = share.roles[number_of[key]].values()
            values += [key] if role.writes else []
            replicas += [] if role.replica_group is None else [((key, ()), Replica(role.replica_group, key, None))]
        elif 0 in shape:
            items.append(WriteItem(key, None, None, dtype, shape, Box.whole(shape), 0))
        else:
            # A rank may hold one box twice.
            firsts: dict[Box, int] = {}
            for piece, (box, is_main) in enumerate(pieces):
                if box not in firsts or (is_main and not pieces[firsts[box]][1]):
                    firsts[box] = piece
            for box, piece in firsts.items():
                role = share.roles[number_of[key]][box]
                if role.replica_group is not None:
                    replicas.append(((key, box.offset), Replica(role.replica_group, key, piece)))
                if kind in _DRIFTED and not role.writes:  # A strategy that chooses writers must not be offered it.
                    continue
                for part in box.split(role.parts):
                    index, writes = None if part is box else part.slices(box), role.writes or (key, part) in elected
                    items.append(WriteItem(key, piece, index, dtype, shape, part, 0 if writes else 1))
    in_order = tuple([replica for _, replica in sorted(replicas)])
    return SavePlan(tuple(items), tuple(values), tuple(own), ties, in_order, share.layout, plan.itemize)


def _with_ties(key_groups: list[KeyGroup], groups: Sequence[TensorGroup]) -> list[KeyGroup]:
    tensors = {key for key_group in key_groups if key_group.stored_as == "tensor" for key in key_group.keys}
    for number, group in enumerate(groups):
        if key_groups[number].stored_as == "tensor" and (tied_to := group.tied_to()) in tensors:
            group.layout()  # Raises if its holders disagree.
            key_groups[number] = KeyGroup(group.keys, "tie", tied_to)
    return key_groups


def _by_owners(
    keys: Sequence[str], chosen: Sequence[tuple[ShardBatch, Sequence[int] | None]]
) -> Iterator[tuple[Sequence[str], Owners]]:
    """The keys of one group, divided by which ranks were chosen to write their replicas."""
    fixed = [(batch.box, batch.holders[0]) for batch, ranks in chosen if ranks is None]
    spread = {batch.box: ranks for batch, ranks in chosen if ranks is not None}
    alike: dict[tuple[int, ...], list[str]] = {}
    for key, *writers in zip(keys, *spread.values(), strict=True):
        alike.setdefault(tuple(writers), []).append(key)
    return ((own, [*fixed, *zip(spread, ranks, strict=True)]) for ranks, own in alike.items())


def _stored_as(group: TensorGroup) -> Literal["tensor", "value", "own"]:
    kinds = {metadata.kind for _, metadata in group.holders}
    if kinds == {VALUE}:
        return "value"
    if kinds <= {VALUE, OWN, SMALL}:
        alike = kinds == {SMALL} and len({metadata[:2] for _, metadata in group.holders}) == 1
        return "tensor" if alike else "own"
    if plain := [rank for rank, metadata in group.holders if metadata.kind in (VALUE, OWN)]:
        raise CheckpointError(
            f"{group.keys[0]!r} is a plain value on {name_ranks(plain)} and a tensor on others. "
            "Leave the key out where there is no tensor, or wrap it in ckpt.PerRank on all ranks."
        )
    return "tensor"


def _check_cover(group: TensorGroup, replicas: dict[Box, tuple[tuple[int, ...], tuple[int, ...]]]) -> None:
    key, shape = group.keys[0], group.holders[0][1].shape
    explicit = all(metadata.kind == EXPLICIT for _, metadata in group.holders)
    fault = tiling_fault(list(replicas), shape)
    for box, (holders, mains) in replicas.items():
        if not mains and any(metadata.kind == EXPLICIT for _, metadata in group.holders):
            fault = fault or f"the shard {box} of {name_ranks(holders)} has no replica_id 0, which leaves a gap"
        elif explicit and len(mains) > 1:
            fault = fault or f"the shard {box} has replica_id 0 on {name_ranks(mains)}, so these overlap"
    if fault:
        raise CheckpointError(
            f"Cannot save {key!r}: {fault}. The ranks' shards must cover the tensor exactly once, apart from "
            "identical replicas. Nothing was written."
        )


def _merge_trees(packed: Sequence[bytes]) -> tuple[dict[str, Path], tuple[Path, ...], set[str]]:
    def path(names: list[str | int | list[str]]) -> Path:
        return tuple([(name[0],) if isinstance(name, list) else name for name in names])

    paths: dict[str, Path] = {}
    tuples: dict[Path, None] = {}
    containers: set[str] = set()
    for data in dict.fromkeys(packed):
        keys, their_paths, their_tuples, their_containers = unpack(data)
        paths |= {key: path(names) for key, names in zip(keys, their_paths, strict=True) if key not in paths}
        tuples |= dict.fromkeys(map(path, their_tuples))
        containers.update(their_containers)
    return paths, tuple(tuples), containers
