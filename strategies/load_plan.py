"""Plans a load: who reads what, and who is sent which piece of it. Pure, like the planner that it calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckpt.core.box import Box, BoxIndex
from ckpt.core.dtypes import ITEMSIZE
from ckpt.strategies.inventory import Family, Report, survey
from ckpt.strategies.planner import Batch, ShardDistribution, distribute

ROUND_BYTES = 64 << 20
"""How much a rank reads into scratch memory before it hands that out."""

Pieces = tuple[tuple[Box, tuple[int, ...]], ...]
"""Boxes, each with the ranks that want it."""
Blocks = Callable[[str], Sequence[Box] | None]
"""The boxes in which a key is stored and verified, or None if any box can be read on its own."""


class Transfer(NamedTuple):
    """A box that one rank reads for several."""

    key: str
    box: Box
    dtype: str
    reader: int
    pieces: Pieces
    round: int


@dataclass(frozen=True, slots=True)
class LoadShare:
    """One rank's part in a load."""

    alone: list[tuple[tuple[str, ...], Box, tuple[Box, ...]]] = field(default_factory=list)
    """Keys, a wanted box, and the parts of that box which no other rank has any use for."""
    transfers: list[Transfer] = field(default_factory=list)


def plan_load(
    reports: Sequence[Report], blocks_of: Blocks, *, broadcast: bool
) -> tuple[ShardDistribution, list[LoadShare], int]:
    """The distribution, each rank's share, and the number of rounds. A broadcast involves every rank."""
    shares = [LoadShare() for _ in reports]
    batches: list[Batch] = []
    shared: dict[int, tuple[str, Pieces]] = {}
    for family in _subfamilies(survey(reports), blocks_of):
        dtype = family.holders[0][1].dtype
        wanted = {box: tuple(holders) for box, (holders, _) in family.replicas().items()}
        largest = None if broadcast else ROUND_BYTES // ITEMSIZE[dtype]
        alone: dict[tuple[int, Box], list[Box]] = {}
        for unit, wants in _units(wanted, blocks_of(family.keys[0]), largest).items():
            holders = tuple(sorted({rank for want, _ in wants for rank in wanted[want]}))
            if len(holders) > 1:
                shared[len(batches)] = dtype, tuple((piece, wanted[want]) for want, piece in wants)
            else:
                for want, piece in wants:
                    alone.setdefault((holders[0], want), []).append(piece)
            batches.append(Batch(family.keys, unit, unit.numel * ITEMSIZE[dtype], holders))
        for (rank, want), parts in alone.items():
            complete = sum(part.numel for part in parts) == want.numel
            shares[rank].alone.append((family.keys, want, (want,) if complete else tuple(parts)))

    distribution = distribute(batches, len(reports))
    units = [
        (key, batches[number].box, reader, number)
        for number in shared
        for key, reader in zip(batches[number].keys, distribution.choices[number] or (), strict=True)
    ]
    scratch, round_of = [0] * len(reports), [0] * len(reports)
    for key, box, reader, number in sorted(units):
        (dtype, pieces), batch = shared[number], batches[number]
        # A box that the reader wants whole goes straight into its target, and takes no scratch memory.
        in_place = any(piece == box and reader in ranks for piece, ranks in pieces)
        if not in_place:
            if scratch[reader] and scratch[reader] + batch.nbytes > ROUND_BYTES:
                scratch[reader], round_of[reader] = 0, round_of[reader] + 1
            scratch[reader] += batch.nbytes
        transfer = Transfer(key, box, dtype, reader, pieces, 0 if in_place else round_of[reader])
        for rank in range(len(reports)) if broadcast else batch.holders:
            shares[rank].transfers.append(transfer)
    return distribution, shares, max(round_of) + 1 if units else 0


def _subfamilies(families: Sequence[Family], blocks_of: Blocks) -> list[Family]:
    """Split the families so that within each, all keys are stored alike and all ranks want one dtype."""
    result = []
    for family in families:
        stored_alike: dict[int, tuple[object, list[str]]] = {}
        for key in family.keys:
            blocks = blocks_of(key)
            stored_alike.setdefault(id(blocks), (blocks, []))[1].append(key)
        for layout in dict.fromkeys(holding[:2] for _, holding in family.holders):
            holders = tuple(holder for holder in family.holders if holder[1][:2] == layout)
            result += [Family(tuple(keys), holders) for _, keys in stored_alike.values()]
    return result


def _units(
    wanted: dict[Box, tuple[int, ...]], blocks: Sequence[Box] | None, largest: int | None
) -> dict[Box, list[tuple[Box, Box]]]:
    """The boxes that get one reader each, and for each of them the wanted boxes it serves, with the piece it gives.

    They are the wanted boxes themselves, unless two of those share a stored block, or one is so large that its
    reader would keep the others waiting.
    """
    if blocks is not None:
        index = BoxIndex(blocks)
        users: dict[Box, list[tuple[Box, Box]]] = {}
        for want in wanted:
            for position, piece in index.overlaps(want):
                users.setdefault(blocks[position], []).append((want, piece))
        too_large = largest is not None and any(len(r) > 1 and box.numel > largest for box, r in wanted.items())
        if too_large or any(len(wants) > 1 for wants in users.values()):
            return {block if len(wants) > 1 else wants[0][1]: wants for block, wants in users.items()}
    return {want: [(want, want)] for want in wanted}
