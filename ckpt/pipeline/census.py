"""Puts all ranks' states together into one: who holds what, what is tied, what is replicated. Pure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ckpt.core.box import Box, tiling_fault
from ckpt.core.dtypes import ITEMSIZE
from ckpt.core.errors import CheckpointError, name_ranks
from ckpt.core.manifest import Path
from ckpt.core.memory import DTYPE_NAME
from ckpt.state.flatten import FlatState
from ckpt.state.tensors import find_ties
from ckpt.strategies.commit import Outline
from ckpt.strategies.inventory import Family, Holding, Inventory, Report, pack, survey, unpack

VALUE, OWN, SMALL, PLAIN, SHARDED, EXPLICIT = "value", "own", "small", "plain", "sharded", "explicit"

_SCALAR = ((Box((), ()), True),)
_SPLIT_SHARE = 20  # No replicated shard stays larger than this fraction of a rank's even share,
_SPLIT_FLOOR = 256 << 10  # unless it is too small to matter.


@dataclass(frozen=True, slots=True)
class Description:
    """A rank's state without its data. While it stays equal on all ranks, so does the census."""

    inventory: Inventory
    paths: tuple[Path, ...]
    tuples: tuple[Path, ...]
    containers: tuple[str, ...]

    def report(self) -> tuple[Report, bytes]:
        return self.inventory.report(), pack([self.inventory.keys, self.paths, self.tuples, self.containers])


class Role(NamedTuple):
    """What a rank does with one box that it holds."""

    main: bool
    cohort: int | None
    """Names the set of ranks that hold the box, if there are several, so that they can compare it."""
    parts: int


class Verdict(NamedTuple):
    keys: tuple[str, ...]
    stored_as: Literal["tensor", "value", "own", "tie"]
    tied_to: str | None = None


class Census(NamedTuple):
    verdicts: list[Verdict]
    itemize: frozenset[Path] = frozenset()
    """Containers that are one value on some ranks and hold tensors on others. If any, flatten again and repeat."""


def describe(flat: FlatState) -> Description:
    holdings = dict.fromkeys(flat.paths, Holding("", (), _SCALAR, VALUE))
    holdings |= dict.fromkeys(flat.own_values, Holding("", (), _SCALAR, OWN))
    ties = find_ties(flat.tensors)
    alike: dict[tuple[int, object], Holding] = {}
    for key, local in flat.tensors.items():
        form = (id(local.form), local.dtype) if local.form is not None and key not in ties else (id(local), None)
        if (holding := alike.get(form)) is None:
            kind = SHARDED if local.sharded else SMALL if local.is_small else PLAIN
            pieces = tuple([(box, True) for box, _ in local.pieces])
            holding = alike[form] = Holding(DTYPE_NAME[local.dtype], local.shape, pieces, kind, ties.get(key))
        holdings[key] = holding
    explicit = Inventory.of_shards(shard for shards in flat.shards.values() for shard in shards)
    for key, number in zip(explicit.keys, explicit.holding_of, strict=True):
        holdings[key] = explicit.holdings[number]._replace(kind=EXPLICIT)
    return Description(
        Inventory.of(holdings), tuple(flat.paths.values()), tuple(flat.tuples), tuple(sorted(flat.containers))
    )


Roles = dict[int, dict[Box, Role]]
"""For each verdict, by position, the role of each box that a rank holds."""


def take_census(reports: Sequence[tuple[Report, bytes]]) -> tuple[Census, list[tuple[Roles, Outline | None]]]:
    """The census, and each rank's roles. Rank 0 also gets the outline. Raises on gaps, overlaps and conflicts."""
    paths, tuples, containers = _merge_trees([packed for _, packed in reports])
    parents = {path[:depth] for path in paths.values() for depth in range(1, len(path))}
    if itemize := frozenset(paths[key] for key in containers if paths[key] in parents):
        return Census([], itemize), [({}, None)] * len(reports)
    families = survey([report for report, _ in reports])
    verdicts = [Verdict(family.keys, _stored_as(family)) for family in families]
    tensors = {key for verdict in verdicts if verdict.stored_as == "tensor" for key in verdict.keys}
    total = 0
    for number, family in enumerate(families):
        if verdicts[number].stored_as == "tensor":
            dtype, shape = family.layout()
            if (tied_to := family.tied_to()) in tensors:
                verdicts[number] = Verdict(family.keys, "tie", tied_to)
            else:
                total += len(family.keys) * math.prod(shape) * ITEMSIZE[dtype]
    largest = max(total // len(reports) // _SPLIT_SHARE, _SPLIT_FLOOR)

    roles: list[Roles] = [{} for _ in reports]
    cohorts: dict[tuple[int, ...], int] = {}
    for number, (family, verdict) in enumerate(zip(families, verdicts, strict=True)):
        if verdict.stored_as == "own":
            continue
        replicas = family.replicas()
        dtype, shape, _, kind, _ = family.holders[0][1]
        explicit = all(holding.kind == EXPLICIT for _, holding in family.holders)
        _check_cover(family.keys[0], shape, replicas, explicit)
        for box, (holders, mains) in replicas.items():
            cohort = cohorts.setdefault(holders, len(cohorts)) if len(holders) > 1 else None
            parts = min(len(holders), -(-box.numel * ITEMSIZE.get(dtype, 0) // largest)) if kind != VALUE else 1
            copy = Role(False, cohort, parts)
            for rank in holders:
                roles[rank].setdefault(number, {})[box] = copy
            roles[mains[0]][number][box] = copy._replace(main=True)
    ties = {key: verdict.tied_to for verdict in verdicts if verdict.tied_to is not None for key in verdict.keys}
    in_parts = (f for f in families if any(holding.kind in (SHARDED, EXPLICIT) for _, holding in f.holders))
    outline = Outline(paths, tuples, ties, frozenset(key for family in in_parts for key in family.keys))
    return Census(verdicts), [(own, None if rank else outline) for rank, own in enumerate(roles)]


def _stored_as(family: Family) -> Literal["tensor", "value", "own"]:
    kinds = {holding.kind for _, holding in family.holders}
    if kinds == {VALUE}:
        return "value"
    if kinds <= {VALUE, OWN, SMALL}:
        alike = kinds == {SMALL} and len({holding[:2] for _, holding in family.holders}) == 1
        return "tensor" if alike else "own"
    if plain := [rank for rank, holding in family.holders if holding.kind in (VALUE, OWN)]:
        raise CheckpointError(
            f"{family.keys[0]!r} is a plain value on {name_ranks(plain)} and a tensor on others. "
            "Leave the key out where there is no tensor, or wrap it in ckpt.PerRank on all ranks."
        )
    return "tensor"


def _check_cover(
    key: str, shape: tuple[int, ...], replicas: dict[Box, tuple[tuple[int, ...], tuple[int, ...]]], explicit: bool
) -> None:
    fault = tiling_fault(list(replicas), shape)
    for box, (holders, mains) in replicas.items():
        if not mains:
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
