"""Each environment of `make test-versions` resumes from the checkpoints of the others, on another number of ranks."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import torch

import ckpt
from tests.fixtures.version_1 import varied_state
from tests.support.ranks import run_ranks
from tests.support.states import assert_same
from tests.support.training import Job, fsdp

BACKENDS = ("safetensors", "torch_dist", "zarr")


def write(folder):
    job = Job(parallelize=fsdp)
    for step in range(3):
        job.train(step)
    for backend in BACKENDS:
        with ckpt.CheckpointManager(
            *job.parts, root=folder / backend, extra=varied_state(), backend=backend
        ) as manager:
            manager.save(3)
    contents = job.contents()
    if torch.distributed.get_rank() == 0:
        torch.save((contents, job.scheduler.get_last_lr()), folder / "expected.pt")


def check(folders):
    for folder, backend in itertools.product(folders, BACKENDS):
        job, extra = Job(seed=1, parallelize=fsdp), dict.fromkeys(varied_state())
        with ckpt.CheckpointManager(*job.parts, root=folder / backend, extra=extra) as manager:
            assert manager.resume() == 3
        assert_same((job.contents(), job.scheduler.get_last_lr()), torch.load(folder / "expected.pt"))
        assert_same(extra, varied_state())
        job.train(3)


def test_every_version_resumes_from_every_other(tmp_path):
    pythons = [sys.executable, *os.environ["CKPT_PYTHONS"].split()]
    folders = [tmp_path / str(number) for number in range(len(pythons))]
    for python, folder in zip(pythons, folders, strict=True):
        subprocess.run([python, "-m", __name__, "write", folder], check=True)
    for python in pythons:
        subprocess.run([python, "-m", __name__, "check", *folders], check=True)


if __name__ == "__main__":
    from tests.packaging import check_versions as importable

    places = [Path(place) for place in sys.argv[2:]]
    if sys.argv[1] == "write":
        run_ranks(2, importable.write, places[0])
    else:
        run_ranks(3, importable.check, places)
