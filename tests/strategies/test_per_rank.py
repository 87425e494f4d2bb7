"""Folders as verl and EasyR1 write them, with torch's own `get_state_dict` and `torch.save`."""

import random
import shutil
import warnings
from argparse import Namespace
from fractions import Fraction

import fsspec
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, empty

import ckpt
from ckpt.interop.weights import stream_weights
from ckpt.storage import open_storage
from ckpt.strategies.registry import open_checkpoint
from tests.support.disk import before
from tests.support.memory import peak_growth
from tests.support.ranks import run_ranks
from tests.support.setups import Trainer, rank_and_size
from tests.support.states import assert_same, distributed, mesh_of, noise

SETUPS = ["fsdp2", "hsdp", "fsdp2-tp", "fsdp1", "fsdp1-hybrid", "ddp"]


def save_files(folder, **kinds):
    rank, size = rank_and_size()
    folder.mkdir(exist_ok=True)
    for kind, state in kinds.items():
        torch.save(state, folder / f"{kind}_world_size_{size}_rank_{rank}.pt")
    if size > 1:
        dist.barrier()


def save_run(folder, trainer, by_position=False):
    model, optimizer, scheduler = trainer.parts
    with warnings.catch_warnings(action="ignore"):  # Torch's ShardedTensor is deprecated.
        weights, state = get_state_dict(model, optimizer)
        rng = {"cpu": torch.get_rng_state(), "numpy": np.random.get_state(), "random": random.getstate()}
        extra = {"lr_scheduler": scheduler.state_dict(), "rng": rng}
        save_files(folder, model=weights, optim=optimizer.state_dict() if by_position else state, extra_state=extra)


