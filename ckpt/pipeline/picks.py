"""Picks out of a rank's state what it writes and what it compares. A repeated save repeats the last one's picks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ckpt.core.box import Box, Shape
from ckpt.core.context import Call
from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Path
from ckpt.core.shard import ReplicaId, ShardedTensor
from ckpt.core.values import Encoded, encode_value
from ckpt.pipeline.census import Census, Roles, describe, take_census
from ckpt.pipeline.replicas import ReplicaCheck
from ckpt.state.flatten import FlatState, flatten
from ckpt.strategies import SaveShardedStrategy
from ckpt.strategies.commit import Contents, Outline
from ckpt.strategies.inventory import Inventory


class _Pick(NamedTuple):
    key: str
    piece: int | None
    """Its position among the boxes that the rank holds of the key. None for a tensor with no elements."""
    part: tuple[slice, ...] | None
    dtype: torch.dtype
    shape: Shape
    box: Box
    replica_id: ReplicaId


@dataclass(slots=True)
class _Picks:
    """Follows from the census alone, and holds no tensors."""

    shards: list[_Pick] = field(default_factory=list)
    compared: list[tuple[int, str, int, bool]] = field(default_factory=list)
    """The cohort, key and piece of each replica, and whether it may differ."""
    values: list[tuple[str, bool, int | None]] = field(default_factory=list)
    """Each key, whether this rank writes it, and its cohort."""
    elected_for: object = None
    elected: list[_Pick] = field(default_factory=list)
    inventory: Inventory | None = None


def agree_on_contents(
    state: object, ranks: Call, strategy: SaveShardedStrategy, is_stock: bool, whole_replicas: bool
) -> Contents:
    """This rank's shards, of which all ranks together write each once, and the values that it writes.

    A stock strategy elects the same writers for the same shards, so it is asked only when those change.
    """
    flat, census, roles, outline, memo = _census(state, ranks)
    if "picks" not in memo:
        memo["picks"] = _pick(flat, census, roles)
    picks: _Picks = memo["picks"]

    check = ReplicaCheck(whole_replicas)
    for key, _, cohort in picks.values:
        if cohort is not None:
            check.add_value(cohort, key, flat.values[key])
    for cohort, key, piece, may_differ in picks.compared:
        check.add_tensor(cohort, key, *_pieces(flat, key)[piece], may_differ)
    differing = check.differing(ranks)

    values = {key: flat.values[key] for key, main, _ in picks.values if main and key not in differing}
    own_values = _own_values(flat, census, differing)
    election = (strategy.backend, differing) if is_stock else None
    if ranks.decide("electing writers", election is not None and election == picks.elected_for, all):
        return Contents(_shards(flat, picks.elected), values, own_values, outline, inventory=picks.inventory)
    candidates = [pick for pick in picks.shards if pick.key not in differing]
    shards = strategy.elect(_shards(flat, candidates), ranks)
    picks.elected_for = picks.inventory = None
    if is_stock and [(s.key, s.box) for s in shards] == [(pick.key, pick.box) for pick in candidates]:
        picks.elected = [pick._replace(replica_id=s.replica_id) for pick, s in zip(candidates, shards, strict=True)]
        picks.elected_for, picks.inventory = election, Inventory.of_shards(shards)
    return Contents(shards, values, own_values, outline, inventory=picks.inventory)


def _census(state: object, ranks: Call) -> tuple[FlatState, Census, Roles, Outline, dict[str, Any]]:
    itemized: frozenset[Path] = frozenset()
    while True:
        flat = flatten(state, itemized)
        description = describe(flat)
        cache = ranks.context.plans[f"census {len(itemized)}"]
        census, (roles, outline) = cache.get(ranks, "planning", description, description.report, take_census)
        if census.itemize <= itemized and census.itemize:
            raise CheckpointError(f"The ranks hold different kinds of thing at {min(census.itemize, key=repr)}.")
        if not census.itemize:
            return flat, census, roles, outline or Outline(), cache.derived
        itemized |= census.itemize


def _pick(flat: FlatState, census: Census, roles: Roles) -> _Picks:
    number_of = {key: number for number, verdict in enumerate(census.verdicts) for key in verdict.keys}
    picks = _Picks()
    for key in flat.paths:
        number = number_of[key]
        if census.verdicts[number].stored_as == "value":
            (role,) = roles[number].values()
            picks.values.append((key, role.main, role.cohort))
        if census.verdicts[number].stored_as != "tensor":
            continue
        local = flat.tensors.get(key)
        dtype, shape = (
            (local.dtype, local.shape) if local else (flat.shards[key][0].dtype, flat.shards[key][0].global_shape)
        )
        pieces, seen = _pieces(flat, key), set()
        if not pieces and (0 in shape or local is None):
            empty = Box.whole(shape) if local else flat.shards[key][0].box
            picks.shards.append(_Pick(key, None, None, dtype, shape, empty, 0))
        for piece, (box, _) in enumerate(pieces):
            if box in seen:
                continue
            seen.add(box)
            main, cohort, parts = roles[number][box]
            if cohort is not None:
                picks.compared.append((cohort, key, piece, local is not None and local.is_small))
            for part in box.split(parts):
                index = None if part is box else part.slices(box)
                picks.shards.append(_Pick(key, piece, index, dtype, shape, part, 0 if main else 1))
    return picks


def _pieces(flat: FlatState, key: str) -> Sequence[tuple[Box, torch.Tensor]]:
    if (local := flat.tensors.get(key)) is not None:
        return local.pieces
    return [(shard.box, shard.view()) for shard in flat.shards[key] if 0 not in shard.box.shape]


def _shards(flat: FlatState, picks: Sequence[_Pick]) -> list[ShardedTensor]:
    shards: list[ShardedTensor] = []
    last: str | None = None
    pieces: Sequence[tuple[Box, torch.Tensor]] = ()
    for key, piece, part, dtype, shape, box, replica_id in picks:
        if key is not last:
            last, pieces = key, _pieces(flat, key)
        data = torch.empty(box.shape, dtype=dtype, device="cpu") if piece is None else pieces[piece][1]
        shards.append(ShardedTensor(key, data if part is None else data[part], dtype, shape, box, replica_id))
    return shards


def _own_values(flat: FlatState, census: Census, differing: frozenset[str]) -> dict[str, Encoded]:
    own_values = dict(flat.own_values)
    for verdict in census.verdicts:
        if differing or verdict.stored_as == "own":
            for key in verdict.keys:
                is_own = verdict.stored_as == "own" or key in differing or verdict.tied_to in differing
                if is_own and key in flat.paths and key not in own_values:
                    own_values[key] = flat.values.get(key) or encode_value(_whole_tensor(flat, key), key)
    return own_values


def _whole_tensor(flat: FlatState, key: str) -> torch.Tensor:
    local = flat.tensors[key]
    return local.pieces[0][1] if local.pieces else torch.empty(local.shape, dtype=local.dtype, device="cpu")
