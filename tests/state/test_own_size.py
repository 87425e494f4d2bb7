"""State whose size its object decides comes back as a `torch.save` round trip gives it."""

import itertools
from collections import OrderedDict, defaultdict, namedtuple

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.ao import quantization

import ckpt
from tests.state.test_optimizers import Run
from tests.support.ranks import run_ranks
from tests.support.states import assert_same, noise
from tests.support.training import fsdp

Pair = namedtuple("Pair", "tensor number")


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class WithExtraState(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def get_extra_state(self):
        return self.value

    def set_extra_state(self, value):
        self.value = value


SIZES = {
    "none": lambda: None,
    "no items": list,
    "short tensor": lambda: noise(4),
    "long tensor": lambda: noise(200, 200, seed=1),
    "one item": lambda: [noise(2)],
    "three items": lambda: [noise(3, seed=seed) for seed in range(3)],
    "mixed items": lambda: [1, noise(2), {"a": noise(1)}, "b"],
    "a tuple": lambda: (noise(2), noise(5)),
    "one key": lambda: {"a": noise(2)},
    "two keys": lambda: {"a": noise(3), "b": {"c": [noise(2)]}},
}


@pytest.mark.parametrize("kind", [Holder, WithExtraState])
def test_an_object_gets_back_what_it_saved_whatever_it_holds_now(path, kind):
    for saved, held in itertools.product(SIZES, repeat=2):
        if (saved, held) != ("one key", "two keys"):  # A key that the checkpoint lacks is missing.
            ckpt.save({"x": kind(SIZES[saved]())}, path)
            ckpt.load({"x": (fresh := kind(SIZES[held]()))}, path)
            assert_same(fresh.value, SIZES[saved](), f"{saved} into {held}")


def test_containers_keep_their_types_and_their_order(path):
    saved = [Pair(noise(2), 1), OrderedDict(z=noise(1), k=1, a=noise(2)), defaultdict(list, a=[noise(1)])]
    ckpt.save({"x": Holder(saved), "own": saved[2], "cache": Holder(saved[1])}, path)
    fresh, own, cache = Holder([]), defaultdict(list), Holder(OrderedDict(a=noise(2), old=noise(1), z=noise(1)))
    ckpt.load({"x": fresh, "own": own, "cache": cache}, path)
    assert_same([fresh.value, own, cache.value], [saved, saved[2], saved[1]])
    assert list(fresh.value[1]) == list(cache.value) == ["z", "k", "a"] and fresh.value[2]["new"] == []


def test_a_module_keeps_its_form_inside_an_object_too(path):
    for wrap in (lambda model: Holder(model.state_dict()), lambda model: model):
        ckpt.save({"x": wrap(nn.BatchNorm1d(2, affine=False))}, path)
        with pytest.raises(ckpt.CheckpointError, match="Nothing was loaded"):
            ckpt.load({"x": wrap(nn.BatchNorm1d(3, affine=False))}, path)


def test_the_callers_list_grows_in_place(path):
    ckpt.save({"history": SIZES["mixed items"]()}, path)
    ckpt.load({"history": (history := [0, torch.zeros(2)])}, path)
    assert_same(history, SIZES["mixed items"]())


@pytest.mark.parametrize("start", [0, 1, 4])
def test_each_rank_gets_a_list_of_its_own_length(path, start):
    def job():
        own = [noise(2, seed=seed) for seed in range([3, 0, 1][dist.get_rank()])]
        ckpt.save({"x": Holder(own)}, path)
        ckpt.load({"x": (fresh := Holder([torch.zeros(2) for _ in range(start)]))}, path)
        assert_same(fresh.value, own)

    run_ranks(3, job)


def test_an_object_that_hides_an_optimizer_gets_its_sharded_state_back(path):
    class Wrapper(Holder):
        def state_dict(self):
            return {"inner": self.value.state_dict()}

        def load_state_dict(self, state):
            self.value.load_state_dict(state["inner"])

    def job():
        saved, fresh = (Run(torch.optim.Adam, seed, fsdp) for seed in (0, 1))
        saved.train(2)
        ckpt.save(saved.state | {"optimizer": Wrapper(saved.optimizer)}, path)
        ckpt.load(fresh.state | {"optimizer": Wrapper(fresh.optimizer)}, path)
        assert fresh.train(2) == saved.train(2)

    run_ranks(2, job)


def observed():
    model = nn.Sequential(nn.Linear(4, 6))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("build", [observed, lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())])
@pytest.mark.parametrize("order", [list, reversed])
def test_observers_and_lazy_modules_go_on_exactly_in_any_order_of_keys(path, build, steps, order):
    def job():
        model = build()
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        return dict(order([("model", model), ("optimizer", optimizer), ("scheduler", scheduler)]))

    def train(state, steps):
        torch.manual_seed(0)
        for _ in range(steps):
            state["model"](noise(5, 4)).pow(3).sum().backward()
            state["optimizer"].step(), state["optimizer"].zero_grad(), state["scheduler"].step()
        return dict(state["model"].state_dict())

    saved, fresh = job(), job()
    train(saved, steps), ckpt.save(saved, path), ckpt.load(fresh, path)
    assert_same(train(fresh, 2), train(saved, 2))


def test_on_another_rank_count_a_list_is_rank_0s_with_a_warning(path):
    run_ranks(2, lambda: ckpt.save({"x": Holder([noise(2, seed=seed) for seed in range(2 + dist.get_rank())])}, path))
    with pytest.warns(ckpt.CheckpointWarning, match="differed between the 2 ranks"):
        ckpt.load({"x": (fresh := Holder([]))}, path)
    assert_same(fresh.value, [noise(2, seed=seed) for seed in range(2)])
