"""The wrappers, driven directly around strategies of a user's own."""

import pytest
import torch
import torch.distributed as dist

import ckpt
from ckpt.strategies import (
    CheckpointLoadStrategy,
    FullyParallelLoadStrategyWrapper,
    FullyParallelSaveStrategyWrapper,
    SafetensorsSaveStrategy,
    is_main_replica,
)
from tests.support.disk import data_files, pieces
from tests.support.ranks import gather, on_ranks, run_ranks
from tests.support.states import MIB, assert_same, noise, own_slice
from tests.support.strategies import RecordingLoad, RecordingSave, on_hosts_of, tapping

shard = ckpt.ShardedTensor.from_rank_offsets

# Stored key -> the ranks of the group that save or read it, for TP=2 x DP=4.
OVER_THE_WORLD = {
    "keyB": list(range(8)),
    "key_TP_repl1": [0, 1],
    "key_TP_repl2": [2, 3],
    "keyD": [4],
    "keyC": [5],
    "keyE": [6],
}
OVER_A_DP_GROUP = {
    "keyB": list(range(4)),
    "key_TP_repl1": [3],
    "key_TP_repl2": [3],
    "keyD": [0],
    "keyC": [1],
    "keyE": [2],
}
SAVED_ON_TP_RANK_1 = {"keyB": list(range(4)), "key_TP_repl1": [0], "key_TP_repl2": [1]}


def tp_by_dp_state():
    rank = dist.get_rank()
    dp_rank, tp_rank = divmod(rank, 2)
    # Both the names and their order run against the stored keys, which alone may decide a tie.
    return {
        "a": shard("key_TP_repl2", torch.ones(10), (0, tp_rank, 2), replica_id=dp_rank),
        "b": shard("key_TP_repl1", torch.ones(10), (0, tp_rank, 2), replica_id=dp_rank),
        "c": shard("keyE", torch.ones(100), replica_id=rank),
        "d": shard("keyD", torch.ones(1000), replica_id=rank),
        "e": shard("keyC", torch.ones(100), replica_id=rank),
        "f": shard("keyB", torch.ones(20), (0, rank, 8)),
    }


def ranks_by_key(distribution):
    ranks = {}
    for shard_id in distribution.shards_in_this_group:
        ranks.setdefault(shard_id[0], []).append(distribution.main_rank_for_shard[shard_id])
    return {key: sorted(chosen) for key, chosen in ranks.items()}


def drive_the_wrappers(path):
    dp_group, _ = dist.new_subgroups_by_enumeration([[0, 2, 4, 6], [1, 3, 5, 7]])
    seen = {}
    for scope, group in (("world", None), ("dp", dp_group)):
        saver = RecordingSave()
        wrapper = FullyParallelSaveStrategyWrapper(saver, group, do_cache_distribution=True)
        wrapper.save(tp_by_dp_state(), path)
        seen[scope, "save"] = ranks_by_key(wrapper.cached_distribution), saver.replica_ids
        for algorithm in ("broadcast", "buckets"):
            loader, state = RecordingLoad(), tp_by_dp_state()
            wrapper = FullyParallelLoadStrategyWrapper(loader, group, True, exchange_algo=algorithm)
            with on_hosts_of(1), tapping() as traffic:
                loaded = wrapper.load(state, path)
            assert loaded.keys() == state.keys()
            readers = {state[name].key: tensor.unique().item() for name, tensor in loaded.items()}
            seen[scope, algorithm] = ranks_by_key(wrapper.cached_distribution), loader.keys, readers, traffic
    return seen


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return run_ranks(8, drive_the_wrappers, tmp_path_factory.mktemp("unused"))


@pytest.mark.parametrize("scope", ["world", "dp"])
def test_saving_is_spread_as_the_planner_promises(seen, scope):
    for rank in range(8):
        expected = OVER_THE_WORLD if scope == "world" else (OVER_A_DP_GROUP, SAVED_ON_TP_RANK_1)[rank % 2]
        in_group = rank if scope == "world" else rank // 2
        planned, replica_ids = seen[rank][scope, "save"]

        assert planned == expected
        assert replica_ids == {key: 0 if in_group in expected.get(key, ()) else 1 for key in OVER_THE_WORLD}


