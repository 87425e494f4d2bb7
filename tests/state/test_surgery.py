"""`select=`, `rename=`, `resize=` and `Trainable`, against doing the same by hand on whole tensors."""

import re
import warnings
from functools import partial

import pytest
import torch
from torch import nn

import ckpt
from ckpt.tools.main import main
from tests.support.ranks import run_ranks
from tests.support.setups import fsdp1
from tests.support.states import assert_same, noise
from tests.support.training import fsdp


def job(body="body", words=5, seed=0, parallelize=lambda model: model, optimizer=torch.optim.Adam, steps=0):
    torch.manual_seed(seed)
    model = nn.Sequential()
    model.embed = nn.Embedding(words, 4)
    model.add_module(body, nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    model.head = nn.Linear(4, words, bias=False)
    model.head.weight = model.embed.weight
    model = parallelize(model)
    state = {"model": model, "optimizer": optimizer(model.parameters(), 0.1)}
    for _ in range(steps):
        model(torch.arange(5)).square().mean().backward()
        state["optimizer"].step()
    return state


def contents(state, path):
    ckpt.save(state, path)
    return ckpt.read(path)


def test_select_takes_globs(path):
    saved, fresh = job(), job(seed=1)
    before = {name: tensor.clone() for name, tensor in fresh["model"].state_dict().items()}
    ckpt.save(saved, path)

    ckpt.load(fresh, path, select="model.*.[01].bias")

    biases = {name: tensor for name, tensor in saved["model"].state_dict().items() if "bias" in name}
    assert_same(dict(fresh["model"].state_dict()), before | biases)
    assert_same(ckpt.read(path, select="m*bias"), {"model": biases})
    with pytest.raises(ckpt.CheckpointError, match="matches nothing"):
        ckpt.load(fresh, path, select="*.gain")


RENAMES = [
    {"model.body": "model.backbone"},
    {"*.body.*": "*.backbone.*", "never": "mind"},
    {re.compile(r"bo(dy)\."): "backbone."},
    lambda key: key.replace("body", "backbone"),
]


@pytest.mark.parametrize("rename", RENAMES)
def test_rename_applies_to_the_optimizer_too(path, rename):
    ckpt.save(saved := job(steps=2), path)
    ckpt.load(fresh := job("backbone", seed=1), path, rename=rename)
    assert_same(list(fresh["model"].state_dict().values()), list(saved["model"].state_dict().values()))
    assert_same(fresh["optimizer"].state_dict(), saved["optimizer"].state_dict())


def test_rename_swaps_and_moves_whole_parts(path):
    saved, fresh = job(steps=2), job(seed=1)
    ckpt.save({"net": saved["model"], "adam": saved["optimizer"], "n": 3}, path)
    rename = {"net.body.0": "model.body.1", "net.body.1": "model.body.0", "net": "model", "adam": "optimizer", "n": "m"}

    ckpt.load(state := fresh | {"m": 0}, path, rename=rename)

    here, there = fresh["model"].body[0].weight, saved["model"].body[1].weight
    assert_same([here, fresh["optimizer"].state[here], state["m"]], [there, saved["optimizer"].state[there], 3])
    with pytest.raises(ckpt.CheckpointError, match="the same name"):
        ckpt.load(state, path, rename={"net.body.*.": "model."})


@pytest.mark.parametrize("words", [3, 8])
@pytest.mark.parametrize("parallelize", [fsdp, partial(fsdp1, use_orig_params=True)], ids=["fsdp2", "fsdp1"])
def test_resize_loads_the_overlap_under_any_sharding(tmp_path, words, parallelize):
    saved = contents(job(steps=2), tmp_path / "old")

    def load():
        fresh = job("backbone", words, seed=1, parallelize=parallelize)
        report = ckpt.load(fresh, tmp_path / "old", rename=RENAMES[0], resize="*.embed")
        assert report.resized["model.embed.weight"] == ((5, 4), (words, 4))
        return contents(fresh, tmp_path / "new")

    found, initial = run_ranks(3, load)[0], job(words=words, seed=1)["model"].embed.weight.detach()
    assert_same(found["model"]["head.weight"], torch.cat([saved["model"]["embed.weight"][:words], initial[5:]]))
    here, there = (tree["optimizer"]["state"]["embed.weight"]["exp_avg"] for tree in (found, saved))
    assert_same(here, torch.cat([there[:words], initial[5:] * 0 + 0.0]))


def test_a_run_starts_from_a_changed_model_and_then_resumes_its_own(tmp_path):
    factored = partial(job, optimizer=torch.optim.Adafactor)
    ckpt.CheckpointManager(*factored(steps=1).values()).save_checkpoint(tmp_path / "old")

    for expected, told in ((0, 1), (1, 0)):
        state = factored("backbone", 7)
        manager = ckpt.CheckpointManager(*state.values(), root=tmp_path / "run")
        with warnings.catch_warnings(record=True, action="always") as caught, manager:
            assert manager.resume(tmp_path / "old", rename=RENAMES[0], resize="model.head") == expected
            manager.save(1)
        assert sum("overlap" in str(warning.message) for warning in caught) == told
        assert state["optimizer"].state[state["model"].embed.weight]["row_var"].shape == (7, 1)


def adapted(seed=0, parallelize=lambda model: model):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(300, 7), nn.BatchNorm1d(7), nn.Linear(7, 2))
    model[0].requires_grad_(False)
    model[2].weight.data.copy_(noise(2, 7, seed=seed)), model[1].running_mean.fill_(seed)
    return ckpt.Trainable(parallelize(model))


