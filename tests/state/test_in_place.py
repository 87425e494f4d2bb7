"""A load fills what the program holds, leaves no trace, and says what it could not restore."""

import argparse
import random
import warnings

import pytest
import torch
from torch import nn

import ckpt
from tests.support.states import assert_same, noise

pytestmark = pytest.mark.filterwarnings("error::ckpt.CheckpointWarning")


@pytest.mark.parametrize("beside", [False, True], ids=["one value", "item by item"])
def test_references_into_extra_stay_valid_at_every_depth(path, beside):
    def job(stop):
        seen, inner, own = [], {"tokens": 0}, {"sum": torch.zeros(2)}
        extra = {"stats": {"by source": [inner], "pair": (seen, 1)}} | ({"own": ckpt.PerRank(own)} if beside else {})
        total = own["sum"]
        with ckpt.CheckpointManager(nn.Linear(1, 1), root=path, every=1, extra=extra) as manager:
            for step in range(manager.resume(), stop):
                inner["tokens"] += 100
                seen.append(step), total.add_(1)
                manager.step()
        return inner, seen, total[0].item()

    job(3)
    assert job(5) == ({"tokens": 500}, [0, 1, 2, 3, 4], 5 if beside else 2)
    assert ckpt.read(path / "step_00000005")["extra"]["stats"]["by source"] == [{"tokens": 500}]


@pytest.mark.parametrize("old", [None, {}, {"a": 1}, {"a": noise(2)}], ids=["none", "empty", "value", "tensor"])
@pytest.mark.parametrize("new", [7, [noise(3)], nn.Linear(1, 1)], ids=["value", "tensors", "module"])
def test_a_key_that_extra_has_gained_keeps_its_value(path, old, new):
    ckpt.CheckpointManager(model := nn.Linear(1, 1), extra=old).save_checkpoint(path)
    extra = {name: item * 0 for name, item in (old or {}).items()} | {"new": new}

    with pytest.warns(ckpt.CheckpointWarning, match=r"extra\.new"):
        ckpt.CheckpointManager(model, extra=extra).load_checkpoint(path)

    assert extra.pop("new") is new
    assert_same(extra, old or {})


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t[5:], lambda t: t.T, ckpt.PerRank])
@pytest.mark.parametrize("left", [0, 64])
def test_a_tensor_whose_storage_was_freed_is_refused(path, view, left):
    state = {"w": view(whole := noise(30, 30))}
    ckpt.save(state, path)
    whole.untyped_storage().resize_(left)

    for call in (ckpt.save, ckpt.async_save, ckpt.load):
        with pytest.raises(ckpt.CheckpointError, match="freed"):
            call(state, path)


def test_a_placeholder_for_a_partitioned_parameter_is_refused_and_an_empty_parameter_is_not(path):
    model = nn.ParameterDict({"w": nn.Parameter(torch.empty(0))})
    ckpt.save({"model": model}, path)
    model["w"].ds_numel = 100
    with pytest.raises(ckpt.CheckpointError, match=r"model\.w.*placeholder"):
        ckpt.save({"model": model}, path)


@pytest.mark.parametrize("backend", ["safetensors", "zarr", "torch_dist"])
def test_tensors_stay_resizable(path, backend):
    state = {"small": noise(3), "large": noise(300, 300).bfloat16(), "own": ckpt.PerRank([noise(2)])}
    ckpt.save(state, path, backend=backend)
    ckpt.load(state, path)
    for tensor in (state["small"], state["large"], *state["own"].value, *ckpt.read(path)["own"]):
        assert tensor.untyped_storage().resizable()


def test_what_cannot_be_saved_is_refused_at_the_first_step(path):
    manager = ckpt.CheckpointManager(nn.Linear(1, 1), root=path, every=1000, extra={"odd": object()})
    with manager, pytest.raises(ckpt.CheckpointError, match="register_codec"):
        manager.step()


