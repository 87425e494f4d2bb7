"""Optimizers and schedulers that keep more, or other, things than torch's own do."""

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer

import ckpt
from tests.state.test_optimizers import Run, assert_continues
from tests.support.ranks import run_ranks
from tests.support.setups import ddp
from tests.support.states import assert_same, noise
from tests.support.training import fsdp


class Container(optim.Optimizer):
    def __init__(self, parameters):
        first, second = parameters
        self.inner = [optim.Adam([first], 0.1), optim.SGD([second], 0.1, momentum=0.9)]
        super().__init__([group for inner in self.inner for group in inner.param_groups], {})

    def step(self, closure):
        loss = closure()
        for inner in self.inner:
            inner.step()
        return loss

    def state_dict(self):
        return {"inner": [inner.state_dict() for inner in self.inner]}

    def load_state_dict(self, state):
        for inner, own in zip(self.inner, state["inner"], strict=True):
            inner.load_state_dict(own)
        self.param_groups = [group for inner in self.inner for group in inner.param_groups]


class Remembering(optim.SGD):
    """Has state that belongs to no parameter, and an entry of its own that grows."""

    def __init__(self, parameters):
        super().__init__(parameters, 0.1)
        self.past = []

    def step(self, closure):
        self.state["count"] = self.state.get("count", 0) + 1
        self.state["noise"] = self.state.get("noise", torch.ones(3)) * 0.5
        self.past.append(next(iter(self.param_groups[0]["params"])).detach().clone())
        return super().step(closure)

    def state_dict(self):
        return super().state_dict() | {"past": self.past}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.past = state["past"]


@pytest.mark.parametrize("stop", [0, 2])
@pytest.mark.parametrize("kind", [Container, Remembering])
def test_it_goes_on_as_if_unbroken(path, kind, stop):
    assert_continues(kind, path, stop)


@pytest.mark.parametrize("kind", [Container, Remembering])
def test_it_is_resharded(path, kind):
    run_ranks(2, assert_continues, kind, path, parallelize=fsdp)
    expected = ckpt.read(path)

    def load(**options):
        ckpt.load((run := Run(kind, seed=1, **options)).state, path)
        ckpt.save(run.state, again := path.with_name("again"))
        assert_same(ckpt.read(again), expected)

    run_ranks(3, load, parallelize=fsdp)
    load()


def test_state_that_is_kept_by_position_is_refused_for_other_parameters_and_kept_apart_on_stages(path):
    ckpt.save(Run(Container).state, path)
    with pytest.raises(ckpt.CheckpointError, match="by position"):
        ckpt.load(Run(lambda parameters: Container(reversed(list(parameters)))).state, path)

    def stage():
        saved, fresh = (Run(Container, dist.get_rank() + seed) for seed in (0, 2))
        saved.train(2)
        ckpt.save({f"stage{dist.get_rank()}": saved.model, "optimizer": saved.optimizer}, path)
        ckpt.load({f"stage{dist.get_rank()}": fresh.model, "optimizer": fresh.optimizer}, path)
        assert fresh.train(2) == saved.train(2)

    run_ranks(2, stage)


def test_zero_redundancy_reshards_with_no_consolidation(path):
    def zero(parameters):
        return ZeroRedundancyOptimizer(parameters, optim.AdamW, lr=0.1)

    def save():
        (run := Run(zero, parallelize=ddp)).train(2)
        ckpt.save(run.state, path)
        return run.train(3)

    def load(make=zero, **options):
        ckpt.load((run := Run(make, seed=1, **options)).state, path)
        return run.train(3)

    expected = run_ranks(2, save)[0]
    assert run_ranks(2, load, parallelize=ddp)[0] == expected
    assert run_ranks(3, load, parallelize=ddp)[0] == pytest.approx(expected) == load(optim.AdamW)


def test_state_keeps_its_memory_order_and_follows_its_parameter_into_another(path):
    def job(form):
        model = nn.Conv2d(4, 4, 2, bias=False).to(memory_format=form)
        return {"model": model, "optimizer": optim.SGD(model.parameters())}

    def state_of(job):
        return job["optimizer"].state[job["model"].weight]

    saved = job(torch.channels_last)
    state_of(saved).update(bases=[noise(16, 16).T], same=torch.ones_like(saved["model"].weight), rows=noise(4, 4, 2, 2))
    ckpt.save(saved, path)
    for form in (torch.channels_last, torch.contiguous_format):
        ckpt.load(fresh := job(form), path)
        assert_same(state_of(fresh), state_of(saved))
        assert state_of(fresh)["bases"][0].stride() == (1, 16) and state_of(fresh)["rows"].is_contiguous()
        assert state_of(fresh)["same"].stride() == fresh["model"].weight.stride()


def test_a_group_that_was_added_in_mid_run_is_named_and_the_advice_works(path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    saved, fresh = (optim.Adam(model[1].parameters()) for _ in range(2))
    saved.add_param_group({"params": model[0].parameters(), "lr": 0.5})
    model(noise(4)).backward(), saved.step()
    ckpt.save({"model": model, "optimizer": saved}, path)

    with pytest.warns(ckpt.CheckpointWarning, match=r"0\.weight.*add it before loading"):
        ckpt.load({"model": model, "optimizer": fresh}, path)
    fresh.add_param_group({"params": model[0].parameters()})
    ckpt.load({"model": model, "optimizer": fresh}, path)
    assert_same(fresh.state_dict(), saved.state_dict())


class WarmUp(optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.after = [optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)]
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch > 1:
            self.after[0].step()
        return self.after[0].get_last_lr()


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_scheduler_that_holds_another_goes_on_as_if_unbroken(path):
    def job():
        model = nn.Linear(1, 1)
        return {"model": model, "optimizer": (inner := optim.SGD(model.parameters(), 1)), "scheduler": WarmUp(inner)}

    def rates(state):
        return [state["scheduler"].step() or state["optimizer"].param_groups[0]["lr"] for _ in range(4)]

    saved, fresh = job(), job()
    rates(saved), ckpt.save(saved, path), ckpt.load(fresh, path)
    assert rates(fresh) == rates(saved)


def test_zero_keeps_the_settings_of_a_group_that_a_rank_has_nothing_of_and_names_one_that_is_gone(path):
    def job(rates):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1, bias=False))
        groups = [{"params": list(layer.parameters()), "lr": rate} for layer, rate in zip(model, rates, strict=False)]
        return {"model": model, "optimizer": ZeroRedundancyOptimizer(groups, optim.Adam)}

    def load():
        ckpt.load(state := job([1.0, 1.0]), path)
        assert [group["lr"] for group in state["optimizer"].param_groups] == [0.1, 0.2]
        with pytest.warns(ckpt.CheckpointWarning, match=r"also trained.*1\.weight"):
            ckpt.load(job([1.0]), path)

    run_ranks(2, lambda: ckpt.save(job([0.1, 0.2]), path))
    run_ranks(3, load)