def test_trainable_saves_only_what_trains_and_knows_its_base_in_any_layout(path):
    run_ranks(2, lambda: ckpt.save({"model": adapted(1, fsdp)}, path))
    assert not [key for key in ckpt.read(path)["model"] if key.startswith("0.")]
    run_ranks(3, lambda: ckpt.load({"model": adapted(2, partial(fsdp1, use_orig_params=True))}, path))

    ckpt.load({"model": (fresh := adapted(2))}, path)
    assert_same(fresh.state_dict(), adapted(1).state_dict())

    for change in (lambda weight: weight[5, 123].add_(1e-6), lambda weight: weight.copy_(weight.flip(0))):
        change(next((other := adapted(2)).parameters()).data)
        with pytest.raises(ckpt.CheckpointError, match=r"frozen base.*model\.0\.weight"):
            ckpt.load({"model": other}, path)
    with pytest.warns(ckpt.CheckpointWarning, match="kept as they were"):
        ckpt.load({"model": next(other.children())}, path, strict=False)


def test_a_parameter_that_was_frozen_after_it_had_trained_is_still_saved(path):
    def run(stop):
        model = adapted()
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
        *_, last = model.parameters()
        with ckpt.CheckpointManager(model, optimizer, root=path, every=1) as manager:
            start, loaded = manager.resume(), last.clone()
            for step in range(start, stop):
                last.requires_grad_(step < 2), optimizer.zero_grad()
                model(noise(4, 300)).square().mean().backward()
                optimizer.step(), manager.step()
        return loaded.tolist(), last.tolist()

    initial, trained = run(3)
    assert initial != trained and run(4) == run(5) == (trained, trained)


def test_what_a_load_has_filled_or_a_write_through_data_has_changed_is_still_saved(path):
    def saved_keys(model):
        ckpt.save({"model": ckpt.Trainable(model)}, path)
        return set(ckpt.read(path)["model"])

    model, teacher = (nn.Sequential(nn.Linear(2, 2, bias=False), nn.PReLU()) for _ in range(2))
    saved_keys(model)
    ckpt.load({"model": ckpt.Trainable(model)}, path)
    model[0].requires_grad_(False), teacher[0].requires_grad_(False)
    assert saved_keys(model) == {"0.weight", "1.weight"}

    assert saved_keys(teacher) == {"1.weight"}
    with pytest.raises(ckpt.CheckpointError, match=r"pass ckpt\.Trainable"):
        ckpt.load({"model": teacher}, path)
    teacher[0].weight.data.mul_(0.99)
    assert saved_keys(teacher) == {"0.weight", "1.weight"}


def test_a_converted_checkpoint_still_knows_its_base(path):
    ckpt.save({"model": adapted(1)}, path / "a")
    assert main(["convert", str(path / "a"), str(path / "b"), "--backend", "safetensors"]) == 0
    ckpt.load({"model": (fresh := adapted(2))}, path / "b")
    assert_same(fresh.state_dict(), adapted(1).state_dict())


@pytest.mark.filterwarnings("ignore:.*by position")
def test_a_plain_file_with_other_names_reaches_a_manager(path):
    saved, fresh = job(steps=2), job(seed=1)
    torch.save({"state_dict": saved["model"].state_dict(), "epoch": 3}, file := path.with_suffix(".pt"))
    ckpt.CheckpointManager(*fresh.values()).load_checkpoint(file, select="model", rename={"state_dict": "model"})
    assert_same(fresh["model"].state_dict(), saved["model"].state_dict())


def test_a_refusal_mentions_the_patterns_that_match_nothing(path):
    ckpt.save(job(), path)
    with pytest.raises(ckpt.CheckpointError, match=r"(?s)rename='body' matches no.*resize='embed.weight' matches no"):
        ckpt.load(job("trunk", words=7), path, select="model", rename={"body": "trunk"}, resize="embed.weight")


def test_state_that_cannot_be_resized_is_refused_and_the_advice_works(path):
    def projecting(parameters, rate):
        optimizer = torch.optim.SGD(parameters := list(parameters), rate)
        optimizer.state[parameters[0]]["bases"] = [torch.eye(size) for size in parameters[0].shape]
        return optimizer

    ckpt.save(job(optimizer=projecting), path)
    with pytest.raises(ckpt.CheckpointError, match=r"bases.*cannot be resized.*select="):
        ckpt.load(job(words=7, optimizer=projecting), path, resize="model.embed.weight")
    assert ckpt.load(job(words=7, optimizer=projecting), path, resize="model.embed.weight", select="model").resized


def test_trainable_counts_inside_a_wrapper_and_only_for_what_it_wraps(path):
    ckpt.save({"model": nn.DataParallel(nn.Sequential(adapted(), nn.Linear(2, 2).requires_grad_(False)))}, path)
    assert {name.rpartition(".")[0] for name in ckpt.read(path)["model"]} == {"0.1", "0.2", "1"}