def test_a_load_after_to_empty_names_the_lost_ties_and_buffers(path):
    def build():
        model = nn.ModuleDict({"embed": nn.Embedding(5, 3), "head": nn.Linear(3, 5, bias=False)})
        model.head.weight = model.embed.weight
        model.head.register_buffer("frequencies", torch.arange(1.0, 9.0), persistent=False)
        return model

    ckpt.save({"model": build()}, path)
    ckpt.load({"model": build()}, path)
    with torch.device("meta"):
        fresh = build()
    fresh.to_empty(device="cpu").head.frequencies.zero_()

    with warnings.catch_warnings(record=True, action="always") as caught:
        ckpt.load({"model": fresh}, path)
    ties, buffers = (str(warning.message) for warning in caught)
    assert "model.embed.weight" in ties and "model.head.weight" in ties and "model.head.frequencies" in buffers

    fresh.head.weight, fresh.head.frequencies = fresh.embed.weight, torch.arange(1.0, 9.0)
    ckpt.load({"model": fresh}, path)


def test_a_load_that_is_not_strict_names_what_it_left_out(path):
    ckpt.save({"a": noise(2), "old": noise(2)}, path)
    with pytest.warns(ckpt.CheckpointWarning, match="kept.*'new'.*not loaded.*'old'"):
        ckpt.load({"a": torch.zeros(2), "new": torch.zeros(2)}, path, strict=False)


@pytest.mark.parametrize("strict", [True, False])
def test_a_load_that_would_give_a_wrong_model_is_refused_and_never_advised(path, strict):
    codes = {"weight": torch.ones(2, 2, dtype=torch.int8), "weight_scale": noise(2), "bias": noise(2)}
    for saved, target, words in [
        (nn.Linear(2, 2), nn.ModuleDict({"backbone": nn.Linear(2, 2)}), "No key of the model"),
        (codes, nn.Linear(2, 2), "scales"),
    ]:
        ckpt.save({"model": saved, "step": 1}, path)
        with pytest.raises(ckpt.CheckpointError, match=words) as caught:
            ckpt.load({"model": target, "step": 0}, path, strict=strict)
        assert "pass strict=False" not in str(caught.value)


def test_extra_takes_new_options_at_a_resume_and_its_saved_form_at_a_rollback(path):
    def job(**options):
        extra = {"args": argparse.Namespace(**options), "stats": {}, "losses": [noise(1)], "dice": random.Random(0)}
        return ckpt.CheckpointManager(nn.Linear(1, 1), root=path, every=1, extra=extra), extra

    manager, first = job(rate=1)
    with manager:
        first["best"], _ = noise(2), first["dice"].random()
        manager.step()
    manager, extra = job(rate=0, new=5)
    dice = extra["dice"]
    with manager:
        with pytest.warns(ckpt.CheckpointWarning, match=r"extra\.args\.new"):
            manager.resume()
        assert vars(extra["args"]) == {"rate": 1, "new": 5} and dice.random() == first["dice"].random()
        manager.step()
        extra["losses"].append(noise(1)), extra["stats"].update(later=1)
        manager.step(), manager.rollback(2)
    assert_same([extra["best"], extra["losses"], extra["stats"]], [noise(2), [noise(1)], {}])


def test_a_value_that_shares_a_weights_memory_does_not_overwrite_it(path):
    saved, fresh = nn.Linear(2, 2), nn.Linear(2, 2)
    ckpt.save({"model": saved, "best": argparse.Namespace(weight=noise(2, 2))}, path)
    ckpt.load({"model": fresh, "best": (best := argparse.Namespace(weight=fresh.weight.detach()))}, path)
    assert_same([fresh.weight, best.weight], [saved.weight, noise(2, 2)])


def test_a_state_that_is_made_ready_for_each_save_passes_the_first_step(path):
    model = nn.Linear(4, 4)
    model.weight.untyped_storage().resize_(0)
    with ckpt.CheckpointManager(model, root=path) as manager:
        manager.step()
        model.weight.data = noise(4, 4)
        manager.save(1)
    assert manager.steps() == [1]
