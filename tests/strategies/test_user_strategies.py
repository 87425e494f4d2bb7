"""`save` and `load` around a backend that implements only the documented methods."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import ckpt
from ckpt.strategies import (
    FullyParallelLoadStrategyWrapper,
    FullyParallelSaveStrategyWrapper,
    LoadShardedStrategy,
    SaveShardedStrategy,
    is_main_replica,
)
from tests.support.disk import flip_bit, names
from tests.support.ranks import gather, on_ranks
from tests.support.states import assert_same, noise, own_slice


def file_of(shard, folder):
    return folder / f"{shard.key}{list(shard.global_offset)}.shard"


class FilePerShardSave(SaveShardedStrategy):
    def __init__(self):
        super().__init__("file-per-shard", 1)

    def save(self, sharded_state_dict, checkpoint_dir):
        mine = [shard for shard in sharded_state_dict.values() if is_main_replica(shard.replica_id)]
        self.keys = {shard.key for shard in mine}
        for shard in mine:
            save_file({"data": shard.data.clone()}, file_of(shard, checkpoint_dir))


class FilePerShardLoad(LoadShardedStrategy):
    def load(self, sharded_state_dict, checkpoint_dir):
        self.keys = {shard.key for shard in sharded_state_dict.values()}
        return {name: load_file(file_of(shard, checkpoint_dir))["data"] for name, shard in sharded_state_dict.items()}

    def check_backend_compatibility(self, loaded_backend):
        if loaded_backend != "file-per-shard":
            raise ValueError(f"cannot read {loaded_backend}")

    def check_version_compatibility(self, loaded_version):
        if loaded_version != 1:
            raise ValueError(f"cannot read version {loaded_version}")


@pytest.mark.parametrize("verb", ["save", "async_save"])
@on_ranks(2)
def test_a_users_backend_is_made_fully_parallel(path, verb):
    def build(fill, step):
        return {"a": fill(noise(20_000)), "b": fill(noise(20_000, seed=1)), "step": step}

    saver, loader = FilePerShardSave(), FilePerShardLoad()
    state = build(torch.clone, 3) | {"w": own_slice("w", noise(4))}
    getattr(ckpt, verb)(state, path, strategy=FullyParallelSaveStrategyWrapper(saver))
    target, piece = build(torch.zeros_like, 0), own_slice("w", torch.zeros(4))
    state = target | {"w": piece}

    ckpt.load(state, path, strategy=FullyParallelLoadStrategyWrapper(loader))

    assert_same(target | {"step": state["step"]}, build(torch.clone, 3))
    assert_same(piece.data, noise(4).chunk(2)[dist.get_rank()])
    assert gather(saver.keys) == gather(loader.keys) == [{"a", "w"}, {"b", "w"}]


def test_a_users_files_are_under_the_checksums_too(path):
    ckpt.save({"w": noise(100)}, path, strategy=FilePerShardSave())
    [file] = path.glob("*.shard")
    flip_bit(file, file.stat().st_size - 1)

    with pytest.raises(ckpt.CorruptCheckpointError, match=r"w\[0\]\.shard"):
        ckpt.load({"w": torch.zeros(100)}, path, strategy=FilePerShardLoad())


def test_a_backend_with_fixed_file_names_refuses_a_committed_path(path):
    ckpt.save({"w": noise(3)}, path, strategy=FilePerShardSave())
    committed = names(path)

    with pytest.raises(ckpt.CheckpointError, match=str(path)):
        ckpt.save({"w": noise(3, seed=1)}, path, strategy=FilePerShardSave())

    target = {"w": torch.zeros(3)}
    ckpt.load(target, path, strategy=FilePerShardLoad())
    assert_same(target, {"w": noise(3)})
    assert names(path) == committed


def test_load_asks_the_strategy_whether_it_can_read_the_backend_and_its_version(tmp_path):
    newer = FilePerShardSave()
    newer.version = 2
    ckpt.save({"w": noise(3)}, tmp_path / "default")
    ckpt.save({"w": noise(3)}, tmp_path / "newer", strategy=newer)

    for name, reason in (("default", "cannot read safetensors"), ("newer", "cannot read version 2")):
        with pytest.raises(ckpt.CheckpointError, match=reason):
            ckpt.load({"w": torch.zeros(3)}, tmp_path / name, strategy=FilePerShardLoad())


def test_the_default_reader_names_a_backend_that_it_does_not_know(path):
    ckpt.save({"w": noise(3)}, path, strategy=FilePerShardSave())

    with pytest.raises(ckpt.CheckpointError, match="file-per-shard"):
        ckpt.load({"w": torch.zeros(3)}, path)


@pytest.mark.parametrize("returned", [None, {}, {"w": torch.zeros(1)}], ids=["nothing", "no key", "wrong shape"])
def test_a_load_strategy_that_does_not_return_the_tensors_is_refused(path, returned):
    ckpt.save({"w": noise(3)}, path, strategy=FilePerShardSave())
    loader = FilePerShardLoad()
    loader.load = lambda *_: returned

    with pytest.raises(ckpt.CheckpointError, match="'w'"):
        ckpt.load({"w": torch.zeros(3)}, path, strategy=loader)
