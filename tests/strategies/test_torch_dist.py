"""PyTorch's DCP in both directions, with torch's own writer and reader as the oracle."""

import io
import pickle
import shutil
import zipfile
from fractions import Fraction
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import ckpt
from ckpt.core.box import Box
from ckpt.core.manifest import BLOCK_BYTES
from ckpt.storage import open_storage
from ckpt.strategies.registry import open_checkpoint, save_strategy
from tests.fixtures import version_1
from tests.support.ranks import gather, run_ranks
from tests.support.states import assert_same, distributed, mesh_of, noise

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def training(seed, steps=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    if dist.is_initialized():
        fully_shard(model, mesh=mesh_of())
    groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[2].parameters(), "weight_decay": 0.5}]
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    state = {"model": model, "optimizer": optimizer, "lr_scheduler": scheduler}
    train(state, steps)
    return state


def train(state, steps):
    for _ in range(steps):
        state["model"](noise(4, 5)).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["lr_scheduler"].step()
    return dict(state["model"].state_dict())


def for_dcp(state, **options):
    model, optimizer = get_state_dict(state["model"], state["optimizer"], options=StateDictOptions(**options))
    return {"model": model, "optimizer": optimizer, "lr_scheduler": state["lr_scheduler"].state_dict()}


def counting_reads(path):
    kind = type(open_storage(path))
    return mock.patch.object(kind, "read_into", autospec=True, side_effect=kind.read_into)


def bytes_read(spy):
    return sum(len(buffer) for call in spy.call_args_list for buffer in call.args[3])


def test_torch_reads_our_tensors_ties_and_values(path):
    tied = noise(4, 2).bfloat16()
    state = {
        "model": {"embed": tied, "head": tied, "transposed": noise(3, 5).T, "fp8": noise(2).to(torch.float8_e5m2)},
        "odd": [torch.tensor(True), torch.empty(0, 2), torch.tensor([1 + 2j])],
        "large": noise(1100, 1001),
        "config": {"betas": (0.9, 0.99), "layers": [{"width": 3}, None], "sizes": [1, 2], "raw": b"\0"},
    }
    ckpt.save(state, path, backend="torch_dist")

    dcp_to_torch_save(path, path / "whole.pt")

    assert_same(torch.load(path / "whole.pt"), state)
    for place in dcp.FileSystemReader(path).read_metadata().storage_data.values():
        archive = (path / place.relative_path).read_bytes()[place.offset : place.offset + place.length]
        assert zipfile.ZipFile(io.BytesIO(archive)).testzip() is None


def test_training_resumes_exactly_in_both_directions_and_on_other_ranks(path):
    def job():
        state = training(0, steps=2)
        ckpt.save(state | {"cursor": ckpt.PerRank(dist.get_rank() + 7)}, path / "ours", backend="torch_dist")
        dcp.save(for_dcp(state), checkpoint_id=path / "nested")
        dcp.save(for_dcp(state, flatten_optimizer_state_dict=True), checkpoint_id=path / "flat")
        unbroken = {name: weight.full_tensor() for name, weight in train(state, 3).items()}

        resumed = training(1)
        target = for_dcp(resumed) | {"cursor": None}
        dcp.load(target, checkpoint_id=path / "ours")
        assert target["cursor"] == 7
        parts = {"model_state_dict": target["model"], "optim_state_dict": target["optimizer"]}
        set_state_dict(resumed["model"], resumed["optimizer"], **parts)
        resumed["lr_scheduler"].last_epoch = target["lr_scheduler"]["last_epoch"]
        assert_same(train(resumed, 3), unbroken)

        for name in ("nested", "flat"):
            ckpt.load(resumed := training(1), path / name)
            assert_same(train(resumed, 3), unbroken)
        return unbroken["0.weight"].tolist()

    unbroken = run_ranks(2, job)[0]

    ckpt.load(alone := training(1), path / "nested")
    assert alone["lr_scheduler"].last_epoch == 2
    if torch.__version__ >= "2.9":  # On gloo, FSDP2 of 2.8 sums the ranks' gradients, so one process trains otherwise.
        torch.testing.assert_close(train(alone, 3)["0.weight"], torch.tensor(unbroken))


