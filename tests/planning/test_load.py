"""Load plans for any stored and any wanted layout, followed index by index, and their budgets on many ranks."""

import math
from collections import Counter, defaultdict
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpt.core.box import Box
from ckpt.planning import exchange as exchange_plan
from ckpt.planning import fan_out
from ckpt.planning.exchange import HOST_ROUND_BYTES, Topology
from ckpt.planning.load import plan_load
from tests.support.boxes import cells, shapes, tilings
from tests.support.simulation import described, reports_of


def hosts_of(ranks, size):
    return Topology([rank // size for rank in range(ranks)], reads_anywhere=True)


def hops_of(read):
    """Who sends which box to whom, in the order of the exchange."""
    root, stops = read.route.index(read.reader), len(read.route)
    hops = {hop for stop in range(stops) for hop in fan_out.hops(stop, root, stops)} if read.is_relayed else ()
    return [(read.route[a], read.route[b], read.held_at(b)) for _, a, b in sorted(hops, reverse=True)]


def peers_of(shares):
    peers = defaultdict(set)
    reads = {id(read): read for share in {id(share): share for share in shares}.values() for read in share.shared_reads}
    for read in {(read.route, read.reader, read.is_relayed): read for read in reads.values()}.values():
        for sender, receiver, _ in hops_of(read):
            peers[sender].add(receiver)
            peers[receiver].add(sender)
    return peers


@given(shapes, st.lists(st.integers(0, 4), min_size=6, max_size=6), st.booleans(), st.booleans(), st.data())
def test_every_rank_gets_what_it_wants_and_each_block_has_one_reader(shape, hosts, broadcast, parcels, data):
    blocks = data.draw(tilings(shape))
    layouts = [blocks, data.draw(tilings(shape)), data.draw(tilings(shape))]
    wanted = [data.draw(st.lists(st.sampled_from(data.draw(st.sampled_from(layouts))), unique=True)) for _ in hosts]
    reports = reports_of([[described("w", shape, box) for box in boxes] for boxes in wanted])

    with mock.patch.object(exchange_plan, "_PARCEL_BYTES", 1024 * parcels):
        _, shares, exchange = plan_load(reports, lambda key: blocks, broadcast=broadcast, topology=Topology(hosts))

    shared = {read for share in shares for read in share.shared_reads}
    got = [{cell for _, _, parts in share.alone for part in parts for cell in cells(part)} for share in shares]
    for read in (*shared, *exchange.parcels):
        memory = defaultdict(set, {hosts[read.reader]: set(cells(read.box))})
        for sender, receiver, box in hops_of(read) if read.route else ():
            assert memory[hosts[sender]] >= set(cells(box)) and hosts[receiver] not in memory
            memory[hosts[receiver]] = set(cells(box))
        assert len(read.takers) > 1
        for taker in read.takers:
            assert read in exchange.parcels or read in shares[taker].shared_reads
            got[taker] |= set(cells(read.box)) if broadcast or read in exchange.parcels else memory[hosts[taker]]
    for rank, boxes in enumerate(wanted):
        assert got[rank] >= {cell for box in boxes for cell in cells(box)}
    reads = [(rank, part) for rank, share in enumerate(shares) for _, _, parts in share.alone for part in parts]
    reads += [(read.reader, read.box) for read in (*shared, *exchange.parcels)]
    for block in blocks:
        assert len({rank for rank, box in reads if box.intersect(block)}) <= 1


@pytest.mark.parametrize("host_size", [1, 4, 8])
def test_a_host_holds_a_bounded_amount_in_each_round(host_size):
    shape, size = (1 << 16, 1 << 14), 8
    blocks = Box.whole(shape).blocks(1 << 20)
    columns = [Box((0, rank * shape[1] // size), (shape[0], shape[1] // size)) for rank in range(size)]
    reports = reports_of([[described("w", shape, box)] for box in columns])

    _, shares, exchange = plan_load(reports, lambda key: blocks, broadcast=False, topology=hosts_of(size, host_size))

    held, read_by = Counter(), Counter()
    for read in shares[0].shared_reads:
        held[read.round] += 4 * read.held_at(0).numel
        read_by[read.reader] += read.nbytes
    limit = min(host_size * Topology().round_bytes, HOST_ROUND_BYTES)
    assert set(read_by.values()) == {(4 << 30) // size}
    assert max(held.values()) <= limit
    assert exchange.rounds <= 1.6 * sum(held.values()) / limit


def test_fsdp_on_1024_ranks_passes_its_step_counts_through_the_store_and_connects_no_peers():
    shape, size = (4096, 4096), 1024
    rows = Box.whole(shape).split(size)
    steps = [described(f"step{number}", (), Box((), ())) for number in range(291)]
    reports = reports_of([[described("w", shape, box), *steps] for box in rows])

    _, _, exchange = plan_load(
        reports, lambda key: rows if key == "w" else None, broadcast=False, topology=hosts_of(size, 8)
    )

    assert (len(exchange.parcels), exchange.rounds, exchange.networks) == (291, 0, frozenset())


@pytest.mark.parametrize("shards", [1, 4, 16], ids=["DDP", "4 shards", "16 shards"])
def test_replicas_on_1024_ranks_have_few_peers_each(shards):
    shape, size = (16384, 4096), 1024
    parts = Box.whole(shape).split(shards)
    blocks = [block for part in parts for block in part.blocks(1 << 20)]
    reports = reports_of([[described(f"w{n}", shape, parts[rank % shards]) for n in range(20)] for rank in range(size)])

    _, shares, _ = plan_load(reports, lambda key: blocks, broadcast=False, topology=hosts_of(size, 8))

    peers = peers_of(shares)
    assert 0 < max(map(len, peers.values())) <= 2 * math.log2(size // 8)
    assert all(peer // 8 != rank // 8 for rank in peers for peer in peers[rank])
