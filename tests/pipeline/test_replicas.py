"""What ranks hold in common is compared, and a checkpoint never holds a mix of ranks."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate

import ckpt
from tests.support.disk import names, stored_bytes
from tests.support.ranks import on_ranks, run_ranks
from tests.support.states import MIB, assert_same, mesh_of, noise

FLOATS_IN_64_KIB = 16 * 1024


def drifted(rank):
    one_element_off = noise(FLOATS_IN_64_KIB)
    one_element_off[12345] += rank
    return {"mean": noise(4, seed=rank), "largest": one_element_off, "seen": 100 + rank, "same": noise(3)}


def blank():
    return {"mean": torch.zeros(4), "largest": torch.zeros(FLOATS_IN_64_KIB), "seen": 0, "same": torch.zeros(3)}


@on_ranks(3)
def test_per_rank_keeps_each_ranks_own_value(path):
    def own(rank):
        return {"cursor": (rank, {rank}), "carry": noise(rank + 1, seed=rank), "big": noise(100_000, seed=rank)}

    rank = dist.get_rank()
    ckpt.save({"local": ckpt.PerRank(own(rank)), "tensor": ckpt.PerRank(noise(2, seed=rank))}, path)
    local, tensor = ckpt.PerRank(None), ckpt.PerRank(torch.zeros(2))

    ckpt.load({"local": local, "tensor": tensor}, path)

    assert_same(local.value, own(rank))
    assert_same(tensor.value, noise(2, seed=rank))


def test_small_state_that_differs_returns_to_its_rank_and_is_rank_zeros_on_another_count(path):
    def save_and_load():
        ckpt.save(drifted(dist.get_rank()), path)
        target = blank()
        with warnings.catch_warnings(action="error", category=ckpt.CheckpointWarning):
            ckpt.load(target, path)
        assert_same(target, drifted(dist.get_rank()))

    def load_on_another_count():
        target = blank()
        with warnings.catch_warnings(record=True, action="always") as caught:
            ckpt.load(target, path)
        assert_same(target, drifted(0))
        return " ".join(str(warning.message) for warning in caught if warning.category is ckpt.CheckpointWarning)

    run_ranks(2, save_and_load)

    for warned in (run_ranks(3, load_on_another_count)[0], load_on_another_count()):
        assert "mean" in warned and "seen" in warned


def test_state_that_agrees_loads_on_another_count_without_a_warning(path):
    run_ranks(2, lambda: ckpt.save(drifted(0), path))
    target = blank()

    with warnings.catch_warnings(action="error", category=ckpt.CheckpointWarning):
        ckpt.load(target, path)

    assert_same(target, drifted(0))


@on_ranks(2)
def test_each_rank_gets_its_batch_norm_statistics_back(path):
    trained, fresh = torch.nn.BatchNorm1d(4), torch.nn.BatchNorm1d(4)
    for _ in range(dist.get_rank() + 1):
        trained(noise(8, 4, seed=dist.get_rank()))
    ckpt.save({"model": trained}, path)

    ckpt.load({"model": fresh}, path)

    assert_same(fresh.state_dict(), trained.state_dict())


@on_ranks(2)
def test_larger_tensors_that_differ_are_refused_by_key_and_declared_replicas_only_if_asked(path):
    own = noise(FLOATS_IN_64_KIB + 1, seed=dist.get_rank())
    replicas = [
        (own, False),
        (DTensor.from_local(own, mesh_of(), [Replicate()]), True),
        (ckpt.ShardedTensor.from_rank_offsets("ema.weight", own, replica_id=dist.get_rank()), True),
    ]
    for replica, check in replicas:
        with pytest.raises(ckpt.CheckpointError, match=r"ema\.weight"):
            ckpt.save({"ema": {"weight": replica}}, path, check_replicas=check)
        with pytest.raises(ckpt.CheckpointError, match=r"ema\.weight"):
            ckpt.async_save({"ema": {"weight": replica}}, path, check_replicas=check).result()
        assert names(path) == set()


@on_ranks(2)
def test_a_few_rows_that_differ_are_found_at_the_first_save_of_each_state(path):
    alike = {"table": noise(20_000, 16)}
    for number in range(2):  # The second time, another state has left a plan that fits.
        table = noise(20_000, 16)
        table[7 + dist.get_rank()] += 1
        for _ in range(2):
            with pytest.raises(ckpt.CheckpointError, match=r"table.*PerRank"):
                ckpt.save({"table": table}, path / "refused")
        ckpt.save(alike, path / str(number))


@on_ranks(2)
def test_replicas_that_drift_after_a_good_save_are_still_caught(path):
    state = {"weight": noise(100_000), "mean": torch.zeros(2)}
    ckpt.save(state, path)

    state["mean"] += dist.get_rank()
    ckpt.save(state, path)
    target = {"weight": torch.zeros(100_000), "mean": torch.full((2,), -1.0)}
    ckpt.load(target, path)
    assert_same(target, state)

    state["weight"] += dist.get_rank()
    with pytest.raises(ckpt.CheckpointError, match="weight"):
        ckpt.save(state, path)


@on_ranks(2)
def test_check_replicas_finds_a_single_differing_element(path):
    ckpt.save({"weight": (weight := noise(MIB))}, path, check_replicas=True)
    for index in (1, 333_337, MIB - 2):
        weight.copy_(noise(MIB))
        weight[index] += dist.get_rank()
        with pytest.raises(ckpt.CheckpointError, match="weight"):
            ckpt.save({"weight": weight}, path, check_replicas=True)


@on_ranks(2)
def test_equal_replicas_are_stored_once_even_with_nans_or_other_strides(path):
    weight = noise(512, 512)
    weight[::2] = torch.nan
    local = weight.T.contiguous().T if dist.get_rank() else weight
    small = {f"bias{seed}": noise(FLOATS_IN_64_KIB, seed=seed) for seed in range(16)}

    ckpt.save({"weight": local, **small}, path)

    assert stored_bytes(path) < 2.2 * MIB
    assert_same(ckpt.read(path), {"weight": weight, **small})