def test_shards_reshard_in_both_directions_and_each_byte_is_read_once(path):
    whole = {"uneven": noise(1001, 301), "few": noise(1, 5), "replicated": noise(701, 403)}

    def build(fill, dim):
        return {
            k: fill(t) if k == "replicated" else distributed(fill(t), mesh_of(), Shard(dim)) for k, t in whole.items()
        }

    def job():
        ckpt.save(build(torch.clone, 0), path / "ours", backend="torch_dist")
        dcp.load(target := build(torch.zeros_like, 1), checkpoint_id=path / "ours")
        assert_same(target, whole)
        for saved, wanted in ((0, 1), (1, 0), (0, 0)):
            dcp.save(build(torch.clone, saved), checkpoint_id=path / f"{saved}{wanted}")
            with counting_reads(path) as spy:
                ckpt.load(target := build(torch.zeros_like, wanted), path / f"{saved}{wanted}")
            assert_same(target, whole)
            assert 1 <= sum(gather(bytes_read(spy))) / sum(tensor.nbytes for tensor in whole.values()) < 1.02

    run_ranks(3, job)


def test_torchs_checkpoint_is_read_as_the_tree_that_was_saved(path):
    state = {
        "model": {"a.b": noise(3, 5).T, "fp8": noise(2).to(torch.float8_e4m3fn), "none": torch.empty(0, 2)},
        "listed": [torch.tensor(3), {"name": "x"}],
        "values": {"pair": (1, noise(2)), "array": np.arange(3), "set": {1}, "nothing": None},
    }
    dcp.save(state | {"stream": io.BytesIO(b"abc")}, checkpoint_id=path)

    with counting_reads(path) as spy:
        checkpoint = open_checkpoint(open_storage(path))
    assert not spy.called
    checkpoint.verify()
    assert_same(ckpt.read(path), state | {"stream": b"abc"})


def test_a_scheduler_whose_empty_dicts_torch_dropped_is_restored(path):
    def build():
        state = training(0)
        return state | {"lr_scheduler": torch.optim.lr_scheduler.LambdaLR(state["optimizer"], partial(pow, 0.5))}

    train(saved := build(), 2)
    dcp.save(for_dcp(saved), checkpoint_id=path)

    ckpt.load(resumed := build(), path)

    assert_same(train(resumed, 2), train(saved, 2))


def test_megatrons_checkpoint_is_read(path):
    def job():
        from megatron.core import dist_checkpointing as megatron
        from megatron.core.dist_checkpointing.mapping import ShardedObject

        rank = dist.get_rank()
        state = {
            "w": megatron.ShardedTensor.from_rank_offsets(
                "layers.w", noise(2, 3, 4)[rank], (0, rank, 2), prepend_axis_num=1
            ),
            "o": ShardedObject("extra", {"rank": rank}, (2,), (rank,)),
            "iteration": 7,
        }
        with mock.patch("torch.cuda.synchronize"), mock.patch("torch.cuda.current_device", return_value="cpu"):
            megatron.save(state, str(path))

    path.mkdir(exist_ok=True)
    run_ranks(2, job)

    expected = {"layers.w": noise(2, 3, 4), "extra/shard_0_2": {"rank": 0}, "extra/shard_1_2": {"rank": 1}}
    assert_same(ckpt.read(path), expected | {"iteration": 7})


def test_a_metadata_json_of_another_program_does_not_make_a_checkpoint_megatrons(path):
    dcp.save({"w": noise(2)}, checkpoint_id=path)
    (path / "metadata.json").write_text('{"epoch": 3}')

    assert_same(ckpt.read(path), {"w": noise(2)})


