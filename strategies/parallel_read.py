"""Carries out a load plan on one rank: it reads one round of its share while it exchanges the one before."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from ckpt.core.box import Box
from ckpt.core.memory import TORCH_DTYPE, aligned, carve
from ckpt.core.shard import ShardedTensor, deliver
from ckpt.distributed.coordinator import Coordinator
from ckpt.distributed.transport import Transfer, Transport, open_transport
from ckpt.planning.load import LoadPlan, SharedRead
from ckpt.strategies.checkpoint import ShardReader

_Sources = dict[tuple[str, Box], ShardedTensor]


class ParallelRead:
    def __init__(
        self, shards: Sequence[ShardedTensor], reader: ShardReader, ranks: Coordinator, broadcast: bool
    ) -> None:
        self._reader, self._ranks, self._broadcast = reader, ranks, broadcast
        self._targets: dict[str, list[ShardedTensor]] = {}
        self._scratch = [torch.empty(0, dtype=torch.uint8, device="cpu")] * 2
        for shard in shards:
            self._targets.setdefault(shard.key, []).append(shard)

    def run(self, plan: LoadPlan, rounds: int) -> None:
        alone = [
            target if part == want else _allocated(target).narrow(part)
            for keys, want, parts in plan.alone
            for key in keys
            for target in self._targets[key]
            if target.box == want
            for part in parts
        ]
        if not rounds or self._ranks.size == 1:
            self._reader.read(alone)
            return
        by_round: list[list[SharedRead]] = [[] for _ in range(rounds)]
        for shared in plan.shared_reads:
            by_round[shared.round].append(shared)
        transport = open_transport(self._ranks)
        if self._reader.runs_on_any_thread:
            self._overlapped(by_round, alone, transport)
            return
        for shared_reads in by_round:
            sources = self._sources(shared_reads, 0)
            self._reader.read([*alone, *sources.values()])
            self._hand_out(shared_reads, sources, transport)
            alone = []

    def _overlapped(self, by_round: list[list[SharedRead]], alone: list[ShardedTensor], transport: Transport) -> None:
        """What no other rank waits for is read last, during the last exchange."""
        for target in alone:
            target.init_data()
        # Leaving the pool waits for its read, so nothing writes to the targets after a failure has been raised.
        with ThreadPoolExecutor(1, thread_name_prefix="ckpt-read-ahead") as pool:
            ahead = self._sources(by_round[0], 0)
            reading = pool.submit(self._reader.read, list(ahead.values()))
            for following, shared_reads in enumerate(by_round, 1):
                sources, is_last = ahead, following == len(by_round)
                ahead = {} if is_last else self._sources(by_round[following], following % 2)
                reading.result()
                reading = pool.submit(self._reader.read, alone if is_last else list(ahead.values()))
                self._hand_out(shared_reads, sources, transport)
            reading.result()

    def _hand_out(self, shared_reads: list[SharedRead], sources: _Sources, transport: Transport) -> None:
        rank = self._ranks.rank
        for (key, box), source in sources.items():
            deliver(box, source.view(), [_allocated(t) for t in self._targets.get(key, ()) if t is not source])

        outgoing: dict[int, list[Transfer]] = {}
        incoming: dict[int, list[Transfer]] = {}
        broadcasts = []
        for key, box, dtype_name, _, reader, pieces, _ in shared_reads:
            dtype = TORCH_DTYPE[dtype_name]
            if self._broadcast:
                wanted = any(rank in takers for _, takers in pieces)
                shards = [sources[key, box]] if reader == rank else self._meeting(key, box) if wanted else []
                broadcasts.append((reader, Transfer(box, dtype, shards)))
                continue
            for piece, takers in pieces:
                if reader == rank:
                    for taker in takers:
                        if taker != rank:
                            outgoing.setdefault(taker, []).append(Transfer(piece, dtype, [sources[key, box]]))
                elif rank in takers:
                    incoming.setdefault(reader, []).append(Transfer(piece, dtype, self._meeting(key, piece)))

        # No rank waits for data from one whose read has failed.
        self._ranks.barrier("reading")
        if self._broadcast:
            transport.broadcast(broadcasts)
        else:
            transport.swap(outgoing, incoming)

    def _sources(self, shared_reads: list[SharedRead], scratch: int) -> _Sources:
        """Where to read the boxes that others want too: into this rank's own targets if they fit there."""
        mine = [(t, self._own_memory(t)) for t in shared_reads if t.reader == self._ranks.rank]
        needed = sum(aligned(t.box.numel * TORCH_DTYPE[t.dtype].itemsize) for t, own in mine if own is None)
        if len(self._scratch[scratch]) < needed:
            self._scratch[scratch] = torch.empty(needed, dtype=torch.uint8, device="cpu")
        sources, start = {}, 0
        for (key, box, dtype, shape, *_), source in mine:
            if source is None:
                data = carve(self._scratch[scratch], start, TORCH_DTYPE[dtype], box.shape)
                source, start = ShardedTensor(key, data, data.dtype, shape, box), start + aligned(data.nbytes)
            sources[key, box] = source
        return sources

    def _own_memory(self, shared: SharedRead) -> ShardedTensor | None:
        for target in self._targets.get(shared.key, ()):
            if target.box == shared.box:
                return _allocated(target)
            if target.box.intersect(shared.box) == shared.box:
                return _allocated(target).narrow(shared.box)
        return None

    def _meeting(self, key: str, box: Box) -> list[ShardedTensor]:
        return [_allocated(target) for target in self._targets[key] if target.box == box or target.box.intersect(box)]


def _allocated(shard: ShardedTensor) -> ShardedTensor:
    shard.init_data()
    return shard
