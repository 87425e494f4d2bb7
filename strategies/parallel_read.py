"""Carries out a load plan on one rank: read its share, then hand out and receive the rest."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ckpt.core.box import Box
from ckpt.core.context import Call
from ckpt.core.memory import TORCH_DTYPE
from ckpt.core.shard import ShardedTensor
from ckpt.strategies.base import ShardReader
from ckpt.strategies.exchange import Exchange, Parcel, deliver
from ckpt.strategies.load_plan import LoadShare, Transfer


class ParallelRead:
    def __init__(self, shards: Sequence[ShardedTensor], reader: ShardReader, ranks: Call, broadcast: bool) -> None:
        self._reader, self._ranks, self._broadcast = reader, ranks, broadcast
        self._targets: dict[str, list[ShardedTensor]] = {}
        for shard in shards:
            self._targets.setdefault(shard.key, []).append(shard)

    def run(self, share: LoadShare, rounds: int) -> None:
        alone = [
            target if part == want else _allocated(target).narrow(part)
            for keys, want, parts in share.alone
            for key in keys
            for target in self._targets[key]
            if target.box == want
            for part in parts
        ]
        group = self._ranks.context.group
        if not rounds or group is None:
            self._reader.read(alone)
            return
        by_round: list[list[Transfer]] = [[] for _ in range(rounds)]
        for transfer in share.transfers:
            by_round[transfer.round].append(transfer)
        exchange = Exchange(group, self._ranks.timeout)
        for transfers in by_round:
            self._run_round(transfers, alone, exchange)
            alone = []

    def _run_round(self, transfers: list[Transfer], alone: list[ShardedTensor], exchange: Exchange) -> None:
        rank = self._ranks.rank
        sources = {(t.key, t.box): self._source(t) for t in transfers if t.reader == rank}
        self._reader.read([*alone, *sources.values()])
        for (key, box), source in sources.items():
            deliver(box, source.view(), [_allocated(t) for t in self._targets.get(key, ()) if t is not source])

        outgoing: dict[int, list[Parcel]] = {}
        incoming: dict[int, list[Parcel]] = {}
        broadcasts = []
        for key, box, dtype_name, _, reader, pieces, _ in transfers:
            dtype = TORCH_DTYPE[dtype_name]
            if self._broadcast:
                wanted = any(rank in takers for _, takers in pieces)
                shards = [sources[key, box]] if reader == rank else self._meeting(key, box) if wanted else []
                broadcasts.append((reader, Parcel(box, dtype, shards)))
                continue
            for piece, takers in pieces:
                if reader == rank:
                    for taker in takers:
                        if taker != rank:
                            outgoing.setdefault(taker, []).append(Parcel(piece, dtype, [sources[key, box]]))
                elif rank in takers:
                    incoming.setdefault(reader, []).append(Parcel(piece, dtype, self._meeting(key, piece)))

        # No rank waits for data from one whose read has failed.
        self._ranks.barrier("reading")
        if self._broadcast:
            exchange.broadcast(broadcasts)
        else:
            exchange.swap(outgoing, incoming)

    def _source(self, transfer: Transfer) -> ShardedTensor:
        """Where to read a box that others want too: into this rank's own target if it fits there."""
        targets = self._targets.get(transfer.key, ())
        for target in targets:
            if target.box == transfer.box:
                return target
            if target.box.intersect(transfer.box) == transfer.box:
                return _allocated(target).narrow(transfer.box)
        dtype = TORCH_DTYPE[transfer.dtype]
        scratch = torch.empty(transfer.box.shape, dtype=dtype, device="cpu")
        return ShardedTensor(transfer.key, scratch, dtype, transfer.shape, transfer.box)

    def _meeting(self, key: str, box: Box) -> list[ShardedTensor]:
        return [_allocated(target) for target in self._targets[key] if target.box == box or target.box.intersect(box)]


def _allocated(shard: ShardedTensor) -> ShardedTensor:
    shard.init_data()
    return shard
