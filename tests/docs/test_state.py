"""The code of the pages on states runs as written, and does what they say."""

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


@runs("docs/guide.md")
def test_the_guide(page):
    job = Given(steps=2)
    names = page.run("async_save", **job.names)
    assert names["future"].done() and not names["report"].missing
    assert_same(names["weights"], Given(steps=2).weights)

    with mock.patch.dict(values._BY_TYPE), mock.patch.dict(values._BY_TAG):
        page.run("register_codec", ckpt=ckpt)
        ckpt.save({"third": Fraction(1, 3)}, "fraction")
        assert_same(ckpt.read("fraction"), {"third": Fraction(1, 3)})


@runs("docs/surgery.md")
def test_surgery(page):
    def job(body, words):
        model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(words, 2), body: torch.nn.Linear(2, 2)})
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    ckpt.save(old := job("body", 3), "runs/old")
    names = page.run("rename=", ckpt=ckpt, **(new := job("backbone", 5)))
    assert names["report"].resized == {"model.embed.weight": ((3, 2), (5, 2))}
    assert torch.equal(new["model"].backbone.weight, old["model"].body.weight)

    new["model"].embed.requires_grad_(False)
    page.run("Trainable", ckpt=ckpt, **new)
    assert ckpt.read("runs/adapter")["model"].keys() == {"backbone.weight", "backbone.bias"}
