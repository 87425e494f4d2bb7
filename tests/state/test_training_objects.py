import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ckpt
from ckpt.core.compat.tensors import HAS_TWO_STRIDED_RULES
from tests.support.disk import pieces
from tests.support.ranks import on_ranks, run_ranks
from tests.support.states import assert_same, noise
from tests.support.training import Job, fsdp


def hsdp(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))


def fsdp_over_tp(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["dp"])


def test_a_trained_job_passes_through_every_kind_of_parallelism(tmp_path):
    width = 12 if HAS_TWO_STRIDED_RULES else 10  # Old torches' own gathers are wrong for uneven strided shards.

    def take_over(parallelize, source, destination, expected):
        job = Job(seed=1, parallelize=parallelize, width=width)
        ckpt.load(job.state, tmp_path / source)
        assert_same(job.contents(), expected)
        job.train(0)
        ckpt.save(job.state, tmp_path / destination)
        return job.contents()

    first = Job(width=width)
    first.train(0)
    ckpt.save(first.state, tmp_path / "0")
    expected = first.contents()
    stages = [(4, fsdp_over_tp), (3, fsdp), (4, hsdp), (2, nn.parallel.DistributedDataParallel)]
    for stage, (world_size, parallelize) in enumerate(stages):
        expected = run_ranks(world_size, take_over, parallelize, f"{stage}", f"{stage + 1}", expected)[0]

    last = Job(seed=2, width=width)
    ckpt.load(last.state, tmp_path / "4")
    assert_same(last.contents(), expected)
    assert last.scheduler.last_epoch == 5


def test_optimizer_state_is_stored_under_parameter_names(path):
    job = Job()
    job.train(0)

    ckpt.save(job.state, path)

    assert len(pieces(path, "optimizer.state.2.weight.exp_avg")) == 1


def test_optimizer_state_follows_names_and_not_positions(path):
    saved, target = Job(), Job(seed=1)
    saved.train(0)
    ckpt.save({"model": saved.model, "optimizer": saved.optimizer}, path)
    target.optimizer = torch.optim.AdamW(list(target.model.parameters())[::-1])

    ckpt.load({"model": target.model, "optimizer": target.optimizer}, path)

    assert_same(target.contents(), saved.contents())


def test_hyperparameters_and_scheduler_come_back_with_their_types(path):
    saved, target = Job(), Job(seed=1)
    saved.optimizer.param_groups[0]["betas"] = (0.8, 0.9)
    for step in range(3):
        saved.train(step)
    ckpt.save(saved.state, path)

    ckpt.load(target.state, path)

    assert_same(target.optimizer.state_dict()["param_groups"], saved.optimizer.state_dict()["param_groups"])
    assert_same(target.scheduler.state_dict(), saved.scheduler.state_dict())


def test_an_optimizer_that_never_stepped_saves_without_stepping_and_resets_its_target(path):
    saved, target = Job(), Job(seed=1)
    target.train(0)

    ckpt.save(saved.state, path)
    ckpt.load(target.state, path)

    assert not saved.optimizer.state
    assert not target.optimizer.state
    assert_same(target.contents(), Job().contents())


@on_ranks(2)
def test_a_parameter_that_has_had_no_gradient_stays_without_state(path):
    saved, target = Job(parallelize=fsdp), Job(seed=1, parallelize=fsdp)
    saved.model(noise(4, 6)).sum().backward()
    saved.model[0].bias.grad = None
    saved.optimizer.step()
    ckpt.save(saved.state, path)

    ckpt.load(target.state, path)

    assert not target.optimizer.state.get(target.model[0].bias)
    assert_same(target.contents(), saved.contents())


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {"momentum": 0.9}), ("Adam", {"amsgrad": True}), ("Adafactor", {}), ("NAdam", {}), ("Adagrad", {})],
)
def test_other_optimizers_continue_as_if_unbroken(path, name, options):
    def build(seed):
        job = Job(seed)
        job.model.eval()
        job.optimizer = getattr(torch.optim, name)(job.model.parameters(), lr=0.01, **options)
        job.scheduler = torch.optim.lr_scheduler.StepLR(job.optimizer, 2)
        return job

    unbroken, resumed = build(0), build(1)
    unbroken.train(0)
    ckpt.save(unbroken.state, path)
    ckpt.load(resumed.state, path)

    assert [resumed.train(step) for step in range(3)] == [unbroken.train(step) for step in range(3)]


def test_an_optimizer_without_its_module_is_refused(path):
    job = Job()
    job.train(0)
    with pytest.raises(ckpt.CheckpointError, match="optimizer"):
        ckpt.save({"optimizer": job.optimizer}, path)

    ckpt.save(job.state, path)
    with pytest.raises(ckpt.CheckpointError, match="optimizer"):
        ckpt.load({"optimizer": job.optimizer}, path, strict=False)


def test_tied_parameters_stay_tied(path):
    def build():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
        model[1].weight = model[0].weight
        return model

    saved, target = build(), build()
    ckpt.save({"model": saved}, path)

    ckpt.load({"model": target}, path)

    assert target[1].weight is target[0].weight
    assert_same(target.state_dict(), saved.state_dict())
    assert len(pieces(path, "model.0.weight") + pieces(path, "model.1.weight")) == 1


class Meter:
    """Hands out copies, so only `load_state_dict` can change it."""

    def __init__(self, total, history):
        self.total, self.history = total, history

    def state_dict(self):
        return {"total": self.total.clone(), "history": list(self.history)}

    def load_state_dict(self, state):
        self.total, self.history = state["total"], state["history"]


def test_any_object_with_a_state_dict_is_restored_through_it(path):
    ckpt.save({"meters": [Meter(noise(2), [1, 2])]}, path)
    meter = Meter(torch.zeros(2), [])

    ckpt.load({"meters": [meter]}, path)

    assert_same(meter.state_dict(), {"total": noise(2), "history": [1, 2]})


class Calibrated(nn.Linear):
    calibration = None

    def get_extra_state(self):
        return self.calibration

    def set_extra_state(self, state):
        self.calibration = state


def test_a_modules_extra_state_is_restored(path):
    saved, target = Calibrated(2, 2), Calibrated(2, 2)
    saved.calibration = {"range": (0.0, 6.0)}
    ckpt.save({"model": saved}, path)

    ckpt.load({"model": target}, path)

    assert_same(target.calibration, {"range": (0.0, 6.0)})


def test_a_module_that_leaves_weights_out_of_its_state_dict_loads_the_rest_and_names_them(path):
    class WithoutBias(nn.Linear):
        def state_dict(self, **options):
            return {"weight": super().state_dict(**options)["weight"]}

    ckpt.save({"model": (saved := WithoutBias(2, 2))}, path)
    with pytest.warns(ckpt.CheckpointWarning, match=r"own state_dict\(\) leaves out 'bias'"):
        ckpt.load({"model": (model := WithoutBias(2, 2))}, path)
    assert torch.equal(model.weight, saved.weight)


def test_a_module_that_does_not_take_its_own_state_dict_back_is_refused(path):
    class Halving(nn.Linear):
        def state_dict(self, **options):
            return {"half": super().state_dict(**options)["weight"] / 2}

    ckpt.save({"model": Halving(2, 2, bias=False)}, path)
    with pytest.raises(ckpt.CheckpointError, match="does not take 'half'"):
        ckpt.load({"model": Halving(2, 2, bias=False)}, path)
