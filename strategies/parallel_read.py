"""Carries out a load plan on one rank.

In each round, boxes are read or received into slots of the host's memory, and the ranks that want them copy them out.
The memory holds three rounds, so that two are read ahead.
"""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch

from ckpt.core.box import Box
from ckpt.core.devices import device_of, on_device, pinned
from ckpt.core.dtypes import ITEMSIZE
from ckpt.core.memory import TORCH_DTYPE, aligned, bytes_of, carve, host_bytes
from ckpt.core.shard import ShardedTensor, deliver
from ckpt.distributed.coordinator import Coordinator
from ckpt.distributed.transport.host import Host
from ckpt.distributed.transport.messages import Message, Transfer
from ckpt.distributed.transport.network import Network, open_network, sending_device
from ckpt.planning import fan_out
from ckpt.planning.exchange import Exchange, SharedRead
from ckpt.planning.load import LoadPlan
from ckpt.strategies.checkpoint import Checkpoint, ShardReader

_BUFFERS = 3
_CHECK_IN = 16  # All ranks meet every so many rounds, so that the deadline of one that has little to do is never up.


def round_bytes(reader: ShardReader) -> int:
    """What a rank reads in a round. A disk's rounds can stay in the processor's cache; a bucket needs many requests."""
    if not (isinstance(reader, Checkpoint) and reader.storage.is_local):
        return 32 << 20
    return (8 if reader.has_checksums else 4) << 20  # With nothing to hash, making the buffers is much of the work.


class _Slot(NamedTuple):
    """Where the host holds its part of a shared read."""

    read: SharedRead
    stop: int
    """The host's place on the route."""
    box: Box
    start: int | ShardedTensor
    """The offset in the round's buffer. On a host of one rank, a target that has room for the box serves instead."""


class _Swap(NamedTuple):
    outgoing: dict[int, list[Transfer]]
    incoming: dict[int, list[Transfer]]


