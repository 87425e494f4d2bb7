"""Plans a load: who reads what, and who is sent which piece of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckpt.core.box import Box, BoxIndex, Shape
from ckpt.core.dtypes import ITEMSIZE
from ckpt.planning.balance import ShardBatch, ShardDistribution, distribute
from ckpt.planning.metadata import PackedMetadata, TensorGroup, group_tensors

ROUND_BYTES = 32 << 20
"""How much a rank reads before it hands that out. It reads the next round meanwhile, so it holds two."""

Pieces = tuple[tuple[Box, Sequence[int]], ...]
"""Boxes, each with the ranks that want it."""
Blocks = Callable[[str], Sequence[Box] | None]
"""The boxes in which a key is stored and verified, or None if any box can be read on its own."""
Readers = Callable[[str], Sequence[Sequence[int] | None] | None]
"""For each of those boxes, the ranks that have it on their own disk, if any do."""


class RowBlocks(list[Box]):
    """The blocks of a format without checksums, where a range of whole rows can also be read on its own."""

    def __init__(self, blocks: Iterable[Box], shape: Shape) -> None:
        super().__init__(blocks)
        self.shape = shape


class SharedRead(NamedTuple):
    """A box that one rank reads for several."""

    key: str
    box: Box
    dtype: str
    shape: Shape
    reader: int
    pieces: Pieces
    round: int


@dataclass(frozen=True, slots=True)
class LoadPlan:
    """All that one rank reads, sends and receives in a load."""

    alone: list[tuple[tuple[str, ...], Box, tuple[Box, ...]]] = field(default_factory=list)
    """Keys, a wanted box, and the parts of that box which no other rank has any use for."""
    shared_reads: list[SharedRead] = field(default_factory=list)


def plan_load(
    reports: Sequence[PackedMetadata], blocks_of: Blocks, *, broadcast: bool, readers_of: Readers | None = None
) -> tuple[ShardDistribution, list[LoadPlan], int]:
    """The distribution, each rank's share, and the number of rounds. A broadcast involves every rank."""
    shares = [LoadPlan() for _ in reports]
    batches: list[ShardBatch] = []
    shared: dict[int, tuple[str, Shape, Pieces, Sequence[int]]] = {}
    for group, wanted in _subgroups(group_tensors(reports), blocks_of):
        dtype, shape = group.holders[0][1][:2]
        largest = None if broadcast else ROUND_BYTES // ITEMSIZE[dtype]
        blocks, readers = blocks_of(group.keys[0]), readers_of(group.keys[0]) if readers_of else None
        alone: dict[tuple[int, Box], list[Box]] = {}
        for unit, wants, position in _units(wanted, blocks, largest, by_block=readers is not None):
            takers = wanted[wants[0][0]]
            if len(wants) > 1:
                takers = _compact(sorted({rank for want, _ in wants for rank in wanted[want]}))
            holders = takers
            if readers and (near := readers[position]):
                # A rank that has the block on its disk reads it, even if only for others.
                holders = _compact(sorted(set(near).intersection(takers)) or near)
            if len(takers) > 1 or holders != takers:
                shared[len(batches)] = dtype, shape, tuple([(piece, wanted[want]) for want, piece in wants]), takers
            else:
                for want, piece in wants:
                    alone.setdefault((holders[0], want), []).append(piece)
            batches.append(ShardBatch(group.keys, unit, unit.numel * ITEMSIZE[dtype], holders))
        for (rank, want), parts in alone.items():
            complete = sum(part.numel for part in parts) == want.numel
            shares[rank].alone.append((group.keys, want, (want,) if complete else tuple(parts)))

    distribution = distribute(batches, len(reports))
    units = [
        (key, batches[number].box.offset, batches[number].box.shape, distribution.rank_for(number, position), number)
        for number in shared
        for position, key in enumerate(batches[number].keys)
    ]
    filled, round_of = [0] * len(reports), [0] * len(reports)
    shared_reads: list[SharedRead] = []
    audiences: dict[Sequence[int], list[int]] = {}
    for key, _, _, reader, number in sorted(units):
        (dtype, shape, pieces, takers), batch = shared[number], batches[number]
        if filled[reader] and filled[reader] + batch.nbytes > ROUND_BYTES:
            filled[reader], round_of[reader] = 0, round_of[reader] + 1
        filled[reader] += batch.nbytes
        audience = range(len(reports)) if broadcast else takers if reader in takers else (*takers, reader)
        audiences.setdefault(audience, []).append(len(shared_reads))
        shared_reads.append(SharedRead(key, batch.box, dtype, shape, reader, pieces, round_of[reader]))
    return distribution, _with_shared_reads(shares, shared_reads, audiences), max(round_of) + 1 if units else 0


