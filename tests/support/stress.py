"""Trials are short by default, and run at full length under `make stress`."""

import os

STRESS = os.environ.get("CKPT_STRESS") == "1"


def trials(quick, full):
    return full if STRESS else quick
