"""Any layout loads into any other. The oracle is torch's own `full_tensor()`."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed._shard import sharded_tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import ckpt
from ckpt.core.compat.tensors import HAS_TWO_STRIDED_RULES
from ckpt.strategies import CheckpointLoadStrategy, FullyParallelLoadStrategyWrapper
from tests.support.disk import names, stored_bytes
from tests.support.ranks import on_ranks, run_ranks
from tests.support.states import MIB, assert_same, distributed, mesh_of, noise, own_slice

# Even, uneven, and so short that some ranks hold nothing.
WHOLE = {"even": noise(8, 12, 4), "uneven": noise(7, 5, 3, seed=1), "short": noise(2, 1, 3, seed=2)}


def layouts_of_four_ranks():
    line, grid = mesh_of(4), mesh_of(2, 2)
    strided = {
        "fsdp over tp": (grid, _StridedShard(0, split_factor=2), Shard(0)),
        "strided": (line, _StridedShard(1, split_factor=3)),
    }
    return {
        "rows": (line, Shard(0)),
        "columns": (line, Shard(1)),
        "last axis": (line, Shard(2)),
        "replicated": (line, Replicate()),
        "hsdp": (grid, Replicate(), Shard(0)),
        "tiles": (grid, Shard(1), Shard(0)),
        "rows twice": (grid, Shard(0), Shard(0)),
    } | ({} if HAS_TWO_STRIDED_RULES else strided)  # tests/core/test_compat.py has the strided shards of old torches.


def laid_out(layout, fill=torch.clone):
    return {key: distributed(fill(whole), *layout) for key, whole in WHOLE.items()}


def exchanging(algorithm):
    return algorithm and FullyParallelLoadStrategyWrapper(CheckpointLoadStrategy(), exchange_algo=algorithm)


@pytest.mark.parametrize("algorithm", [None, "buckets", "broadcast"])
@on_ranks(4)
def test_every_dtensor_layout_loads_into_every_other(path, algorithm):
    layouts = layouts_of_four_ranks()
    ckpt.save({name: laid_out(layout) for name, layout in layouts.items()}, path)
    assert_same(ckpt.read(path), dict.fromkeys(layouts, WHOLE))

    for name, layout in layouts.items():
        target = {source: laid_out(layout, torch.zeros_like) for source in layouts}
        ckpt.load(target, path, strategy=exchanging(algorithm))
        for source, tensors in target.items():
            for key, expected in laid_out(layout).items():
                assert_same(tensors[key].to_local(), expected.to_local(), f"{key} from {source} into {name}")


def test_a_checkpoint_moves_between_rank_counts(tmp_path):
    def reshard(source, destination, axis):
        state = laid_out((mesh_of(), Shard(axis)), torch.zeros_like)
        ckpt.load(state, tmp_path / source, strategy=exchanging("buckets"))
        assert_same(state, WHOLE)
        ckpt.save(state, tmp_path / destination)

    ckpt.save(WHOLE, tmp_path / "one")
    run_ranks(2, reshard, "one", "two", axis=0)
    run_ranks(3, reshard, "two", "three", axis=1)

    plain = {key: torch.zeros_like(whole) for key, whole in WHOLE.items()}
    ckpt.load(plain, tmp_path / "three")
    assert_same(plain, WHOLE)


@on_ranks(3)
def test_a_mesh_may_be_permuted_or_leave_ranks_out(path):
    backwards, pair = dist.DeviceMesh("cpu", [2, 1, 0]), dist.DeviceMesh("cpu", [0, 2])
    whole = noise(7, 4)
    ckpt.save({"a": distributed(whole, backwards), "b": distributed(whole + 1, pair)}, path)
    assert_same(ckpt.read(path), {"a": whole, "b": whole + 1})

    target = {"a": distributed(whole * 0, pair), "b": distributed(whole * 0, backwards)}
    ckpt.load(target, path)
    assert_same(target["a"].to_local(), distributed(whole, pair).to_local())
    assert_same(target["b"].to_local(), distributed(whole + 1, backwards).to_local())


@on_ranks(2)
def test_a_partial_dtensor_is_refused_by_key(path):
    partial = DTensor.from_local(torch.ones(4), mesh_of(), [Partial()])

    with pytest.raises(ckpt.CheckpointError, match=r"(?s)grads\.sum.*Partial|Partial.*grads\.sum"):
        ckpt.save({"grads": {"sum": partial}}, path)

    assert names(path) == set()


@on_ranks(2)
def test_scalar_empty_and_tied_dtensors_round_trip(path):
    mesh = mesh_of()

    def build(fill):
        tied = distributed(fill(noise(512, 512)), mesh)
        scalar = distributed(fill(torch.tensor(3.0)), mesh, Replicate())
        return {"embed": tied, "head": tied, "scalar": scalar, "empty": distributed(torch.empty(0, 4), mesh)}

    ckpt.save(build(torch.clone), path)
    target = build(torch.zeros_like)
    ckpt.load(target, path)

    assert_same(target, build(torch.clone))
    assert stored_bytes(path) < 1.1 * MIB


@on_ranks(2)
def test_torch_sharded_tensors_save_and_load(path):
    def split(whole, boundary):
        rank = dist.get_rank()
        local = whole.tensor_split([boundary])[rank].clone()
        shard = sharded_tensor.Shard.from_tensor_and_offsets(local, [rank * boundary, 0], rank)
        return sharded_tensor.init_from_local_shards([shard], *whole.shape)

    whole = noise(7, 3)
    ckpt.save({"w": split(whole, 2)}, path)
    assert_same(ckpt.read(path), {"w": whole})

    target = split(torch.zeros(7, 3), 5)
    ckpt.load({"w": target}, path)
    assert_same(target.local_tensor(), whole.tensor_split([5])[dist.get_rank()])


@on_ranks(4)
def test_rank_offsets_place_a_shard_under_its_own_key(path):
    whole = noise(4, 8)
    row, column = divmod(dist.get_rank(), 2)
    tile = whole.chunk(2, 0)[row].chunk(2, 1)[column]
    state = {
        "anywhere": [ckpt.ShardedTensor.from_rank_offsets("tiled", tile, (0, row, 2), (1, column, 2))],
        "halves": ckpt.ShardedTensor.from_rank_offsets("copied", whole.chunk(2)[row], (0, row, 2), replica_id=column),
    }
    ckpt.save(state, path)

    target = {"tiled": distributed(torch.zeros(4, 8), mesh_of()), "x": own_slice("copied", torch.zeros(4, 8), axis=1)}
    filled = target["x"].data
    ckpt.load(target, path)
    assert_same(target["tiled"], whole)
    assert_same(filled, whole.chunk(4, 1)[dist.get_rank()])


def test_one_process_may_hold_several_shards_of_a_key(path):
    whole = noise(6, 2)
    shards = [ckpt.ShardedTensor.from_rank_offsets("w", part, (0, i, 3)) for i, part in enumerate(whole.chunk(3))]
    ckpt.save({"layers": shards}, path)

    target = {"w": torch.zeros(6, 2)}
    ckpt.load(target, path)
    assert_same(target, {"w": whole})


@on_ranks(2)
def test_pipeline_stages_hold_different_keys_and_may_swap_them(path):
    def stage(index):
        return {"layers": {f"{index}": {"weight": noise(3, seed=index), "calls": 10 + index}}}

    rank = dist.get_rank()
    ckpt.save(stage(rank), path)
    assert_same(ckpt.read(path), {"layers": stage(0)["layers"] | stage(1)["layers"]})

    target = {"layers": {f"{1 - rank}": {"weight": torch.zeros(3), "calls": 0}}}
    report = ckpt.load(target, path)
    assert_same(target["layers"][f"{1 - rank}"], stage(1 - rank)["layers"][f"{1 - rank}"])
    assert (report.missing, report.unexpected) == ((), ())


@on_ranks(2)
def test_a_rank_may_hold_nothing(path):
    ckpt.save({"w": noise(3)} if dist.get_rank() == 1 else {}, path)

    target = {"w": torch.zeros(3)} if dist.get_rank() == 0 else {}
    ckpt.load(target, path, strategy=exchanging("buckets"))
    assert_same(target, {"w": noise(3)} if dist.get_rank() == 0 else {})
