"""What a background save costs a loop of many tiny operations, which is what a GPU job's Python thread runs.

Each operation lets go of the interpreter's lock, and must win it back from any thread that a save keeps busy.
"""

import os
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.contenders import DCP, DCP_PROCESS
from benchmarks.ranks import run_on_ranks, timed
from benchmarks.suite import Options, Results, Suite, Target
from benchmarks.training import LOST, OVERLAP, measure

WORKLOAD = "model in a launch-bound loop"
PEERS = (*DCP, DCP_PROCESS)
STEP_SECONDS, LEAST_STEPS = 0.5, 4
SAVES_PER_LOOP = 2  # A save shares its core with the loop, and the wait for one that outlasts it would count as lost.

TARGETS = tuple(Target(WORKLOAD, LOST, "within", 0.33, PEERS, subject) for subject in ("ckpt", OVERLAP))


class LaunchBoundLoop:
    """A fixed number of operations on 16 elements in each step, then a collective and the optimizer's step."""

    def __init__(self, optimizer: torch.optim.Optimizer, slowest_save: float) -> None:
        self.optimizer, self.values = optimizer, torch.zeros(16)
        self.steps = max(LEAST_STEPS, round(SAVES_PER_LOOP * slowest_save / STEP_SECONDS))
        seconds: list[float] = []
        for _ in range(3):
            with timed(seconds):
                self._launch(10_000)
        self.launches = round(10_000 * STEP_SECONDS / min(seconds))

    def run(self) -> None:
        for _ in range(self.steps):
            self._launch(self.launches)
            dist.all_reduce(self.values)
            self.optimizer.step()

    def _launch(self, times: int) -> None:
        for _ in range(times):
            torch.add(self.values, self.values)


def run(options: Options, state: str = "model") -> Results:
    os.environ["MASTER_ADDR"] = "127.0.0.1"  # Where DCP's processes meet.
    return Results(run_on_ranks(2, partial(measure, options, WORKLOAD, LaunchBoundLoop, state)), TARGETS)


SUITE = Suite(run, ["ckpt", OVERLAP, *PEERS])
