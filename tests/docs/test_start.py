"""The code of the first pages runs as written, and does what they say."""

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


@runs("README.md")
def test_the_readme(page, tmp_path, monkeypatch):
    first, second = assert_resumes(page, "manager.resume()")
    assert_same(second.contents, first.contents)

    (tmp_path / "language").mkdir()
    monkeypatch.chdir(tmp_path / "language")
    save_step_500(model := language_model())
    assert "500" in page.command("ckpt-inspect runs/a")
    monkeypatch.setattr("ckpt.tools.doctor.sizing._MOST", 1 << 20)
    assert "ckpt works here" in page.command("doctor")
    page.command("verify")
    page.command("export")
    assert_same(dict(type(model).from_pretrained("my-model").state_dict()), dict(model.state_dict()))


@runs("docs/storage.md")
def test_storage(page):
    job = Given()
    page.run("s3://", **job.names, state={"model": job.model})
    assert_same(ckpt.read(f"{page.bucket}/run/final"), {"model": job.weights})