def _with_shared_reads(
    shares: Sequence[LoadPlan], shared_reads: Sequence[SharedRead], audiences: dict[Sequence[int], list[int]]
) -> list[LoadPlan]:
    """Replicas take part in the same shared reads, and get one and the same share, which is built and pickled once."""
    member_of: list[list[int]] = [[] for _ in shares]
    for number, audience in enumerate(audiences):
        for rank in audience:
            member_of[rank].append(number)
    positions = list(audiences.values())
    common: dict[tuple[int, ...], LoadPlan] = {}
    result = []
    for share, numbers in zip(shares, map(tuple, member_of), strict=True):
        if numbers not in common:
            common[numbers] = LoadPlan([], [shared_reads[i] for i in sorted(i for n in numbers for i in positions[n])])
        result.append(LoadPlan(share.alone, common[numbers].shared_reads) if share.alone else common[numbers])
    return result


def _compact(ranks: Sequence[int]) -> Sequence[int]:
    """Evenly spaced ranks as a range, which takes as long to hash, search and send however many they are."""
    if len(ranks) > 2 and ranks[1] > ranks[0]:
        spaced = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])
        if len(spaced) == len(ranks) and tuple(spaced) == tuple(ranks):
            return spaced
    return tuple(ranks)


def _subgroups(groups: Sequence[TensorGroup], blocks_of: Blocks) -> list[tuple[TensorGroup, dict[Box, Sequence[int]]]]:
    """Groups whose keys are stored alike and wanted in one dtype, each with the ranks that want each box."""
    result = []
    for group in groups:
        stored_alike: dict[int, tuple[object, list[str]]] = {}
        for key in group.keys:
            blocks = blocks_of(key)
            stored_alike.setdefault(id(blocks), (blocks, []))[1].append(key)
        for layout in dict.fromkeys(metadata[:2] for _, metadata in group.holders):
            holders = tuple(holder for holder in group.holders if holder[1][:2] == layout)
            wanted = {box: _compact(ranks) for box, (ranks, _) in TensorGroup((), holders).replicas().items()}
            result += [(TensorGroup(tuple(keys), holders), wanted) for _, keys in stored_alike.values()]
    return result


def _units(
    wanted: dict[Box, Sequence[int]], blocks: Sequence[Box] | None, largest: int | None, by_block: bool
) -> list[tuple[Box, list[tuple[Box, Box]], int]]:
    """The boxes that get one reader each: with the wanted boxes it serves and the piece it gives each, and its block.

    They are the wanted boxes themselves, unless two of those share a stored block, or one is so large that its
    reader would keep the others waiting.
    """
    if isinstance(blocks, RowBlocks) and all(want.shape[1:] == blocks.shape[1:] for want in wanted):
        blocks = None
    if blocks is not None:
        index = BoxIndex(blocks)
        users: dict[int, list[tuple[Box, Box]]] = {}
        for want in wanted:
            for position, piece in index.overlaps(want):
                users.setdefault(position, []).append((want, piece))
        too_large = largest is not None and any(len(r) > 1 and box.numel > largest for box, r in wanted.items())
        if by_block or too_large or any(len(wants) > 1 for wants in users.values()):
            return [(blocks[i] if len(wants) > 1 else wants[0][1], wants, i) for i, wants in users.items()]
    return [(want, [(want, want)], -1) for want in wanted]
