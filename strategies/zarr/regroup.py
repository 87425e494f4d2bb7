"""Moves the ragged edges of shards to one owner for each chunk, where their own cuts would give tiny chunks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ckpt.core.box import Box, BoxIndex, Shape, tiling_fault
from ckpt.core.context import Call
from ckpt.core.dtypes import ITEMSIZE
from ckpt.core.manifest import BLOCK_BYTES
from ckpt.core.shard import ShardedTensor, is_main_replica
from ckpt.strategies.exchange import Exchange, Parcel, deliver
from ckpt.strategies.inventory import Family, Inventory, Report, survey
from ckpt.strategies.zarr.grid import Grid

_TOLERATED = 4  # A grid may have this many times the chunks that the shards would need without one.
_SMALL_BYTES = 256 << 10


@dataclass(frozen=True, slots=True)
class Moves:
    """One rank's part in regrouping tensors that are laid out alike."""

    keys: tuple[str, ...]
    kept: dict[Box, Box] = field(default_factory=dict)
    """For each of its shards that holds whole chunks, the part that they make up."""
    assembled: list[tuple[Box, list[tuple[Box, int]]]] = field(default_factory=list)
    """The other chunks that it writes, each with the pieces that it lacks and their senders."""
    sent: list[tuple[Box, Box, int]] = field(default_factory=list)
    """A shard, a piece of it, and the receiver."""


def plan_moves(reports: Sequence[Report]) -> tuple[bool, list[list[Moves]]]:
    """Whether any rank sends anything, and each rank's moves. Pure."""
    shares: list[list[Moves]] = [[] for _ in reports]
    for family in survey(reports):
        for rank, moves in _moves_for(family).items():
            shares[rank].append(moves)
    return any(moves.sent for share in shares for moves in share), shares


def regroup(shards: Sequence[ShardedTensor], ranks: Call) -> Sequence[ShardedTensor]:
    """The same tensors, in shards that a grid of reasonable chunks fits. This uses the process group."""
    usable = [shard for shard in shards if shard.data is not None or is_main_replica(shard.replica_id)]
    inventory = Inventory.of_shards(usable)
    cache = ranks.context.plans["zarr moves"]
    traffic, share = cache.get(ranks, "aligning to chunks", inventory, inventory.report, plan_moves)
    held: dict[str, dict[Box, ShardedTensor]] = {key: {} for moves in share for key in moves.keys}
    result = [shard for shard in shards if shard.key not in held]
    for shard in usable:
        if shard.key in held and 0 not in shard.box.shape:
            held[shard.key][shard.box] = shard.with_data(shard.data, 0)

    outgoing: defaultdict[int, list[Parcel]] = defaultdict(list)
    incoming: defaultdict[int, list[Parcel]] = defaultdict(list)
    for moves in share:
        for key in moves.keys:
            mine = held[key]
            result += [mine[box].narrow(part) for box, part in moves.kept.items()]
            for box, piece, receiver in moves.sent:
                outgoing[receiver].append(Parcel(piece, mine[box].dtype, [mine[box]]))
            for box, lacking in moves.assembled:
                chunk = _begin_chunk(box, list(mine.values()))
                result.append(chunk)
                for piece, sender in lacking:
                    incoming[sender].append(Parcel(piece, chunk.dtype, [chunk]))
    if traffic:
        assert ranks.context.group is not None
        ranks.barrier("preparing the chunks")  # No rank waits for data from one that has failed.
        Exchange(ranks.context.group, ranks.timeout).swap(outgoing, incoming)
    return result


def _begin_chunk(box: Box, local: Sequence[ShardedTensor]) -> ShardedTensor:
    chunk = ShardedTensor(local[0].key, None, local[0].dtype, local[0].global_shape, box)
    chunk.init_data()
    for shard in local:
        deliver(shard.box, shard.view(), [chunk])
    return chunk


def _moves_for(family: Family) -> dict[int, Moves]:
    dtype, shape = family.layout()
    replicas = family.replicas()
    writers = [(box, rank) for box, (_, mains) in replicas.items() for rank in mains]
    boxes = [box for box, _ in writers]
    grid = _better_grid(boxes, shape, ITEMSIZE[dtype])
    if grid is None or tiling_fault(boxes, shape):  # The commit refuses gaps and overlaps.
        return {}
    moves = {rank: Moves(family.keys) for rank, _ in family.holders}
    for box, rank in writers:
        if interior := grid.interior(box):
            moves[rank].kept[box] = interior
    index = BoxIndex(boxes)
    for chunk in map(grid.clip, grid.chunks()):
        pieces = [(*writers[position], piece) for position, piece in index.overlaps(chunk)]
        if len(pieces) == 1:
            continue
        # The rank that has most of the chunk gets it. Replicas count, so a replicated tensor needs no traffic.
        has: Counter[int] = Counter()
        writes: Counter[int] = Counter()
        for box, writer, piece in pieces:
            writes[writer] += piece.numel
            has.update(dict.fromkeys(replicas[box][0], piece.numel))
        _, _, owner = max((has[rank], writes[rank], rank) for rank in writes)
        lacking = [(box, writer, piece) for box, writer, piece in pieces if owner not in replicas[box][0]]
        moves[owner].assembled.append((chunk, [(piece, writer) for _, writer, piece in lacking]))
        for box, writer, piece in lacking:
            moves[writer].sent.append((box, piece, owner))
    return moves


def _better_grid(boxes: Sequence[Box], shape: Shape, itemsize: int) -> Grid | None:
    """The grid to regroup to, or None if the one along the boxes' own cuts will do."""
    max_numel = BLOCK_BYTES // itemsize
    needed = sum(-(-box.numel // max_numel) for box in boxes)
    if not boxes or any(not box.fits(shape) for box in boxes):
        return None
    if Grid.along(boxes, shape, max_numel).count <= _TOLERATED * needed:
        return None
    # Only the chunks on a shard's edges are copied, so a shard should hold several.
    largest = max(boxes, key=lambda box: box.numel)
    max_numel = min(max(largest.numel // _TOLERATED, _SMALL_BYTES // itemsize), max_numel)
    return Grid(shape, Grid.along([], largest.shape, max_numel).chunk)
