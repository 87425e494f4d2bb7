"""The code of the page on Hugging Face models runs as written, and does what it says."""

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


@runs("docs/huggingface.md")
def test_hugging_face(page):
    import peft
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoConfig, AutoModelForCausalLM

    (pretrained := language_model()).save_pretrained("models/base")
    names = {"ckpt": ckpt, "torch": torch, "AutoConfig": AutoConfig, "AutoModelForCausalLM": AutoModelForCausalLM}
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = page.run("to_empty", **names, fully_shard=fully_shard, device="cpu")["model"]
        assert_same(model.state_dict(), pretrained.state_dict())
    finally:
        ckpt.release()
        dist.destroy_process_group()

    save_step_500(pretrained)
    page.command("tuned")
    page.run("LoraConfig", **names, peft=peft, config=pretrained.config)
    page.command("adapter")
    page.command("--merge")
    assert peft.PeftConfig.from_pretrained("models/adapter").peft_type == "LORA"
    assert_same(type(pretrained).from_pretrained("models/merged").state_dict(), pretrained.state_dict())
    assert_same(type(pretrained).from_pretrained("models/tuned").state_dict(), pretrained.bfloat16().state_dict())
