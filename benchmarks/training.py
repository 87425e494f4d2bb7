"""What a checkpoint costs a training loop that keeps its core busy: 2 ranks, the model and its Adam moments."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
import torch.distributed as dist

from benchmarks import page_cache
from benchmarks.contenders import CKPT_AND_DCP, DCP, DCP_PROCESS, Contender, ProcessDcp
from benchmarks.ranks import interleave, on_each_rank, run_on_ranks, timed
from benchmarks.raw_disk import RawDisk
from benchmarks.rounds import Figures, checked_load, warm_up
from benchmarks.suite import Options, Results, Suite, Target, Timing
from benchmarks.trainer import Managed, model_and_adam
from benchmarks.workloads import random_state

WORKLOAD, STALL, LOST = "model in training", "stall", "time lost per checkpoint"
OVERLAP, COPY, BARE = "ckpt-overlap", "a plain copy", "no checkpoint"
# Long enough for a save to end within the loop. If one does not, the wait for it counts as lost.
STEPS, STEP_SECONDS = 6, 0.5

PEERS = {name: CKPT_AND_DCP[name] for name in DCP} | {DCP_PROCESS: ProcessDcp}
TARGETS = (
    Target(WORKLOAD, STALL, "within", 0.15, (COPY,), subject=OVERLAP),
    Target(WORKLOAD, LOST, "within", 0.5, DCP),
    Target(WORKLOAD, LOST, "within", 0.5, DCP, subject=OVERLAP),
)


class Loop(Protocol):
    def run(self) -> None:
        """Do the same amount of work each time."""


class BusyLoop:
    """A fixed amount of arithmetic in each step, then a collective and the optimizer's step."""

    def __init__(self, optimizer: torch.optim.Optimizer, slowest_save: float) -> None:
        self.optimizer, self.matrix, self.product = optimizer, torch.randn(512, 512), torch.empty(512, 512)
        seconds: list[float] = []
        for _ in range(3):
            with timed(seconds):
                self._multiply(10)
        self.products = round(10 * STEP_SECONDS / min(seconds))

    def run(self) -> None:
        for _ in range(STEPS):
            self._multiply(self.products)
            dist.all_reduce(self.product)
            self.optimizer.step()

    def _multiply(self, times: int) -> None:
        for _ in range(times):
            torch.mm(self.matrix, self.matrix, out=self.product)


def run(options: Options) -> Results:
    return Results(run_on_ranks(2, partial(measure, options, WORKLOAD, BusyLoop)), TARGETS)


def measure(
    options: Options, workload: str, make_loop: Callable[[torch.optim.Optimizer, float], Loop], shapes: str = "model"
) -> list[Timing]:
    """On each rank. `make_loop` is also given the seconds of the slowest save, so that its loop can outlast that."""
    state, figures = random_state(shapes), Figures()
    model, optimizer = model_and_adam(state)
    contenders: dict[str, Contender] = {
        name: PEERS[name](state)
        if name in PEERS
        else Managed(state, model, optimizer, options.scratch / name, overlap=name == OVERLAP)
        for name in options.contenders
    }
    warm_up(contenders, options.scratch, in_background=True)
    saves: list[float] = []
    for name, contender in contenders.items():  # DCP's plan cache takes effect from its second save on.
        with timed(saves):
            contender.async_save(options.scratch / name)()
        page_cache.delete(options.scratch / name)
    loop, copier = make_loop(optimizer, max(saves)), RawDisk(state)
    for name in interleave([BARE, *contenders], options.repeats):
        path = options.scratch / name
        if name == BARE:
            with timed(figures[COPY, STALL]):
                copier.async_save(path)
            with timed(figures[name, "loop"]):
                loop.run()
            continue
        with timed(figures[name, "loop"]):
            start = time.perf_counter()
            wait = contenders[name].async_save(path)
            stall = time.perf_counter() - start
            loop.run()
            wait()
        figures[name, STALL].append(max(on_each_rank(stall)))
        if name not in DCP and len(figures[name, STALL]) == options.repeats:
            checked_load(name, contenders[name], path, [])
        page_cache.delete(path)
    bare = statistics.median(figures[BARE, "loop"])
    for name in contenders:
        figures[name, LOST] = [seconds - bare for seconds in figures[name, "loop"]]
    return figures.timings(workload)


SUITE = Suite(run, ["ckpt", OVERLAP, *DCP])
