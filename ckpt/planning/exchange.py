"""Plans the exchange of a load: how each box that one rank reads for several reaches them, and in which round."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ckpt.core.box import Box, Shape
from ckpt.core.dtypes import ITEMSIZE
from ckpt.planning import fan_out

HOST_ROUND_BYTES = 64 << 20
"""The most that a host holds for one round, however many ranks it has."""
_SMALL_BYTES, _ALL_SMALL_BYTES = 256 << 10, 64 << 20
_PARCEL_BYTES, _PARCEL_OVERHEAD, _ALL_PARCELS_BYTES = 1 << 10, 64, 128 << 10

Pieces = tuple[tuple[Box, Sequence[int]], ...]
"""Boxes, each with the ranks that want it."""


class SharedRead(NamedTuple):
    """A box that is read for several ranks, or for another than its reader."""

    key: str
    box: Box
    dtype: str
    shape: Shape
    reader: int
    takers: Sequence[int]
    on_device: bool
    """Whether all its takers want it on an accelerator."""
    route: Sequence[int] = ()
    """One rank for each host that is involved, the reader among them. It puts the box into its host's memory."""
    is_relayed: bool = False
    """Whether the reader sends the box along the route. If not, each rank on the route reads for itself."""
    parts: tuple[Box, ...] = ()
    """What the takers at each stop of the route want. Empty if all want the whole box."""
    round: int = 0

    @property
    def nbytes(self) -> int:
        return self.box.numel * ITEMSIZE[self.dtype]

    def held_at(self, stop: int) -> Box:
        """What a stop of the route holds: its own part, and those that it passes on."""
        if not self.parts or not self.is_relayed:
            return self.parts[stop] if self.parts else self.box
        below = fan_out.subtree(stop, self.route.index(self.reader), len(self.route))
        return _hull(self.parts[below.start : below.stop])


class Exchange(NamedTuple):
    """What all ranks know of a load's exchange."""

    parcels: Sequence[SharedRead] = ()
    """Boxes so tiny that they travel through the job's key-value store, such as Adam's step counts."""
    rounds: int = 0
    shares_memory: bool = False
    """If False, each rank is a host to itself."""
    networks: frozenset[bool] = frozenset()
    """The values of `on_device` among the boxes that are sent. If it is empty, no rank connects to another."""


class Topology(NamedTuple):
    """Where the ranks are, and what their reader can do."""

    hosts: Sequence[Hashable] | None = None
    """A name for each rank's host. None if no two can share memory."""
    round_bytes: int = 32 << 20
    """How much each of a host's ranks adds to a round."""
    reads_anywhere: bool = False
    """Whether any rank can read any box, so that reading a small one on each host can replace sending it."""


def plan_exchange(
    wanted: Sequence[tuple[SharedRead, Pieces]], size: int, topology: Topology
) -> tuple[Exchange, list[list[SharedRead]]]:
    """The exchange, and for each rank the reads in which its host takes part. Hosts that are alike share one list."""
    parcels = _parcels([read for read, _ in wanted])
    rest = [item for number, item in enumerate(wanted) if number not in parcels]
    # A box that cannot be cut to fit is read straight into its reader's target, which is not in shared memory.
    fits = all(read.nbytes <= HOST_ROUND_BYTES for read, _ in rest)
    hosts = _Hosts(topology.hosts if fits and topology.hosts else range(size))
    routed = [hosts.routed(read, pieces) for read, pieces in rest]
    crossing = {
        way: [read for read in routed if len(read.route) > 1 and read.on_device == way] for way in (False, True)
    }
    networks = frozenset(
        way for way, reads in crossing.items() if reads and not (topology.reads_anywhere and _are_small(reads))
    )
    routed = [read._replace(is_relayed=len(read.route) > 1 and read.on_device in networks) for read in routed]
    reads = _in_rounds(routed, hosts, topology.round_bytes)
    rounds = max((read.round + 1 for read in reads), default=0)
    exchange = Exchange([wanted[number][0] for number in parcels], rounds, len(hosts.members) < size, networks)
    by_host = _by_host(reads, hosts)
    return exchange, [by_host[host] for host in hosts.of]


def plan_broadcasts(wanted: Sequence[SharedRead], size: int, round_bytes: int) -> tuple[Exchange, list[SharedRead]]:
    """One broadcast to all ranks for each box."""
    reads = _in_rounds([read._replace(route=(read.reader,)) for read in wanted], _Hosts(range(size)), round_bytes)
    rounds = max((read.round + 1 for read in reads), default=0)
    return Exchange(rounds=rounds, networks=frozenset(read.on_device for read in reads)), reads


def compact(ranks: Sequence[int]) -> Sequence[int]:
    """The ranks as a tuple, or if evenly spaced as a range, which is cheap to hash, search and send at any size."""
    if len(ranks) > 2 and ranks[1] > ranks[0]:
        spaced = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])
        if len(spaced) == len(ranks) and tuple(spaced) == tuple(ranks):
            return spaced
    return tuple(ranks)


