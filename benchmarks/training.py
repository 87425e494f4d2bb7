"""What a checkpoint costs a training loop that keeps its core busy: 2 ranks, the model and its Adam moments."""

import statistics
import time
from functools import partial

import torch
import torch.distributed as dist

from benchmarks import page_cache
from benchmarks.contenders import CKPT_AND_DCP, DCP, Contender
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

TARGETS = (
    Target(WORKLOAD, STALL, "within", 0.2, (COPY,), subject=OVERLAP),
    Target(WORKLOAD, LOST, "within", 0.5, DCP),
    Target(WORKLOAD, LOST, "within", 0.5, DCP, subject=OVERLAP),
)


class Loop:
    """A fixed amount of arithmetic in each step, then a collective and the optimizer's step."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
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
    return Results(run_on_ranks(2, partial(_measure, options)), TARGETS)


def _measure(options: Options) -> list[Timing]:
    state, figures = random_state("model"), Figures()
    model, optimizer = model_and_adam(state)
    contenders: dict[str, Contender] = {
        name: CKPT_AND_DCP[name](state)
        if name in DCP
        else Managed(state, model, optimizer, options.scratch / name, overlap=name == OVERLAP)
        for name in options.contenders
    }
    loop, copier = Loop(optimizer), RawDisk(state)
    warm_up(contenders, options.scratch, in_background=True)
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
    return figures.timings(WORKLOAD)


SUITE = Suite(run, ["ckpt", OVERLAP, *DCP])
