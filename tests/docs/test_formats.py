"""The code of the pages on other formats runs as written, and does what they say."""

import os
import random
import re
import signal
from datetime import timedelta
from fractions import Fraction
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import zarr
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh

import ckpt
from ckpt import CheckpointManager
from ckpt.core import values
from tests.support.pages import PAGES, ROOT, Page, is_runnable, prose, snippets
from tests.support.ranks import run_ranks
from tests.support.states import assert_same, noise
from tests.docs.given import Given, assert_resumes, language_model, runs, save_step_500

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@runs("docs/moving.md")
def test_moving(page):
    old, new = Given(steps=2), Given(seed=1)
    old.save_with_dcp("runs/dcp/step_500")

    page.run("runs/dcp", **new.names)

    assert_same(new.contents, old.contents)
    assert_same(ckpt.read("runs/a/start", select="model")["model"], old.weights)


@runs("docs/dcp.md")
def test_dcp(page):
    old, new = Given(steps=2), Given(seed=1)
    old.save_with_dcp("runs/dcp/step_500", lr_scheduler=old.scheduler.state_dict())

    page.run("runs/dcp", **new.names)
    assert_same(new.contents, old.contents)
    assert new.scheduler.last_epoch == 2

    # The block's second half is another program, which has a model of its own.
    other = Given(seed=2, steps=1)
    names = {"torch": torch, "get_state_dict": lambda *_: get_state_dict(other.model, other.optimizer)}
    page.run("torch_dist", **new.names, **names, path="for-torch")
    assert_same(other.contents, old.contents)


@runs("docs/per-rank.md")
def test_per_rank_folders(page):
    old, new = Given(steps=2), Given(seed=1)
    weights, moments = get_state_dict(old.model, old.optimizer)
    rng = {"cpu": torch.get_rng_state(), "numpy": np.random.get_state(), "random": random.getstate()}
    extra = {"lr_scheduler": old.scheduler.state_dict(), "rng": rng}
    (folder := Path("global_step_40/actor")).mkdir(parents=True)
    for kind, state in {"model": weights, "optim": moments, "extra_state": extra}.items():
        torch.save(state, folder / f"{kind}_world_size_1_rank_0.pt")

    page.run("load_checkpoint", **new.names)

    assert_same(new.contents, old.contents)
    assert new.scheduler.last_epoch == 2


@runs("docs/torch-save.md")
def test_torch_save_files(page):
    old, new = Given(steps=2), Given(seed=1)
    torch.save(old.model.state_dict(), "weights.pt")
    torch.save({"model": old.model.state_dict(), "optimizer": old.optimizer.state_dict(), "step": 2}, "last.pt")

    page.run("weights.pt", **new.names)
    assert_same(new.weights, old.weights)
    new = Given(seed=2)
    assert page.run("start_from", **new.names)["start"] == 2
    assert_same(new.contents, old.contents)
    page.command("convert")
    assert_same(ckpt.read("converted"), {"model": old.weights})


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
