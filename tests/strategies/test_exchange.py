"""Who reads and who sends when a real checkpoint is loaded through the wrapper."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

import ckpt
from ckpt.strategies import CheckpointLoadStrategy, FullyParallelLoadStrategyWrapper
from tests.support.disk import counting_reads
from tests.support.ranks import gather, on_ranks
from tests.support.states import MIB, assert_same, distributed, mesh_of, noise
from tests.support.strategies import on_hosts_of, tapping

both_algorithms = pytest.mark.parametrize(
    "algorithm", [("buckets", 8), ("buckets", 1), ("broadcast", 8)], ids=["shared memory", "network", "broadcast"]
)


def watched_load(target, path, algorithm):
    """Load, and return the MiB that each rank read with this rank's traffic."""
    strategy = FullyParallelLoadStrategyWrapper(CheckpointLoadStrategy(), exchange_algo=algorithm[0])
    with on_hosts_of(algorithm[1]), counting_reads() as reads, tapping() as traffic:
        ckpt.load(target, path, strategy=strategy)
    return gather(sum(reads) / MIB), traffic


@both_algorithms
@on_ranks(4)
def test_a_shard_that_several_ranks_need_is_read_once(path, algorithm):
    state = {f"w{seed}": noise(MIB // 4, seed=seed) for seed in range(8)}
    ckpt.save(state, path)
    target = {key: torch.zeros_like(tensor) for key, tensor in state.items()}

    read, _ = watched_load(target, path, algorithm)

    assert_same(target, state)
    assert read == pytest.approx([2] * 4, abs=0.1)


@both_algorithms
@on_ranks(2)
def test_nothing_is_sent_where_the_layouts_match(path, algorithm):
    whole, mesh = noise(1024, 1024), mesh_of()
    ckpt.save({"w": distributed(whole, mesh)}, path)
    target = {"w": distributed(whole * 0, mesh)}

    read, traffic = watched_load(target, path, algorithm)

    assert_same(target["w"], whole)
    assert read == pytest.approx([2, 2], abs=0.1)
    assert traffic.sent == traffic.broadcasts == []


@both_algorithms
@pytest.mark.parametrize("axis", [0, 1], ids=["other rows", "columns"])
@on_ranks(3)
def test_each_stored_block_has_one_reader_where_the_layouts_differ(path, algorithm, axis):
    whole, mesh = noise(2560, 2048), mesh_of()
    ckpt.save({"w": distributed(whole, dist.DeviceMesh("cpu", [0, 1]))}, path)
    target = {"w": distributed(whole * 0, mesh, Shard(axis))}

    read, _ = watched_load(target, path, algorithm)

    assert_same(target["w"], whole)
    assert sum(read) == pytest.approx(20, abs=0.2)
    assert min(read) > 0


@on_ranks(2)
def test_buckets_pack_many_small_shards_into_few_messages(path):
    dtypes = [torch.uint8, torch.float64, torch.bfloat16]
    state = {f"w{seed}": noise(1033, seed=seed).abs().to(dtypes[seed % 3]) for seed in range(300)} | {
        "large": noise(MIB)
    }
    ckpt.save(state, path)
    target = {key: torch.zeros_like(tensor) for key, tensor in state.items()}

    _, traffic = watched_load(target, path, ("buckets", 1))

    assert_same(target, state)
    assert 0 < len(traffic.received) < 10


@both_algorithms
@pytest.mark.parametrize("n", [1, 2000], ids=["tiny", "larger"])
@on_ranks(2)
def test_the_exchange_carries_awkward_tensors(path, algorithm, n):
    state = {
        "scalar": torch.tensor(1.5),
        "empty": torch.empty(0, 3),
        "bool": noise(5 * n) > 0,
        "fp8": noise(7 * n).to(torch.float8_e4m3fn),
        "complex": torch.complex(noise(3 * n).double(), noise(3 * n, seed=1).double()),
        "strided": noise(4, 6 * n),
        "cast": noise(99 * n),
    }
    ckpt.save(state, path)
    target = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    target["strided"] = torch.zeros(6 * n, 4).T
    target["cast"] = torch.zeros(99 * n, dtype=torch.float64 if dist.get_rank() else torch.float16)
    expected = state | {"cast": state["cast"].to(target["cast"].dtype)}

    watched_load(target, path, algorithm)

    assert_same(target, expected)


@on_ranks(2)
def test_by_default_ranks_on_one_host_read_a_local_disk_directly(path):
    ckpt.save({"w": noise(MIB)}, path)
    target = {"w": torch.zeros(MIB)}

    with tapping() as traffic:
        ckpt.load(target, path)

    assert_same(target["w"], noise(MIB))
    assert traffic.sent == traffic.broadcasts == []


@on_ranks(2)
def test_by_default_ranks_on_different_hosts_share_the_reading(path):
    state = {"a": noise(MIB), "b": noise(MIB, seed=1)}
    ckpt.save(state, path)
    target = {key: torch.zeros(MIB) for key in state}

    with on_hosts_of(1), counting_reads() as reads:
        ckpt.load(target, path)

    assert_same(target, state)
    assert sum(reads) / MIB == pytest.approx(4, abs=0.1)