@pytest.mark.parametrize("algorithm", ["broadcast", "buckets"])
@pytest.mark.parametrize("scope", ["world", "dp"])
def test_reading_is_spread_as_the_planner_promises(seen, scope, algorithm):
    for rank in range(8):
        expected, in_group = (OVER_THE_WORLD, rank) if scope == "world" else (OVER_A_DP_GROUP, rank // 2)
        planned, keys_read, _, _ = seen[rank][scope, algorithm]

        assert planned == expected
        assert keys_read == {key for key, ranks in expected.items() if in_group in ranks}


@pytest.mark.parametrize("algorithm", ["broadcast", "buckets"])
def test_every_rank_ends_up_with_what_the_chosen_reader_returned(seen, algorithm):
    for rank in range(8):
        tp = rank % 2
        world = {"keyB": rank, "key_TP_repl1": tp, "key_TP_repl2": 2 + tp, "keyD": 4, "keyC": 5, "keyE": 6}
        dp = {"keyB": rank, "key_TP_repl1": 6 + tp, "key_TP_repl2": 6 + tp, "keyD": tp, "keyC": 2 + tp, "keyE": 4 + tp}

        assert seen[rank]["world", algorithm][2] == world
        assert seen[rank]["dp", algorithm][2] == dp


@pytest.mark.parametrize(("scope", "tp_shards"), [("world", 4), ("dp", 2)])
def test_broadcast_makes_exactly_one_broadcast_per_shared_shard(seen, scope, tp_shards):
    for rank in range(8):
        traffic = seen[rank][scope, "broadcast"][3]

        assert sorted(traffic.broadcasts) == [40] * tp_shards + [400, 400, 4000]
        assert traffic.sent == []


def test_buckets_bring_a_rank_only_what_it_needs_and_did_not_read(seen):
    """Each rank is a host here. Only keyD is too large to go through the store, and each link begins with one byte."""
    for rank in range(8):
        _, keys_read, _, traffic = seen[rank]["world", "buckets"]

        assert traffic.broadcasts == []
        assert [size for size in traffic.received if size > 1] == ([] if "keyD" in keys_read else [4000])


@pytest.mark.parametrize(("replica_id", "main"), [(0, True), (1, False), ((0, 0, 0), True), ((0, 2, 0), False)])
def test_the_main_replica_is_the_one_whose_id_is_all_zeros(replica_id, main):
    assert is_main_replica(replica_id) is main


@on_ranks(2)
def test_the_wrappers_leave_their_input_as_it_was(path):
    rank = dist.get_rank()
    state = {key: shard(key, torch.full((4,), 7.0), replica_id=rank) for key in "ab"}
    original = dict(state)

    FullyParallelSaveStrategyWrapper(RecordingSave()).save(state, path)
    FullyParallelLoadStrategyWrapper(RecordingLoad()).load(state, path)

    assert all(state[key] is original[key] and state[key].replica_id == rank for key in original)


@on_ranks(2)
def test_a_cached_distribution_is_reused_until_any_ranks_shards_change(path):
    rank = dist.get_rank()
    saver = RecordingSave()
    wrapper = FullyParallelSaveStrategyWrapper(saver, do_cache_distribution=True)

    def save(**tensors):
        wrapper.save({key: shard(key, data, replica_id=rank) for key, data in tensors.items()}, path)
        return gather(saver.keys)

    assert save(a=torch.ones(3), b=torch.ones(2)) == [{"a"}, {"b"}]
    first = wrapper.cached_distribution
    assert save(a=torch.zeros(3), b=torch.zeros(2)) == [{"a"}, {"b"}]
    assert wrapper.cached_distribution is first

    assert save(a=torch.ones(3), b=torch.ones(2).double()) == [{"b"}, {"a"}]
    assert save(a=torch.ones(5), b=torch.ones(2).double()) == [{"a"}, {"b"}]
    only_on_rank_0 = {"c": torch.ones(1)} if rank == 0 else {}
    assert save(a=torch.ones(5), b=torch.ones(2).double(), **only_on_rank_0) == [{"c", "b"}, {"a"}]


def test_no_distribution_is_kept_unless_asked_for(path):
    wrapper = FullyParallelSaveStrategyWrapper(RecordingSave())

    wrapper.save({"a": shard("a", torch.ones(2))}, path)

    assert wrapper.base_strategy.keys == {"a"}
    assert wrapper.cached_distribution is None


def test_the_wrappers_answer_for_the_strategy_they_wrap(path):
    loader = RecordingLoad()
    load, save = FullyParallelLoadStrategyWrapper(loader), FullyParallelSaveStrategyWrapper(RecordingSave())

    load.check_backend_compatibility("recording")
    load.check_version_compatibility(1)

    assert loader.checks == ["recording", 1]
    assert load.load_tensors_metadata(path) == {"asked about": path}
    assert (save.backend, save.version) == ("recording", 1)


def test_an_unknown_exchange_algorithm_is_refused_with_the_choices():
    with pytest.raises(ckpt.CheckpointError, match=r"(?s)(?=.*buckets)(?=.*broadcast)"):
        FullyParallelLoadStrategyWrapper(RecordingLoad(), exchange_algo="gossip")


@on_ranks(2)
def test_a_wrapped_strategy_that_fails_on_one_rank_fails_on_all(path):
    def fail_on_rank_1(method):
        def call(*args):
            if dist.get_rank() == 1:
                raise OSError("tape jammed")
            return method(*args)

        return call

    saver, loader = RecordingSave(), RecordingLoad()
    saver.save, loader.load = fail_on_rank_1(saver.save), fail_on_rank_1(loader.load)
    state = {key: shard(key, torch.ones(4), replica_id=dist.get_rank()) for key in "ab"}

    for call in (FullyParallelSaveStrategyWrapper(saver).save, FullyParallelLoadStrategyWrapper(loader).load):
        with pytest.raises(ckpt.CheckpointError, match="tape jammed"):
            call(state, path)


@on_ranks(4)
def test_the_built_in_strategies_work_when_driven_directly(path):
    rank = dist.get_rank()
    dp_group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])

    def build(fill):
        half = fill(noise(4, 3)).chunk(2)[rank % 2]
        return {
            "split": own_slice("w", fill(noise(8, 3))),
            "halved": shard("h", half, (0, rank % 2, 2), replica_id=rank // 2),
            "whole": shard("b", fill(noise(5)), replica_id=rank),
        }

    for name, group in (("world", None), ("dp", dp_group)):
        FullyParallelSaveStrategyWrapper(SafetensorsSaveStrategy(), group).save(build(torch.clone), path / name)
        for loader in (CheckpointLoadStrategy(), FullyParallelLoadStrategyWrapper(CheckpointLoadStrategy(), group)):
            loaded = loader.load(build(torch.zeros_like), path / name)
            assert_same(loaded, {name: expected.data for name, expected in build(torch.clone).items()})

    metadata = CheckpointLoadStrategy().load_tensors_metadata(path / "world")
    assert {key: (entry.global_shape, entry.dtype) for key, entry in metadata.items()} == {
        "w": ((8, 3), torch.float32),
        "h": ((4, 3), torch.float32),
        "b": ((5,), torch.float32),
    }


def test_the_built_in_reader_refuses_formats_that_it_does_not_know():
    writer, reader = SafetensorsSaveStrategy(), CheckpointLoadStrategy()
    reader.check_backend_compatibility(writer.backend)
    reader.check_version_compatibility(writer.version)

    with pytest.raises(ckpt.CheckpointError, match="clay-tablets"):
        reader.check_backend_compatibility("clay-tablets")
    with pytest.raises(ckpt.CheckpointError, match="99"):
        reader.check_version_compatibility(99)


@on_ranks(4)
def test_by_default_replicas_are_written_once_and_evenly_even_when_one_is_huge(path):
    state = {"embedding": noise(4096, 2048), **{f"layer{seed}": noise(256, 256, seed=seed) for seed in range(8)}}

    ckpt.save(state, path)

    written = [sum(file.stat().st_size for file in path.glob(f"rank{rank}-*")) for rank in range(4)]
    assert sum(file.stat().st_size for file in data_files(path)) < 34.2 * MIB
    assert max(written) < 1.25 * sum(written) / 4
    assert len(pieces(path, "layer0")) == 1
    assert_same(ckpt.read(path), state)
