"""The code of the pages on the manager runs as written, and does what they say."""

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


@runs("docs/overlap.md")
def test_overlap(page):
    assert_resumes(page, "overlap=True")
    assert_same(ckpt.read("runs/a/step_00000500", select="model")["model"], Given(steps=500).weights)


@runs("docs/preemption.md")
def test_preemption(page):
    job = Given()

    def train_until_signalled():
        job.train()
        if job.steps == 3:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(ckpt.Preempted) as stop:
        page.run(
            "time_limit", **job.names | {"train_one_step": train_until_signalled}, timedelta=timedelta, total_steps=9
        )

    assert stop.value.code == 75 and 3 <= stop.value.step <= 5
    assert_same(ckpt.read(f"runs/a/step_{stop.value.step:08}", select="model")["model"], job.weights)


@runs("docs/manager.md")
def test_the_manager(page):
    first, second = Given(), Given(seed=1)
    for job in (first, second):
        page.run("ElasticSampler", **job.names, dataset=noise(14, 3), train_on=job.train, total_steps=510)
    assert (first.steps, second.steps) == (510, 10)
    assert_same(second.contents, first.contents)

    page.run("save_checkpoint", **first.names, tokenizer=None)
    assert_same(first.contents, second.contents)
    assert_same(ckpt.read("runs/b/actor", select="model")["model"], second.weights)


@runs("docs/history.md")
def test_history(page):
    job = Given()
    with CheckpointManager(job.model, job.optimizer, root="runs/a", every=100) as manager:
        for _ in range(400):
            job.train(), manager.step()

    page.run("rollback(200)", **(second := Given(seed=1)).names, total_steps=300)
    assert (second.steps, ckpt.Run("runs/a").steps()) == (100, [100, 200, 300])
    assert "Abandoned: 200, 300, 400" in page.command("rollback")
    assert page.run("start_from", **Given().names)["start"] == 100

    names = page.run("run.follow", ckpt=ckpt, evaluate=len)
    assert_same(names["weights"], ckpt.read("runs/a/step_00000100", select="model")["model"])
    assert names["step"] == 100


@runs("docs/tiers.md")
def test_two_tiers(page):
    job = Given(steps=1)
    with page.run("every=100,", **job.names)["manager"] as manager:
        manager.save(100)
    with (
        pytest.warns(ckpt.CheckpointWarning, match="one node"),
        page.run("LocalTier", **job.names)["manager"] as manager,
    ):
        manager.save(10)

    assert Path("nvme/run/local-tier.json").exists()
    assert_same(ckpt.read(f"{page.bucket}/run/step_00000100", select="model")["model"], job.weights)
