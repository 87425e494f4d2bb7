"""Moves the ragged edges of shards to one owner for each chunk, where their own cuts would give tiny chunks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ckpt.core.box import Box, BoxIndex, Shape, tiling_fault
from ckpt.core.devices import device_of
from ckpt.core.dtypes import ITEMSIZE
from ckpt.core.manifest import BLOCK_BYTES
from ckpt.core.shard import ShardedTensor, deliver, is_main_replica
from ckpt.distributed.coordinator import Coordinator
from ckpt.distributed.transport.messages import Transfer
from ckpt.distributed.transport.network import open_network, sending_device
from ckpt.planning.metadata import PackedMetadata, TensorGroup, group_tensors
from ckpt.strategies.base import describe_shards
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


def plan_moves(reports: Sequence[PackedMetadata]) -> tuple[bool, list[list[Moves]]]:
    """Whether any rank sends anything, and each rank's moves. Pure."""
    shares: list[list[Moves]] = [[] for _ in reports]
    for group in group_tensors(reports):
        for rank, moves in _moves_for(group).items():
            shares[rank].append(moves)
    return any(moves.sent for share in shares for moves in share), shares


def regroup(shards: Sequence[ShardedTensor], ranks: Coordinator) -> Sequence[ShardedTensor]:
    """The same tensors, in shards that a grid of reasonable chunks fits. This may send data."""
    usable = [shard for shard in shards if shard.data is not None or is_main_replica(shard.replica_id)]
    metadata = describe_shards(usable)
    traffic, share = ranks.context.plans.get(ranks, "aligning to chunks", metadata, metadata.packed, plan_moves)
    held: dict[str, dict[Box, ShardedTensor]] = {key: {} for moves in share for key in moves.keys}
    result = [shard for shard in shards if shard.key not in held]
    for shard in usable:
        if shard.key in held and 0 not in shard.box.shape:
            held[shard.key][shard.box] = shard.with_data(shard.data, 0)

    outgoing: defaultdict[int, list[Transfer]] = defaultdict(list)
    incoming: defaultdict[int, list[Transfer]] = defaultdict(list)
    for moves in share:
        for key in moves.keys:
            mine = held[key]
            result += [mine[box].narrow(part) for box, part in moves.kept.items()]
            for box, piece, receiver in moves.sent:
                outgoing[receiver].append(Transfer(piece, mine[box].dtype, [mine[box]]))
            for box, lacking in moves.assembled:
                chunk = _begin_chunk(box, list(mine.values()))
                result.append(chunk)
                for piece, sender in lacking:
                    incoming[sender].append(Transfer(piece, chunk.dtype, [chunk]))
    if traffic:
        # The chunks are put together on the host. Opening takes a round, so no rank waits for one that has failed.
        accelerator = device_of(shard.data for shard in usable if shard.data is not None)
        with open_network(ranks, sending_device(ranks, accelerator, is_on_it=False), keep=True) as network:
            network.swap(outgoing, incoming)
    return result


def _begin_chunk(box: Box, local: Sequence[ShardedTensor]) -> ShardedTensor:
    chunk = ShardedTensor(local[0].key, None, local[0].dtype, local[0].global_shape, box)
    chunk.init_data()
    for shard in local:
        deliver(shard.box, shard.view(), [chunk])
    return chunk


def _moves_for(group: TensorGroup) -> dict[int, Moves]:
    dtype, shape = group.layout()
    replicas = group.replicas()
    writers = [(box, rank) for box, (_, mains) in replicas.items() for rank in mains]
    boxes = [box for box, _ in writers]
    grid = _better_grid(boxes, shape, ITEMSIZE[dtype])
    if grid is None or tiling_fault(boxes, shape):  # The commit refuses gaps and overlaps.
        return {}
    moves = {rank: Moves(group.keys) for rank, _ in group.holders}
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
