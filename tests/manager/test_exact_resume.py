import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torchdata.stateful_dataloader import StatefulDataLoader

import ckpt
from ckpt import CheckpointManager
from tests.support.ranks import gather, on_ranks, run_ranks
from tests.support.resuming import endless, forget_after, logged
from tests.support.setups import SETUPS, Net, Trainer, draw, fsdp2, seed_everything, whole
from tests.support.states import assert_same, noise

STEPS = 4
FSDP1 = [name for name in SETUPS if name.startswith("fsdp1") and "hybrid" not in name]


def run(setup, root=None, *, seed=0, every=None, tied=False):
    """Train up to `STEPS`, from the newest checkpoint under `root`. With no root, ckpt takes no part."""
    trainer = Trainer(setup, seed, tied)
    loader = StatefulDataLoader(range(trainer.replica, trainer.replica + 5), batch_size=3)
    manager = root and CheckpointManager(*trainer.parts, root=root, dataloader=loader, every=every)
    history = {}
    for step, tokens in zip(range(manager.resume() if manager else 0, STEPS), endless(loader), strict=False):
        history[step] = tokens.tolist(), trainer.train(tokens)
        if manager:
            manager.step()
    if manager:
        manager.close()
    return history, trainer.contents(), [scheduler.state_dict() for scheduler in trainer.schedulers], draw()


def assert_exact(setup, root, stops=(3, 2, 1), **options):
    history, *end = unbroken = run(setup, **options)
    assert_same(run(setup, root, every=1, **options), unbroken, f"{setup}, saving")
    for stop in stops:
        forget_after(root, stop)
        rest = {step: history[step] for step in range(stop, STEPS)}
        assert_same(run(setup, root, seed=stop, **options), (rest, *end), f"{setup}, resumed at {stop}")


def test_one_process_stopped_at_any_step_equals_the_unbroken_run(path):
    assert_exact("bare", path)


@pytest.mark.parametrize(
    ("world_size", "setups"),
    [(2, ["ddp", "fsdp2", "pipeline"]), (2, ["fsdp1", "fsdp1-orig"]), (4, ["hsdp", "fsdp2-tp"])],
    ids=str,
)
def test_ranks_stopped_at_any_step_equal_the_unbroken_run(path, world_size, setups):
    run_ranks(world_size, lambda: [assert_exact(setup, path / setup) for setup in setups])


@pytest.mark.parametrize(("world_size", "setups"), [(2, FSDP1), (4, ["fsdp1-hybrid", "fsdp1-hybrid-orig"])], ids=str)
def test_fsdp1_resumes_exactly_with_tied_weights_under_each_of_its_options(path, world_size, setups):
    run_ranks(world_size, lambda: [assert_exact(setup, path / setup, stops=[2], tied=True) for setup in setups])


@on_ranks(2)
def test_an_evaluation_just_before_a_save_or_a_load_leaves_no_stale_weights(path):
    for setup in ("fsdp1", "fsdp1-orig", "fsdp1-grad-op", "fsdp1-grad-op-orig", "fsdp1-bf16-orig", "fsdp2"):
        saved = Trainer(setup)
        saved.train()
        output = saved.evaluate()
        CheckpointManager(*saved.parts).save_checkpoint(path / setup)
        expected = output, saved.train(), saved.contents()

        loaded = Trainer(setup, seed=1)
        loaded.evaluate()
        CheckpointManager(*loaded.parts).load_checkpoint(path / setup)

        assert_same((loaded.evaluate(), loaded.train(), loaded.contents()), expected, setup)


@on_ranks(2)
def test_batch_norm_statistics_that_differ_between_ranks_resume_exactly(path):
    def build(setup, seed):
        torch.manual_seed(seed)
        net = Net()
        net.blocks["1"].dropout = nn.BatchNorm1d(5)
        return SETUPS[setup](net)

    for setup in ("ddp", "fsdp1", "fsdp2"):
        saved, loaded = build(setup, 0), build(setup, 1)
        saved(torch.arange(4) + dist.get_rank()).sum().backward()
        CheckpointManager(saved).save_checkpoint(path / setup)

        CheckpointManager(loaded).load_checkpoint(path / setup)

        assert_same(dict(loaded.named_buffers()), dict(saved.named_buffers()), setup)


@pytest.mark.parametrize(
    ("tied", "route"),
    [
        (False, {2: ["fsdp1", "pipeline", "fsdp1-recompute-orig"], 3: ["ddp", "ddp", "fsdp1-no-shard", "fsdp1"]}),
        (True, {3: ["fsdp1-orig", "fsdp2", "fsdp1"], 4: ["fsdp1-hybrid", "fsdp2-tp", "fsdp1-hybrid-orig", "hsdp"]}),
    ],
    ids=["untied", "tied"],
)
def test_any_set_up_loads_the_checkpoint_of_any_other(path, tied, route):
    def contents(trainer):
        ranks = gather(trainer.contents()) if trainer.is_pipeline else [trainer.contents()]
        merged = {part: {name: item for rank in ranks for name, item in rank[part].items()} for part in ranks[0]}
        return merged, trainer.optimizers[-1].param_groups[0]["lr"], trainer.schedulers[-1].state_dict()

    def take_over(setups, expected):
        for setup in setups:
            trainer = Trainer(setup, seed=1, tied=tied)
            with CheckpointManager(*trainer.parts, root=path, every=1) as manager:
                if manager.resume():
                    assert_same(contents(trainer), expected, setup)
                seed_everything(trainer.replica)  # Tensor-parallel ranks need one stream between them.
                trainer.train()
                manager.step()
            expected = contents(trainer)
        return expected

    expected = take_over(["bare"], None)
    for world_size, setups in route.items():
        expected = run_ranks(world_size, take_over, setups, expected)[0]
    take_over(["bare"], expected)

    steps = sorted(path.glob("step_*"))
    assert len(steps) == 2 + sum(map(len, route.values()))
    for step in steps:
        assert ckpt.read(step, select="model")["model"].keys() == Net().state_dict().keys()


