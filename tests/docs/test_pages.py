"""All code in the manual is run by some test, and its links lead somewhere."""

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
import importlib
from tests.docs.given import TESTED

RUN_ELSEWHERE = {
    "docs/extending.md": "tests/strategies/test_extending.py",
    **{
        f"docs/{host}.md": "tests/hosts/test_host_docs.py"
        for host in ("trainer", "accelerate", "lightning", "deepspeed")
    },
    "docs/vllm-servers.md": "tests/interop/vllm/engine/test_following.py",
    "docs/torchtitan.md": "tests/hosts/test_torchtitan.py",
}
NOT_RUN = {
    "make demo": "tests/test_examples.py runs the demo",
    "make test": "it is this suite",
    "make bench": "it takes 30 minutes",
    ".venv/bin/python -m benchmarks.chart": "it needs the results of `make bench`",
    "VLLM_SERVER_DEV_MODE=1 vllm serve": "tests/interop/vllm/engine/test_following.py starts such a server",
    "#!/bin/bash\n#SBATCH": "it needs a Slurm cluster",
    "apiVersion: batch/v1": "it needs a Kubernetes cluster",
}


def test_no_code_is_passed_over_in_silence():
    for file in Path(__file__).parent.glob("test_*.py"):
        importlib.import_module(f"tests.docs.{file.stem}")
    passed_over = [
        f"{name}:{line}"
        for name in PAGES
        for language, line, text in snippets(name)
        if not (name in TESTED | set(RUN_ELSEWHERE) if is_runnable(language, text) else text.startswith(tuple(NOT_RUN)))
    ]
    assert passed_over == []
    assert all(name in (ROOT / test).read_text() for name, test in RUN_ELSEWHERE.items())


def anchors(file):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(file), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings_that_exist():
    broken = []
    for name in PAGES:
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(name)):
            file, _, anchor = link.partition("#")
            target = (ROOT / name).parent / file if file else ROOT / name
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{name}: {link}")
    assert broken == []
