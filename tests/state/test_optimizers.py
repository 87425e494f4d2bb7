from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.distributed.tensor import DTensor

import ckpt
from tests.support.ranks import on_ranks, run_ranks
from tests.support.setups import ddp, fsdp1, whole
from tests.support.states import assert_same, noise
from tests.support.training import fsdp

MUON = ["Muon"] if torch.__version__ >= "2.9" else []
OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.1),
    "SGD with momentum": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    "AdamW": partial(optim.AdamW, lr=0.1),
    "fused AdamW": partial(optim.AdamW, lr=0.1, fused=True),
    "tensor learning rate": lambda parameters: optim.AdamW(parameters, lr=torch.tensor(0.1)),
    "Adafactor": partial(optim.Adafactor, lr=0.1),
    "LBFGS": partial(optim.LBFGS, lr=0.1, max_iter=3, history_size=4),
} | {name: partial(optim.Muon, lr=0.1) for name in MUON}


class RowScaled(optim.Optimizer):
    """Keeps a number for each row of the local shard, as optimizers with quantized state keep one for each block."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self, closure):
        loss = closure()
        for parameter in self.param_groups[0]["params"]:
            weight, gradient = (t.to_local() if isinstance(t, DTensor) else t for t in (parameter.data, parameter.grad))
            scale = self.state[parameter].setdefault("row_scale", torch.ones(len(weight), 1))
            scale += gradient.square().sum(1, keepdim=True)
            weight -= self.param_groups[0]["lr"] * gradient / scale
        return loss


class Run:
    def __init__(self, make_optimizer, seed=0, parallelize=lambda model: model):
        torch.manual_seed(seed)
        self.model = parallelize(nn.Sequential(nn.Linear(4, 6, bias=False), nn.Tanh(), nn.Linear(6, 6, bias=False)))
        self.optimizer = make_optimizer(self.model.parameters())
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def train(self, steps):
        def closure():
            self.optimizer.zero_grad()
            loss = (self.model(noise(5, 4)) - noise(5, 6)).square().mean()
            loss.backward()
            return loss

        losses = []
        for _ in range(steps):
            losses.append(self.optimizer.step(closure).item())
            for group in self.optimizer.param_groups:
                group["lr"] *= 0.9
        return losses


def assert_continues(make_optimizer, path, stop=2, **options):
    unbroken, stopped, resumed = (Run(make_optimizer, seed, **options) for seed in (0, 0, 1))
    stopped.train(stop)
    ckpt.save(stopped.state, path)

    ckpt.load(resumed.state, path)

    expected = unbroken.train(stop + 3)[stop:]
    assert resumed.train(3) == stopped.train(3) == expected, path.name
    assert_same(resumed.optimizer.state_dict(), unbroken.optimizer.state_dict(), path.name)
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict(), path.name)


@pytest.mark.parametrize("stop", [0, 1, 3])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_goes_on_as_if_unbroken(path, name, stop):
    assert_continues(OPTIMIZERS[name], path, stop)


@pytest.mark.parametrize(
    ("parallelize", "names"),
    [
        (ddp, list(OPTIMIZERS)),
        # torch's Adafactor cannot step on DTensors.
        (fsdp, ["SGD with momentum", "fused AdamW", "tensor learning rate", *MUON]),
        (fsdp1, ["SGD", "SGD with momentum", "tensor learning rate", "Adafactor"]),
        (partial(fsdp1, use_orig_params=True), ["SGD with momentum", "tensor learning rate"]),
    ],
    ids=["ddp", "fsdp2", "fsdp1", "fsdp1-orig"],
)
def test_an_optimizer_on_ranks_goes_on_as_if_unbroken(path, parallelize, names):
    run_ranks(2, lambda: [assert_continues(OPTIMIZERS[name], path / name, parallelize=parallelize) for name in names])


def test_sharded_state_is_resharded(path):
    names = ["SGD with momentum", "AdamW", *MUON]

    def contents(run):
        return [{field: whole(item) for field, item in fields.items()} for fields in run.optimizer.state.values()]

    def save(name):
        (run := Run(OPTIMIZERS[name], parallelize=fsdp)).train(2)
        ckpt.save(run.state, path / name)
        return contents(run), run.train(2)

    def load(**options):
        for name, (state, losses) in zip(names, expected, strict=True):
            run = Run(OPTIMIZERS[name], seed=1, **options)
            ckpt.load(run.state, path / name)
            assert_same(contents(run), state, name)
            # Another layout sums in another order, and Muon does so in bfloat16.
            steps = 2 if torch.__version__ >= "2.9" else 1  # On gloo, FSDP2 of 2.8 sums the ranks' gradients.
            assert run.train(steps) == pytest.approx(losses[:steps], rel=1e-2 if name == "Muon" else 1e-5)

    expected = run_ranks(2, lambda: [save(name) for name in names])[0]
    run_ranks(3, load, parallelize=fsdp)
    load()


def test_state_shaped_like_a_local_shard_loads_on_the_same_layout_and_is_refused_by_name_on_another(path):
    def refuse(**options):
        run = Run(RowScaled, seed=1, **options)
        with pytest.raises(ckpt.CheckpointError, match=r"optimizer.*\d\.weight. cannot be resharded"):
            ckpt.load(run.state, path)
        assert run.train(2) == Run(RowScaled, seed=1, **options).train(2)
        ckpt.load(run.state, path, select="model")

    run_ranks(2, lambda: (assert_continues(RowScaled, path, parallelize=fsdp), refuse(parallelize=ddp)))
    run_ranks(3, refuse, parallelize=fsdp)
    refuse()


def test_lbfgs_history_over_flat_shards_loads_on_the_same_layout_only(path):
    # One iteration a step, so that no rank stops early on what it sees in its own shard.
    lbfgs = partial(optim.LBFGS, lr=0.1, max_iter=1)
    run_ranks(2, assert_continues, lbfgs, path, stop=3, parallelize=fsdp1)

    with pytest.raises(ckpt.CheckpointError, match=r"optimizer.*0\.weight. cannot be resharded"):
        ckpt.load(Run(lbfgs).state, path)


def test_neither_a_save_nor_a_load_takes_a_step(path):
    run, steps = Run(OPTIMIZERS["AdamW"]), []
    run.optimizer.register_step_pre_hook(lambda *_: steps.append(1))

    ckpt.save(run.state, path)
    ckpt.load(run.state, path)

    assert not steps
    assert all(parameter.grad is None for parameter in run.model.parameters())


def test_a_tensor_learning_rate_stays_the_same_tensor(path):
    saved, loaded = (Run(OPTIMIZERS["tensor learning rate"]) for _ in range(2))
    saved.train(2)
    ckpt.save(saved.state, path)
    rate = loaded.optimizer.param_groups[0]["lr"]

    ckpt.load(loaded.state, path)

    assert loaded.optimizer.param_groups[0]["lr"] is rate
    assert_same(rate, saved.optimizer.param_groups[0]["lr"])


def test_groups_are_matched_by_their_parameters_and_not_their_order(path):
    def grouped(parameters, order=1):
        first, second = parameters
        return optim.AdamW([{"params": [first], "lr": 0.1}, {"params": [second], "weight_decay": 0.5}][::order])

    saved, loaded = Run(grouped), Run(partial(grouped, order=-1), seed=1)
    saved.train(2)
    ckpt.save(saved.state, path)

    ckpt.load(loaded.state, path)

    assert loaded.train(3) == saved.train(3)


def test_two_kinds_of_optimizer_share_one_model(path):
    def build(seed):
        run = Run(lambda parameters: OPTIMIZERS["Muon" if MUON else "Adafactor"]([next(parameters)]), seed)
        adam = optim.AdamW(run.model[2].parameters(), lr=0.1)
        run.optimizer.register_step_post_hook(lambda *_: (adam.step(), adam.zero_grad()))
        run.state["optimizer"] = [run.optimizer, adam]
        return run

    saved, loaded = build(0), build(1)
    saved.train(2)
    ckpt.save(saved.state, path)

    ckpt.load(loaded.state, path)

    assert loaded.train(3) == saved.train(3)


@on_ranks(2)
def test_a_frozen_parameter_has_no_state_and_starts_afresh_once_thawed(path):
    def freeze_first(wrap):
        return lambda model: (model[0].requires_grad_(False), wrap(model))[1]

    for name, wrap in {"fsdp2": fsdp, "fsdp1": partial(fsdp1, use_orig_params=True)}.items():
        assert_continues(OPTIMIZERS["AdamW"], path / name, parallelize=freeze_first(wrap))
        thawed = Run(OPTIMIZERS["AdamW"], parallelize=fsdp)

        ckpt.load(thawed.state, path / name)
        thawed.train(1)

        assert [thawed.optimizer.state[weight]["step"] for weight in thawed.model.parameters()] == [1, 3]


def test_a_parameter_does_not_take_the_state_of_another_whose_name_looks_pruned(path):
    model = nn.ParameterDict({"w": torch.ones(2), "w_orig": torch.ones(2)})
    model["w_orig"].sum().backward(), (saved := optim.Adam([model["w_orig"]])).step()
    ckpt.save({"model": model, "optimizer": saved}, path)

    with pytest.warns(ckpt.CheckpointWarning, match="did not train 'w'"):
        ckpt.load({"model": model, "optimizer": (optimizer := optim.Adam(model.parameters()))}, path)

    assert model["w"] not in optimizer.state and optimizer.state[model["w_orig"]]["step"] == 1