class ParallelRead:
    """One rank's part in a parallel load: it reads its share, exchanges, and fills its shards."""

    def __init__(
        self, shards: Sequence[ShardedTensor], reader: ShardReader, ranks: Coordinator, broadcast: bool, keep: bool
    ) -> None:
        """With `keep`, the ranks stay connected for another read."""
        self._reader, self._ranks, self._broadcast, self._keep = reader, ranks, broadcast, keep
        self._targets: dict[str, list[ShardedTensor]] = {}
        for shard in shards:
            self._targets.setdefault(shard.key, []).append(shard)
        data = [shard.data for shard in shards if shard.data is not None and not shard.data.is_cpu]
        self._accelerator, self._devices = device_of(data), {tensor.device for tensor in data}

    def run(self, exchange: Exchange, plan: LoadPlan) -> bool:
        """Fill the shards. It returns False on all ranks, with nothing read, if a host cannot share its memory."""
        parcels = [_unplaced(read, read.box) for read in exchange.parcels if read.reader == self._ranks.rank]
        own = parcels + [
            target if part == want else _allocated(target).narrow(part)
            for keys, want, parts in plan.alone
            for key in keys
            for target in self._targets[key]
            if target.box == want
            for part in parts
        ]
        if not exchange.rounds:
            self._reader.read(own)
        elif not self._run_rounds(exchange, plan.shared_reads, [_allocated(shard) for shard in own]):
            return False
        if exchange.parcels:
            self._pass_parcels(exchange.parcels, parcels)
        return True

    def _run_rounds(self, exchange: Exchange, reads: Sequence[SharedRead], own: list[ShardedTensor]) -> bool:
        ranks, is_ahead = self._ranks, self._reader.runs_on_any_thread
        with contextlib.ExitStack() as stack:
            host = stack.enter_context(Host(ranks)) if exchange.shares_memory else None
            rounds, sizes = self._lay_out(reads, exchange.rounds, host.members if host else [ranks.rank])
            if (memory := host.share(sum(sizes)) if host else host_bytes(sum(sizes))) is None:
                return False
            stack.enter_context(pinned(memory, self._accelerator if sum(sizes) else None))
            stack.callback(self._wait_for_copies)
            buffers = memory[: sum(sizes)].split(sizes)
            # Leaving waits for the current reads, so nothing writes to the targets after a failure has been raised.
            pool = ThreadPoolExecutor(_BUFFERS - 1 if self._reader.reads_may_overlap else 1, "ckpt-read-ahead")
            stack.callback(pool.shutdown, cancel_futures=True)
            networks = self._connect(exchange.networks, rounds, stack)
            ahead: deque[tuple[list[tuple[_Slot, ShardedTensor]], Future[None]]] = deque()

            def begin(number: int) -> None:
                if number < len(rounds):
                    placed = [(slot, _placed(slot, buffers[number % _BUFFERS])) for slot in rounds[number]]
                    shards = [shard for slot, shard in placed if self._reads(slot)]
                    first = own if number == 0 and not is_ahead else []
                    ahead.append((placed, self._start_reading(first + shards, pool)))
                elif number == len(rounds) and is_ahead:  # What no other rank waits for is read last.
                    ahead.append(([], self._start_reading(own, pool)))

            for number in range(_BUFFERS - 1):
                begin(number)
            for number in range(len(rounds)):
                placed, reading = ahead.popleft()
                reading.result()
                if self._broadcast:
                    self._broadcast_round([read for read in reads if read.round == number], placed, networks)
                else:
                    self._relay(placed, networks)
                self._wait_for_copies()
                if host is not None:
                    host.barrier()  # This round's slots are full, and all have finished with the round before.
                begin(number + _BUFFERS - 1)
                for slot, shard in placed:
                    self._take(slot, shard)
                if number % _CHECK_IN == _CHECK_IN - 1:
                    ranks.barrier("exchanging")
                ranks.note_progress()
            for _, reading in ahead:
                reading.result()
            ranks.barrier("exchanging")
        return True

    def _lay_out(
        self, reads: Sequence[SharedRead], count: int, members: Sequence[int]
    ) -> tuple[list[list[_Slot]], list[int]]:
        """The slots of each round, and the size of each buffer. All of a host's ranks come to the same result."""
        stop_on = functools.cache(lambda route: next((route.index(rank) for rank in members if rank in route), None))
        rounds: list[list[_Slot]] = [[] for _ in range(count)]
        filled = [0] * count
        for read in reads:
            if (stop := stop_on(read.route)) is None:  # Another rank's broadcast.
                continue
            box = read.held_at(stop)
            target = self._room_for(read, box) if len(members) == 1 else None
            if target and not target.view().is_cpu and self._reads(_Slot(read, stop, box, target)):
                target = None  # Each round's read would have to pin memory of its own.
            rounds[read.round].append(_Slot(read, stop, box, target or filled[read.round]))
            filled[read.round] += 0 if target else aligned(box.numel * ITEMSIZE[read.dtype])
        return rounds, [max(filled[number::_BUFFERS], default=0) for number in range(_BUFFERS)]

    def _connect(
        self, ways: frozenset[bool], rounds: Sequence[Sequence[_Slot]], stack: contextlib.ExitStack
    ) -> dict[bool, Network]:
        """The network for each value of `on_device`, connected to all the peers that this rank will have on it."""
        ranks = self._ranks
        devices = {way: sending_device(ranks, self._accelerator, way) for way in sorted(ways)}
        opened = {
            device: stack.enter_context(open_network(ranks, device, keep=self._keep))
            for device in dict.fromkeys(devices.values())
        }
        for device, network in opened.items():
            slots = (slot for slots in rounds for slot in slots if devices.get(slot.read.on_device) == device)
            ends = {slot.read.route[end] for slot in slots for hop in self._hops(slot) for end in hop[1:]}
            network.connect(ends - {ranks.rank})
        return {way: opened[device] for way, device in devices.items()}

    def _start_reading(self, shards: list[ShardedTensor], pool: ThreadPoolExecutor) -> Future[None]:
        def read() -> None:
            with on_device(self._accelerator):
                self._reader.read(shards)

        if self._reader.runs_on_any_thread:
            return pool.submit(read)
        self._reader.read(shards)
        self._ranks.barrier("reading")  # Its next read may hold a collective, which would wait for a failed rank.
        return pool.submit(lambda: None)

    def _relay(self, placed: Sequence[tuple[_Slot, ShardedTensor]], networks: Mapping[bool, Network]) -> None:
        swaps: dict[tuple[int, bool], _Swap] = {}
        for slot, shard in placed:
            read = slot.read
            for length, sender, receiver in self._hops(slot):
                swap = swaps.setdefault((-length, read.on_device), _Swap({}, {}))
                lists, peer = (swap.outgoing, receiver) if sender == slot.stop else (swap.incoming, sender)
                lists.setdefault(read.route[peer], []).append(Transfer(read.held_at(receiver), shard.dtype, [shard]))
        for (_, way), swap in sorted(swaps.items(), key=lambda item: item[0]):
            networks[way].swap(*swap)

    def _broadcast_round(
        self,
        reads: Sequence[SharedRead],
        placed: Sequence[tuple[_Slot, ShardedTensor]],
        networks: Mapping[bool, Network],
    ) -> None:
        self._ranks.barrier("reading")  # No rank waits in a collective for one whose read has failed.
        own = (shard for _, shard in placed)
        for read in reads:
            shards = [next(own)] if read.reader == self._ranks.rank else self._meeting(read, read.box)
            network = networks[read.on_device]
            network.start_broadcast(read.reader, Message([Transfer(read.box, TORCH_DTYPE[read.dtype], shards)]))
            network.finish()

    def _pass_parcels(self, reads: Sequence[SharedRead], own: Sequence[ShardedTensor]) -> None:
        def sorted_in(reports: list[list[bytes]]) -> list[bytes]:
            unused = [iter(report) for report in reports]
            return [next(unused[read.reader]) for read in reads]

        report = [bytes(bytes_of(shard.view())) for shard in own]
        for read, data in zip(reads, self._ranks.decide("passing parcels", report, sorted_in), strict=True):
            row = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            deliver(read.box, carve(row, 0, TORCH_DTYPE[read.dtype], read.box.shape), self._meeting(read, read.box))

    def _reads(self, slot: _Slot) -> bool:
        return self._ranks.rank == (slot.read.reader if slot.read.is_relayed else slot.read.route[slot.stop])

    def _hops(self, slot: _Slot) -> list[fan_out.Hop]:
        route = slot.read.route
        if not slot.read.is_relayed or route[slot.stop] != self._ranks.rank:
            return []
        return list(fan_out.hops(slot.stop, route.index(slot.read.reader), len(route)))

    def _take(self, slot: _Slot, held: ShardedTensor) -> None:
        targets = [target for target in self._meeting(slot.read, slot.box) if target is not slot.start]
        deliver(slot.box, held.view(), targets, non_blocking=held.view().is_cpu)

    def _wait_for_copies(self) -> None:
        for device in self._devices:
            torch.accelerator.current_stream(device).synchronize()

    def _meeting(self, read: SharedRead, box: Box) -> list[ShardedTensor]:
        targets = self._targets[read.key] if self._ranks.rank in read.takers else ()
        return [_allocated(target) for target in targets if target.box == box or target.box.intersect(box)]

    def _room_for(self, read: SharedRead, box: Box) -> ShardedTensor | None:
        return next((target for target in self._meeting(read, box) if target.box.intersect(box) == box), None)


def _placed(slot: _Slot, buffer: torch.Tensor) -> ShardedTensor:
    if isinstance(slot.start, ShardedTensor):
        return slot.start if slot.start.box == slot.box else slot.start.narrow(slot.box)
    shard = _unplaced(slot.read, slot.box)
    return shard.with_data(carve(buffer, slot.start, shard.dtype, slot.box.shape), 0)


def _unplaced(read: SharedRead, box: Box) -> ShardedTensor:
    return ShardedTensor(read.key, None, TORCH_DTYPE[read.dtype], read.shape, box)


def _allocated(shard: ShardedTensor) -> ShardedTensor:
    shard.init_data()
    return shard
