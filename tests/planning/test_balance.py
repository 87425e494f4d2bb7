from hypothesis import given
from hypothesis import strategies as st

from ckpt.core.box import Box
from ckpt.planning.balance import plan_writers
from tests.support.boxes import tilings
from tests.support.simulation import described, reports_of


@st.composite
def groups(draw):
    """The shards of each rank of a group. Some have their main replica outside it."""
    ranks = [[] for _ in range(draw(st.integers(1, 5)))]
    for keys in draw(st.permutations(["ad", "b", "ce"])):
        shape = (draw(st.integers(1, 4)), 2)
        for box in draw(tilings(shape)):
            holders = draw(st.lists(st.integers(0, len(ranks) - 1), unique=True))
            for replica_id, rank in enumerate(holders, start=draw(st.integers(0, 1))):
                ranks[rank] += [described(key, shape, box, replica_id) for key in keys]
    return ranks


def by_the_rule(ranks):
    """The documented rule, one shard at a time."""
    holders, sizes = {}, {}
    for rank, shards in enumerate(ranks):
        for shard in shards:
            holders.setdefault(shard.id, []).append(rank)
            if shard.replica_id == 0:
                sizes[shard.id] = shard.nbytes
    load, chosen = [0] * len(ranks), {}
    for shard_id in sorted(sizes, key=lambda shard_id: (len(holders[shard_id]), -sizes[shard_id], shard_id)):
        chosen[shard_id] = min(holders[shard_id], key=lambda rank: (load[rank], rank))
        load[chosen[shard_id]] += sizes[shard_id]
    return chosen


@given(groups())
def test_shards_go_by_coverage_size_and_id_to_their_least_loaded_holder(ranks):
    distribution, shares = plan_writers(reports_of(ranks))

    assert distribution.main_rank_for_shard == by_the_rule(ranks)
    assert distribution.shards_in_this_group == by_the_rule(ranks).keys()
    told = [((key, box.offset, box.shape), r) for r, share in enumerate(shares) for keys, box in share for key in keys]
    assert sorted(told) == sorted(by_the_rule(ranks).items())


def test_replicas_are_spread_evenly_over_1024_simulated_ranks():
    main, copy = reports_of(
        [[described(f"w{index}", (8,), Box.whole((8,)), replica_id=id) for index in range(2048)] for id in (0, 1)]
    )

    _, shares = plan_writers([main] + [copy] * 1023)

    assert [sum(len(keys) for keys, _ in share) for share in shares] == [2] * 1024