def test_a_class_outside_the_allow_list_is_refused_by_name(path):
    dcp.save({"w": noise(2), "ratio": Fraction(1, 3)}, checkpoint_id=path)

    with pytest.raises(ckpt.CheckpointError, match=r"fractions\.Fraction.*allow_pickle"):
        ckpt.read(path)
    assert_same(ckpt.read(path, select="w"), {"w": noise(2)})
    assert ckpt.read(path, allow_pickle=True)["ratio"] == Fraction(1, 3)
    (path / ".metadata").write_bytes(pickle.dumps(Fraction(1, 3)))
    with pytest.raises(ckpt.CheckpointError, match=r"\.metadata holds a pickled 'fractions\.Fraction'"):
        ckpt.read(path)


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_a_file_that_is_missing_or_cut_short_is_named(path, name):
    dcp.save({"w": noise(20)}, checkpoint_id=path)

    (path / name).write_bytes((path / name).read_bytes()[:-9])
    with pytest.raises(ckpt.CorruptCheckpointError, match=f"{name} is .*cut short"):
        ckpt.read(path)
    (path / name).unlink()
    with pytest.raises(ckpt.CorruptCheckpointError, match=f"{name} is missing"):
        ckpt.read(path)


def test_a_part_of_ours_is_read_and_verified_by_the_block(path):
    whole = noise(3, BLOCK_BYTES // 4)
    ckpt.save({"w": whole}, path, backend="torch_dist")
    with (path / "distcp/__0_0.distcp").open("r+b") as file:
        file.seek(BLOCK_BYTES * 3 // 2)
        file.write(b"damage")

    def row(number):
        shard = ckpt.ShardedTensor("w", None, whole.dtype, tuple(whole.shape), Box((number, 0), (1, 10)))
        open_checkpoint(open_storage(path)).read([shard])
        return shard.data

    with counting_reads(path) as spy:
        assert_same(row(2), whole[2:, :10])
    assert bytes_read(spy) < 1.01 * BLOCK_BYTES
    with pytest.raises(ckpt.CorruptCheckpointError, match="distcp fails its checksum in 'w'"):
        row(1)


def test_the_writer_takes_a_block_at_a_time_and_writes_the_metadata_last(path):
    whole, events = noise(3, BLOCK_BYTES // 4), []

    class Lazy(ckpt.ShardedTensor):
        def view(self, box=None):
            events.append(box.numel * 4)
            return whole[box.slices(self.box)]

        def with_data(self, data, replica_id):
            return self

    kind = type(open_storage(path))
    put = kind.put
    with mock.patch.object(kind, "put", lambda self, name, data: (events.append(name), put(self, name, data))):
        shard = Lazy("w", None, whole.dtype, tuple(whole.shape), Box.whole(whole.shape))
        save_strategy("torch_dist").save({"w": shard}, path)

    assert [event for event in events if isinstance(event, int)] == [BLOCK_BYTES] * 3
    assert [event for event in events if "attempt" not in str(event)][-2:] == [".metadata", "manifest.json"]
    dcp.load(target := {"w": torch.zeros_like(whole)}, checkpoint_id=path)
    assert_same(target["w"], whole)


def test_version_1_is_read_without_a_pickle_and_also_as_plain_dcp(path):
    with mock.patch("ckpt.strategies.torch_save.pickles.Unpickler", side_effect=AssertionError):
        assert_same(ckpt.read(version_1.TORCH_DIST), version_1.tied_state("embed"))

    shutil.copytree(version_1.TORCH_DIST, path / "bare", ignore=shutil.ignore_patterns("*.json"))
    assert_same(ckpt.read(path / "bare"), version_1.tied_state("embed"))


@pytest.mark.parametrize(
    ("place", "message"),
    [(("param_groups", 10**6, "lr"), "skip more than"), (("a",) * 5000 + ("lr",), "levels of nesting")],
)
def test_a_path_in_the_metadata_that_would_exhaust_the_reader_is_refused(path, place, message):
    dcp.save({"param_groups": [{"lr": 0.1}]}, checkpoint_id=path)
    metadata = pickle.loads((path / ".metadata").read_bytes())
    metadata.planner_data["param_groups.0.lr"] = place
    (path / ".metadata").write_bytes(pickle.dumps(metadata))

    with pytest.raises(ckpt.CorruptCheckpointError, match=message):
        ckpt.read(path)
