"""One small training for each host, stock or with ckpt's plug-in. Its dropout, shuffling and noise are all random."""

import importlib
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import ckpt
from ckpt.strategies.commit import Commit
from tests.support.ranks import gather, run_ranks

SAMPLES, BATCH = 30, 6
"""So an epoch has five steps. A batch is that of all ranks."""


@dataclass(frozen=True)
class Job:
    host: str
    layout: str
    folder: Path
    is_stock: bool = False
    steps: int = 12
    every: int = 3
    resume: object = True
    checkpointing: dict | None = None
    is_random: bool = True
    """Without dropout and noise, a run on other ranks differs only by rounding."""
    before_step: Callable = lambda step: None
    """Called on each rank during the step of this number."""
    options: dict = field(default_factory=dict)
    """The host's own settings."""

    def but(self, **changes):
        return replace(self, **changes)

    def stock(self, name="stock"):
        return replace(self, is_stock=True, folder=self.folder.with_name(name), checkpointing=None)

    def run(self, ranks=2, **options):
        """Rank 0's outcome."""
        return run_ranks(ranks, Job.here, self, timeout=60, **options)[0]

    def here(self):
        outcome = Outcome()
        os.environ["LOCAL_WORLD_SIZE"] = os.environ["WORLD_SIZE"]
        multiprocessing.set_start_method("fork", force=True)  # For the loaders' workers, as under torchrun.
        self.before_step(0)

        def step(number):
            outcome.steps.append(number)
            self.before_step(number)

        torch.manual_seed(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ckpt.CheckpointWarning)
            try:
                importlib.import_module(f"{__name__}.{self.host}").train(self, step, outcome)
            except ckpt.Preempted as stop:
                outcome.preempted_at = stop.step
        outcome.warnings = [str(one.message) for one in caught if one.category is ckpt.CheckpointWarning]
        return outcome


@dataclass
class Outcome:
    steps: list = field(default_factory=list)
    weights: dict | None = None
    preempted_at: int | None = None
    warnings: list = field(default_factory=list)
    notes: dict = field(default_factory=dict)
    """What a host's own tests look at."""

    def take_weights(self, named):
        whole = ((name, p.full_tensor() if isinstance(p, DTensor) else p) for name, p in named)
        self.weights = {name.removeprefix("module."): p.detach().float().clone().numpy() for name, p in whole}

    def assert_equals(self, other, tolerance=0.0):
        torch.testing.assert_close(self.weights, other.weights, rtol=0, atol=tolerance)


class Samples(torch.utils.data.Dataset):
    def __init__(self, is_random, count=SAMPLES):
        self.rows, self.is_random = torch.randn(count, 8, generator=torch.Generator().manual_seed(1)), is_random

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + (torch.randn(8) / 10 if self.is_random else 0)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, is_random):
        self.samples = Samples(is_random)

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


def network(is_random):
    return nn.Sequential(nn.Linear(8, 17), nn.Tanh(), nn.Dropout(0.2 * is_random), nn.Linear(17, 5))


def loss_of(output):
    return (output.float() - 1).pow(2).mean()


def sigterm_at(number):
    """Only the last rank gets it."""

    def before_step(step):
        if step == number and int(os.environ["RANK"]) == int(os.environ["LOCAL_WORLD_SIZE"]) - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    return before_step


def sigkill_before_commit_of(number):
    """All ranks die when the first has written its files for that step."""

    def before_step(step):
        if step == 0:
            kill, seal = _killer(), Commit.seal
            Commit.seal = lambda self, receipt: kill() if reached.is_set() else seal(self, receipt)
            before_step.reached = reached = threading.Event()
        elif step == number:
            ckpt.distributed.context.context_for().join()
            before_step.reached.set()

    return before_step


def sigkill_after(number, seconds):
    def before_step(step):
        if step == 0:
            before_step.kill = _killer()
        elif step == number and dist.get_rank() == 0:
            threading.Timer(seconds, before_step.kill).start()

    return before_step


def _killer():
    pids = sorted(gather(os.getpid()), key=os.getpid().__eq__)
    return lambda: [os.kill(pid, signal.SIGKILL) for pid in pids]