def resumed(setup, folder, tied=False, **options):
    trainer = Trainer(setup, seed=1, tied=tied)
    ckpt.CheckpointManager(*trainer.parts).load_checkpoint(folder, **options)
    return trainer


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder of the runs that four ranks saved, and for each rank and run: its contents, and its next losses."""
    root = tmp_path_factory.mktemp("runs")

    def train():
        results = {}
        for name in [*SETUPS, "fsdp2 by position", "fsdp1 by position", "fsdp2 tied", "fsdp2 tied by position"]:
            trainer = Trainer(name.split()[0], tied="tied" in name)
            trainer.train(), trainer.train()
            save_run(root / name, trainer, "by position" in name)
            results[name] = trainer.contents(), [trainer.train(), trainer.train()]
        return results

    return root, run_ranks(4, train)


def test_a_run_goes_on_exactly_on_the_same_ranks(runs):
    root, results = runs

    def resume():
        for name in ["fsdp2", "hsdp", "fsdp2-tp", "fsdp1", "fsdp1-hybrid", "fsdp2 by position", "fsdp2 tied"]:
            trainer = resumed(name.split()[0], root / name, tied="tied" in name)
            assert [trainer.train(), trainer.train()] == results[dist.get_rank()][name][1], name

    run_ranks(4, resume)


def test_a_run_loads_on_other_ranks_under_another_parallelism(runs):
    root, results = runs

    def resume():
        for name, setup in zip(SETUPS, ["fsdp1", "fsdp2", "fsdp2", "fsdp2", "fsdp1-orig", "fsdp2"], strict=True):
            torch.testing.assert_close(resumed(setup, root / name).contents(), results[0][name][0], rtol=0, atol=0)

    run_ranks(3, resume)


@pytest.mark.parametrize("name", [*SETUPS, "fsdp2 by position", "fsdp2 tied", "fsdp2 tied by position"])
def test_a_run_loads_in_one_process(runs, name):
    root, results = runs
    trainer = resumed("bare", root / name, tied="tied" in name)
    torch.testing.assert_close(trainer.contents(), results[0][name][0], rtol=0, atol=0)
    assert trainer.schedulers[0].last_epoch == 2
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.01 * (1 + np.cos(np.pi * 2 / 10)))


def test_a_run_loads_from_s3(runs, s3_url):
    root, results = runs
    for file in (root / "fsdp2-tp").iterdir():
        with fsspec.open(f"{s3_url}/{file.name}", "wb", skip_instance_cache=True) as copy:
            copy.write(file.read_bytes())
    torch.testing.assert_close(resumed("bare", s3_url).contents(), results[0]["fsdp2-tp"][0], rtol=0, atol=0)


def test_flat_optimizer_shards_are_refused_in_another_layout_and_the_model_still_loads(runs):
    root, results = runs
    with pytest.raises(ckpt.CheckpointError, match="saved by position"):
        resumed("bare", root / "fsdp1 by position")
    trainer = resumed("bare", root / "fsdp1 by position", select="model")
    assert_same(trainer.contents()["model"], results[0]["fsdp1 by position"][0]["model"])


@pytest.mark.parametrize("kind", ["model", "optim", "extra_state"])
def test_a_missing_or_cut_file_is_named(runs, path, kind):
    shutil.copytree(runs[0] / "fsdp2", path)
    file = path / f"{kind}_world_size_4_rank_2.pt"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ckpt.CorruptCheckpointError, match=f"{file.name} is malformed or cut short"):
        ckpt.read(path)
    file.unlink()
    with pytest.raises(ckpt.CorruptCheckpointError, match=f"lacks '{file.name}'"):
        ckpt.read(path)


@pytest.mark.parametrize("name", ["fsdp2", "fsdp1"])
def test_a_gap_is_refused(runs, path, name):
    shutil.copytree(runs[0] / name, path)
    shutil.copy(path / "model_world_size_4_rank_0.pt", path / "model_world_size_4_rank_1.pt")
    with pytest.raises(ckpt.CorruptCheckpointError, match=r"'model\.embed\.weight'.*gap"):
        ckpt.read(path)


def test_files_of_two_world_sizes_are_refused(runs, path):
    shutil.copytree(runs[0] / "fsdp2", path)
    save_files(path, model={})
    with pytest.raises(ckpt.CheckpointError, match=r"world sizes \[1, 4\]"):
        ckpt.read(path)


def test_each_rank_reads_its_own_part_and_gets_its_own_buffers(tmp_path):
    def check():
        rank, mesh, weight = dist.get_rank(), mesh_of(), noise(1024, 1024)
        saved = {"weight": distributed(weight, mesh, Shard(0)), "mean": noise(3, seed=rank), "same": noise(8)[2:5]}
        save_files(tmp_path / "good", model=saved)
        model = {"weight": empty(1024, 1024, device_mesh=mesh, placements=[Shard(0)])}
        model |= {"mean": torch.zeros(3), "same": torch.zeros(3)}
        sizes = []
        with before("read_into", lambda name, offset, buffers: sizes.extend(map(len, buffers))):
            ckpt.load({"model": model}, tmp_path / "good")
        assert_same(model, saved)
        assert weight.nbytes / 2 <= sum(sizes) < weight.nbytes / 2 + 20_000
        save_files(tmp_path / "partial", model={"sum": DTensor.from_local(noise(3), mesh, [Partial()])})

    run_ranks(2, check)
    with pytest.warns(ckpt.CheckpointWarning, match=r"^'model\.mean' differed between ranks"):
        assert_same(ckpt.read(tmp_path / "good")["model"]["mean"], noise(3, seed=0))
    with pytest.raises(ckpt.CheckpointError, match=r"'model\.sum'.*placement Partial"):
        ckpt.read(tmp_path / "partial")


def test_buffers_are_told_apart_in_files_without_crcs(path):
    path.mkdir()
    torch.serialization.set_crc32_options(False)
    try:
        for rank in range(2):
            torch.save({"own": noise(3, seed=rank), "same": noise(3)}, path / f"model_world_size_2_rank_{rank}.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    manifest = open_checkpoint(open_storage(path)).manifest
    assert (list(manifest.tensors), list(manifest.values)) == (["model.same"], ["model.own"])


def test_a_load_needs_little_memory(path):
    weight = torch.arange(32 << 20, dtype=torch.int32).view(4096, -1)
    save_files(path, model={"plain": weight, "transposed": weight.T})
    model = {"plain": torch.ones_like(weight), "transposed": torch.ones(weight.T.shape, dtype=torch.int32)}
    assert peak_growth(lambda: ckpt.load({"model": model}, path)) < weight.nbytes
    assert torch.equal(model["plain"], weight)
    assert torch.equal(model["transposed"], weight.T)


def test_an_unknown_class_needs_allow_pickle(path):
    save_files(path, model={"weight": noise(2)}, extra_state={"lr_scheduler": None, "share": Fraction(1, 3)})
    with pytest.raises(ckpt.CheckpointError, match=r"rank_0\.pt holds a pickled 'fractions\.Fraction'.*allow_pickle"):
        ckpt.read(path)
    assert ckpt.read(path, allow_pickle=True)["extra"] == {"share": Fraction(1, 3)}


def test_a_stream_of_weights_says_where_allow_pickle_goes(path):
    save_files(path, model={"weight": noise(2)}, extra_state={"lr_scheduler": None, "share": Fraction(1, 3)})
    with pytest.raises(ckpt.CheckpointError, match=r"allow_pickle.*keyword of ckpt\.read"):
        dict(stream_weights(path))
    assert_same(dict(stream_weights(ckpt.read(path, allow_pickle=True)["model"])), {"weight": noise(2)})


def test_getattr_needs_allow_pickle(path):
    save_files(path, model={}, extra_state={"method": list.sort})
    with pytest.raises(ckpt.CheckpointError, match=r"'builtins\.getattr'.*allow_pickle"):
        ckpt.read(path)
    assert ckpt.read(path, allow_pickle=True)["extra"] == {"method": list.sort}


def test_the_configuration_comes_along(path):
    save_files(path, model={"weight": noise(2)})
    (path / "huggingface").mkdir()
    (path / "huggingface" / "config.json").write_text("{}")
    checkpoint = open_checkpoint(open_storage(path))
    assert {n: checkpoint.attachment(n) for n in checkpoint.manifest.attachments} == {"huggingface/config.json": b"{}"}


def test_naming_an_optimizers_parameters_by_their_order_is_never_silent(runs):
    with pytest.warns(ckpt.CheckpointWarning, match="saved by position"):
        resumed("bare", runs[0] / "fsdp2 by position")


def test_replicas_that_differ_are_refused(path):
    def save():
        expert = DTensor.from_local(torch.full((2,), float(dist.get_rank())), mesh_of(), [Replicate()])
        save_files(path, model={"expert": expert})

    run_ranks(2, save)
    with pytest.raises(ckpt.CheckpointError, match=r"'model.expert' .* saved different values"):
        ckpt.read(path)


def test_tensors_inside_a_trusted_object_are_read(path):
    save_files(path, model={}, extra_state={"args": Namespace(scale=torch.ones(2))})

    assert ckpt.read(path, allow_pickle=True)["extra"]["args"].scale.tolist() == [1, 1]
