"""The code of the pages on other formats runs as written, and does what they say."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.utils.data import DataLoader

import ckpt
from tests.docs.given import Given, runs
from tests.support.states import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@runs("docs/moving.md")
def test_moving(page):
    old = Given(steps=2)
    old.save_with_dcp("runs/dcp/step_500", lr_scheduler=old.scheduler.state_dict())

    for section in (a_run_goes_on, from_dcp, from_torch_save, from_per_rank_folders):
        section(page, old)


def a_run_goes_on(page, old):
    page.run("runs/new", **(idle := Given(seed=1)).names, total_steps=500)
    assert_same(idle.contents, old.contents)
    page.run("runs/new", **(new := Given(seed=1)).names, total_steps=502)
    assert (new.steps, new.scheduler.last_epoch) == (2, 4)

    new, loader = Given(seed=2), DataLoader(range(8), sampler=ckpt.ElasticSampler(range(8)))
    with ckpt.CheckpointManager(new.model, new.optimizer, new.scheduler, root="runs/c", dataloader=loader) as manager:
        with pytest.raises(ckpt.CheckpointError, match="dataloader"):
            manager.resume(start_from="runs/dcp/step_500")
        assert manager.resume(start_from="runs/dcp/step_500", select=["model", "optimizer", "lr_scheduler"]) == 500
    assert_same(new.contents, old.contents)


def from_dcp(page, old):
    page.run("What DCP wrote", **(new := Given(seed=1)).names)
    assert_same(new.contents, old.contents)
    assert new.scheduler.last_epoch == 2
    assert_same(ckpt.read("runs/a/start", select="model")["model"], old.weights)

    # The block's second half is another program, which has a model of its own.
    other = Given(seed=2, steps=1)
    names = {"torch": torch, "get_state_dict": lambda *_: get_state_dict(other.model, other.optimizer)}
    page.run("torch_dist", **new.names, **names, path="for-torch")
    assert_same(other.contents, old.contents)


def from_torch_save(page, old):
    torch.save(old.model.state_dict(), "weights.pt")
    torch.save({"model": old.model.state_dict(), "optimizer": old.optimizer.state_dict(), "step": 2}, "last.pt")

    page.run("weights.pt", **(new := Given(seed=1)).names)
    assert_same(new.weights, old.weights)
    new = Given(seed=2)
    assert page.run("last.pt", **new.names)["start"] == 2
    assert_same(new.contents, old.contents)
    page.command("convert")
    assert_same(ckpt.read("converted"), {"model": old.weights})


def from_per_rank_folders(page, old):
    weights, moments = get_state_dict(old.model, old.optimizer)
    rng = {"cpu": torch.get_rng_state(), "numpy": np.random.get_state(), "random": random.getstate()}
    extra = {"lr_scheduler": old.scheduler.state_dict(), "rng": rng}
    (folder := Path("global_step_40/actor")).mkdir(parents=True)
    for kind, state in {"model": weights, "optim": moments, "extra_state": extra}.items():
        torch.save(state, folder / f"{kind}_world_size_1_rank_0.pt")

    page.run("load_checkpoint", **(new := Given(seed=1)).names)

    assert_same(new.contents, old.contents)
    assert new.scheduler.last_epoch == 2


@runs("docs/zarr.md")
def test_zarr(page):
    model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(120, 4)}).bfloat16()
    weight = model.embed.weight.detach()

    page.run('backend="zarr"', ckpt=ckpt, model=model)
    opened = page.run("open_group", zarr=zarr)
    decoded = page.run("torch.as_tensor", torch=torch, array=opened["group"]["model.embed.weight"])

    assert_same(opened["rows"], weight[:100].view(torch.uint16).numpy())
    assert_same(decoded["tensor"], weight)
    assert_same(decoded["floats"], weight.float().numpy())