def test_a_compiled_model_is_stored_under_the_bare_names(path):
    net = Net()

    CheckpointManager(torch.compile(net, backend="eager")).save_checkpoint(path)

    assert_same(dict(ckpt.read(path)["model"]), dict(net.state_dict()))


def test_ranks_get_their_random_streams_back_or_else_distinct_reproducible_ones(path):
    def save():
        seed_everything(dist.get_rank())
        draw()  # Leaves half of a pair of normal numbers cached.
        CheckpointManager(nn.Identity()).save_checkpoint(path)
        return draw()

    def load():
        draws = []
        with logged() as records:
            for seed in (5, 6):
                seed_everything(seed)
                CheckpointManager(nn.Identity()).load_checkpoint(path)
                draws.append(draw())
        assert draws[0] == draws[1]
        return draws[0], any("random streams" in record.getMessage() for record in records)

    saved = run_ranks(2, save)
    assert run_ranks(2, load) == [(draws, False) for draws in saved]

    draws, told = zip(*run_ranks(3, load), strict=True)
    assert all(len(set(of_generator)) == 3 for of_generator in zip(*draws, strict=True))
    assert told == (True, False, False)


def test_a_grad_scaler_an_ema_model_and_plain_values_resume_exactly(path):
    def train(until, root, seed):
        torch.manual_seed(seed)
        model = nn.Linear(3, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
        ema, generator = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5)), torch.Generator()
        generator.manual_seed(seed)
        progress = {"tokens": 0, "losses": [], "by_step": {}}
        extra = {"scaler": scaler, "ema": ema, "generator": generator, "progress": progress, "last": None}
        with CheckpointManager(model, optimizer, root=root, extra=extra, every=3) as manager:
            for step in range(manager.resume(), until):
                loss = model(torch.randn(2, 3, generator=generator)).square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                ema.update_parameters(model)
                progress["tokens"] += 2
                progress["losses"].append(loss.item())
                progress["by_step"][step] = (scaler.get_scale(), extra["last"])
                extra["last"] = step
                manager.step()
        return progress, scaler.state_dict(), ema.state_dict()

    train(4, path / "broken", seed=0)

    assert_same(train(7, path / "broken", seed=1), train(7, path / "unbroken", seed=0))


def test_selecting_the_model_starts_a_fine_tune(path):
    saved = Trainer("bare")
    saved.train()
    CheckpointManager(*saved.parts, extra={"epoch": 3}).save_checkpoint(path)
    Trainer("bare", seed=1)
    untouched = draw()
    tuned, extra = Trainer("bare", seed=1), {"task": "new"}

    CheckpointManager(*tuned.parts, extra=extra).load_checkpoint(path, select="model")

    assert_same(tuned.contents(), {"model": saved.contents()["model"], "optimizer": {}})
    assert (tuned.schedulers[0].last_epoch, extra, draw()) == (0, {"task": "new"}, untouched)


@on_ranks(2)
def test_a_new_learning_rate_is_kept_while_the_moments_are_restored(path):
    for setup in ("fsdp2", "fsdp1"):
        saved, resumed = Trainer(setup), Trainer(setup, seed=1)
        with CheckpointManager(*saved.parts, root=path / setup, every=1) as manager:
            saved.train()
            manager.step()
        resumed.optimizers[0].param_groups[0]["lr"] = 0.125

        step = CheckpointManager(*resumed.parts, root=path / setup).resume(select=["model", "optimizer.state"])

        assert (step, resumed.optimizers[0].param_groups[0]["lr"]) == (1, 0.125)
        assert_same(resumed.contents(), saved.contents(), setup)


@on_ranks(2)
def test_a_model_built_on_the_meta_device_loads_after_to_empty(path):
    saved = Trainer("fsdp2")
    saved.train()
    CheckpointManager(saved.model).save_checkpoint(path)
    for parallelize in (SETUPS["bare"], fsdp2):
        with torch.device("meta"):
            net = Net()
        model = parallelize(net)
        with pytest.raises(ckpt.CheckpointError, match="to_empty"):
            CheckpointManager(model).load_checkpoint(path)

        CheckpointManager(model.to_empty(device="cpu")).load_checkpoint(path)

        assert_same({name: whole(tensor) for name, tensor in model.state_dict().items()}, saved.contents()["model"])


def test_a_scheduler_follows_its_groups_when_their_order_changes(path):
    def build(order):
        torch.manual_seed(0)
        model = nn.Linear(3, 3)
        groups = [{"params": [getattr(model, name)], "lr": {"weight": 0.1, "bias": 0.5}[name]} for name in order]
        optimizer = torch.optim.SGD(groups)
        return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))

    def train(model, optimizer, scheduler):
        for step in range(3):
            model(noise(2, 3, seed=step)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        return model.state_dict()

    unbroken, resumed = build(["weight", "bias"]), build(["bias", "weight"])
    train(*unbroken)
    CheckpointManager(*unbroken).save_checkpoint(path)

    CheckpointManager(*resumed).load_checkpoint(path)

    assert_same(train(*resumed), train(*unbroken))
