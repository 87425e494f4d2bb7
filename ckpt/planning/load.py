"""Plans a load: who reads what. How it then reaches the others is planned in `exchange`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckpt.core.box import Box, BoxIndex, Shape, tiling_fault
from ckpt.core.dtypes import ITEMSIZE
from ckpt.planning.balance import ShardBatch, ShardDistribution, distribute
from ckpt.planning.exchange import Exchange, Pieces, SharedRead, Topology, compact, plan_broadcasts, plan_exchange
from ckpt.planning.metadata import PackedMetadata, TensorGroup, group_tensors

ON_DEVICE = "on device"
"""The `kind` of a tensor that is wanted on an accelerator."""
_LARGEST_UNIT = 32 << 20
_CUT_BYTES = 4 << 20

Blocks = Callable[[str], Sequence[Box] | None]
"""The boxes in which a key is stored and verified, or None if any box can be read on its own."""
Readers = Callable[[str], Sequence[Sequence[int] | None] | None]
"""For each of those boxes, the ranks that have it on their own disk, if any do."""


class RowBlocks(list[Box]):
    """The blocks of a format without checksums, where a range of whole rows can also be read on its own."""

    def __init__(self, blocks: Iterable[Box], shape: Shape) -> None:
        super().__init__(blocks)
        self.shape = shape


Alone = list[tuple[tuple[str, ...], Box, tuple[Box, ...]]]
"""Keys, a wanted box, and the parts of that box which no other rank has any use for."""


@dataclass(frozen=True, slots=True)
class LoadPlan:
    """What one rank reads for itself, and the shared reads in which its host takes part."""

    alone: Alone
    shared_reads: list[SharedRead]


class _Unit(NamedTuple):
    """What is shared of one batch, apart from the key and the reader."""

    dtype: str
    shape: Shape
    takers: Sequence[int]
    on_device: bool
    cuts: list[tuple[Box, Pieces]]


def plan_load(
    reports: Sequence[PackedMetadata],
    blocks_of: Blocks,
    *,
    broadcast: bool,
    readers_of: Readers | None = None,
    topology: Topology = Topology(),  # noqa: B008
) -> tuple[ShardDistribution, list[LoadPlan], Exchange]:
    """Choose a reader for all that the ranks want, and plan how it reaches the others.

    Returns the readers, each rank's own plan, and what all ranks know of the exchange. With `broadcast`, whatever is
    shared goes to every rank.
    """
    alone: list[Alone] = [[] for _ in reports]
    batches: list[ShardBatch] = []
    shared: dict[int, _Unit] = {}
    all_have_devices = all(any(layout.kind == ON_DEVICE for layout in report.layouts) for report in reports)
    for group, wanted in _subgroups(group_tensors(reports), blocks_of):
        dtype, shape = group.holders[0][1][:2]
        on_device = all_have_devices and all(metadata.kind == ON_DEVICE for _, metadata in group.holders)
        largest = None if broadcast else _LARGEST_UNIT // ITEMSIZE[dtype]
        blocks, readers = blocks_of(group.keys[0]), readers_of(group.keys[0]) if readers_of else None
        if readers:
            topology = topology._replace(reads_anywhere=False)
        cut = _cutter(blocks, ITEMSIZE[dtype], topology.reads_anywhere)
        own: dict[tuple[int, Box], list[Box]] = {}
        for unit, wants, position in _units(wanted, blocks, largest, by_block=readers is not None):
            takers = wanted[wants[0][0]]
            if len(wants) > 1:
                takers = compact(sorted({rank for want, _ in wants for rank in wanted[want]}))
            holders = takers
            if readers and (near := readers[position]):
                # A rank that has the block on its disk reads it, even if only for others.
                holders = compact(sorted(set(near).intersection(takers)) or near)
            if len(takers) > 1 or holders != takers:
                pieces = tuple([(piece, wanted[want]) for want, piece in wants]) if len(wants) > 1 else ()
                boxes = [unit] if broadcast or pieces else cut(unit)
                shared[len(batches)] = _Unit(dtype, shape, takers, on_device, [(box, pieces) for box in boxes])
            else:
                for want, piece in wants:
                    own.setdefault((holders[0], want), []).append(piece)
            batches.append(ShardBatch(group.keys, unit, unit.numel * ITEMSIZE[dtype], holders))
        for (rank, want), parts in own.items():
            complete = sum(part.numel for part in parts) == want.numel
            alone[rank].append((group.keys, want, (want,) if complete else tuple(parts)))

    distribution = distribute(batches, len(reports))
    reads = [
        (SharedRead(key, box, dtype, shape, distribution.rank_for(number, position), takers, on_device), pieces)
        for number, (dtype, shape, takers, on_device, cuts) in shared.items()
        for position, key in enumerate(batches[number].keys)
        for box, pieces in cuts
    ]
    reads.sort(key=lambda item: (item[0].key, item[0].box.offset, item[0].box.shape))
    if broadcast:
        exchange, listed = plan_broadcasts([read for read, _ in reads], len(reports), topology.round_bytes)
        lists = [listed] * len(reports)
    else:
        exchange, lists = plan_exchange(reads, len(reports), topology)
    # Replicas get one and the same share, which is then pickled once.
    common = {id(listed): LoadPlan([], listed) for listed in lists}
    shares = [LoadPlan(own, listed) if own else common[id(listed)] for own, listed in zip(alone, lists, strict=True)]
    return distribution, shares, exchange


def _cutter(blocks: Sequence[Box] | None, itemsize: int, reads_anywhere: bool) -> Callable[[Box], list[Box]]:
    """Cuts a large box along the stored blocks, so that it spreads over rounds. A user's strategy gets whole shards."""
    index = functools.cache(lambda: BoxIndex(blocks or ()))

    def cut(box: Box) -> list[Box]:
        if box.numel * itemsize <= _CUT_BYTES or (blocks is None and not reads_anywhere):
            return [box]
        if blocks is None:
            return box.blocks(_CUT_BYTES // itemsize)
        parts = [part for _, part in index().overlaps(box)]
        return [box] if tiling_fault([part.within(box) for part in parts], box.shape) else parts  # Its read says why.

    return cut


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
            wanted = {box: compact(ranks) for box, (ranks, _) in TensorGroup((), holders).replicas().items()}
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