class _Hosts:
    """The hosts of a job, numbered, and routes over them. Answers are cached, since like tensors ask the same."""

    def __init__(self, names: Sequence[Hashable]) -> None:
        numbers: dict[Hashable, int] = {}
        self.of = [numbers.setdefault(name, len(numbers)) for name in names]
        self.members: list[list[int]] = [[] for _ in numbers]
        for rank, host in enumerate(self.of):
            self.members[host].append(rank)
        self.holding = functools.cache(lambda ranks: compact(sorted({self.of[rank] for rank in ranks})))
        self._route, self._parts = functools.cache(self._new_route), functools.cache(self._new_parts)

    def routed(self, read: SharedRead, pieces: Pieces) -> SharedRead:
        lane = self.members[self.of[read.reader]].index(read.reader)
        route = self._route(read.takers, lane, None if read.reader in read.takers else read.reader)
        parts = self._parts(read.box, pieces, self.holding(route)) if len(pieces) > 1 and len(route) > 1 else ()
        return read._replace(route=route, parts=parts)

    def _new_route(self, takers: Sequence[int], lane: int, outsider: int | None) -> Sequence[int]:
        """A taker on each host. Where it can, that is the one in the reader's place, so a rank keeps to few peers."""
        stops = {} if outsider is None else {self.of[outsider]: outsider}
        among = takers if isinstance(takers, range) else set(takers)
        for host in self.holding(takers):
            present = [rank for rank in self.members[host] if rank in among]
            in_lane = [rank for rank in self.members[host][lane : lane + 1] if rank in among]
            stops.setdefault(host, in_lane[0] if in_lane else present[lane % len(present)])
        return compact([stops[host] for host in sorted(stops)])

    def _new_parts(self, box: Box, pieces: Pieces, hosts: Sequence[int]) -> tuple[Box, ...]:
        wanted: dict[int, list[Box]] = {host: [] for host in hosts}
        for piece, takers in pieces:
            for host in self.holding(takers):
                wanted[host].append(piece)
        parts = tuple([_hull(boxes) if boxes else box for boxes in wanted.values()])
        return () if all(part == box for part in parts) else parts


def _parcels(reads: Sequence[SharedRead]) -> dict[int, None]:
    """The positions of the smallest reads, as many as every rank can be sent."""
    chosen: dict[int, None] = {}
    room = _ALL_PARCELS_BYTES
    for nbytes, number in sorted((read.nbytes, number) for number, read in enumerate(reads)):
        if nbytes > _PARCEL_BYTES or (room := room - nbytes - _PARCEL_OVERHEAD) < 0:
            break
        chosen[number] = None
    return chosen


def _are_small(reads: Sequence[SharedRead]) -> bool:
    """Whether reading them once on each host costs less than connecting the hosts."""
    largest = max(math.prod(read.shape) * ITEMSIZE[read.dtype] for read in reads)
    return largest <= _SMALL_BYTES and sum(read.nbytes for read in reads) <= _ALL_SMALL_BYTES


def _in_rounds(reads: Sequence[SharedRead], hosts: _Hosts, round_bytes: int) -> list[SharedRead]:
    """Give each read the next round in which all its hosts have room. Readers take turns, so that all are busy."""
    done: dict[int, int] = {}
    turns = []
    for number, read in enumerate(reads):
        turns.append((done.get(read.reader, 0), read.reader, number))
        done[read.reader] = turns[-1][0] + read.nbytes
    limits = np.minimum([len(members) * round_bytes for members in hosts.members], HOST_ROUND_BYTES)
    filled: list[np.ndarray] = []
    newest: dict[Sequence[int], int] = {}
    index_of = functools.cache(np.array)
    numels: dict[tuple[int, int, bool], np.ndarray] = {}
    result = []
    for _, _, number in sorted(turns):
        read = reads[number]
        involved = hosts.holding(read.route)
        index, needs = index_of(involved), np.array(read.nbytes)
        if read.parts:
            if (name := (id(read.parts), read.reader, read.is_relayed)) not in numels:
                numels[name] = np.array([read.held_at(stop).numel for stop in range(len(read.route))])
            needs = numels[name] * ITEMSIZE[read.dtype]
        for round_ in range(newest.get(involved, 0), len(filled) + 1):
            if round_ == len(filled):
                filled.append(np.zeros_like(limits))
            before = filled[round_][index]
            if ((before == 0) | (before + needs <= limits[index])).all():
                break
        filled[round_][index], newest[involved] = before + needs, round_
        result.append(read._replace(round=round_))
    return result


def _by_host(reads: Sequence[SharedRead], hosts: _Hosts) -> list[list[SharedRead]]:
    audiences: dict[Sequence[int], list[int]] = {}
    for number, read in enumerate(reads):
        audiences.setdefault(hosts.holding(read.route), []).append(number)
    member_of: list[list[int]] = [[] for _ in hosts.members]
    for number, audience in enumerate(audiences):
        for host in audience:
            member_of[host].append(number)
    positions = list(audiences.values())
    listed = functools.cache(lambda numbers: [reads[i] for i in sorted(i for n in numbers for i in positions[n])])
    return [listed(tuple(numbers)) for numbers in member_of]


def _hull(boxes: Iterable[Box]) -> Box:
    """The smallest box that holds them all."""
    spans = [list(zip(box.offset, box.shape, strict=True)) for box in boxes]
    starts = tuple([min(start for start, _ in axis) for axis in zip(*spans, strict=True)])
    stops = [max(start + size for start, size in axis) for axis in zip(*spans, strict=True)]
    return Box(starts, tuple([stop - start for start, stop in zip(starts, stops, strict=True)]))
