"""Trials are a sample by default, and run at full length under `make stress`."""

import os
import random
import subprocess
from pathlib import Path

STRESS = os.environ.get("CKPT_STRESS") == "1"


def _commit():
    try:
        command = ["git", "-C", Path(__file__).parent, "rev-parse", "--short=12", "HEAD"]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):  # A copy of the tree, without its history.
        return "0"


SEED = os.environ["CKPT_SEED"] = os.environ.get("CKPT_SEED") or _commit()
"""It changes with the commit, so that CI tries other points each time. Ranks and workers inherit it."""


def trials(quick, full):
    return full if STRESS else quick


def dice_for(name):
    return random.Random(f"{SEED} {name}")
