"""The commands of the page on `ckpt-inspect` run as written, and do what it says."""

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


@runs("docs/cli.md")
def test_the_command_line(page, monkeypatch):
    model = language_model()
    torch.nn.init.constant_(model.model.norm.weight, 1.25)
    save_step_500(model)

    monkeypatch.setattr("ckpt.tools.doctor.sizing._MOST", 1 << 20)
    assert "ckpt works here" in page.command("doctor")
    listing = page.command("--match")
    assert "gate_proj" in listing and "q_proj" not in listing
    assert "1.25" in page.command("show")
    page.command("strip")
    assert_same(ckpt.read("models/small", select="model")["model"], dict(model.state_dict()))
    earlier = language_model()
    torch.nn.init.constant_(earlier.model.norm.weight, 0.25)
    CheckpointManager(earlier).save_checkpoint("runs/a/step_00000400")
    page.command("average")
    assert_same(ckpt.read("models/mean")["model"]["model.norm.weight"], torch.ones(32))
    page.command("convert")
    assert_same(ckpt.read(f"{page.bucket}/for-dcp", select="model")["model"], dict(model.state_dict()))
