"""What `manager.step()` costs when no save is due: 2 ranks, in a loop with a training collective."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.ranks import interleave, run_on_ranks
from benchmarks.suite import Options, Results, Suite, Target, Timing
from ckpt import CheckpointManager

# With a thousand steps in a round, the seconds in the tables read as milliseconds per step.
STEPS = 1000
WARM_UP_STEPS = 20
WORKLOAD, MEASURE = "no save due", f"{STEPS:,} steps"


@contextmanager
def _manager(root: Path) -> Iterator[Callable[[], object]]:
    """With everything that the ranks vote on: signals, a save interval and a time limit."""
    day = timedelta(days=1)
    with CheckpointManager(torch.nn.Linear(8, 8), root=root, every=day, time_limit=day) as manager:
        yield manager.step


@contextmanager
def _blocking_vote(root: Path) -> Iterator[Callable[[], object]]:
    """The usual glue: all ranks reduce a stop flag, and read it at once."""
    flag = torch.zeros(1)

    def vote() -> bool:
        dist.all_reduce(flag, dist.ReduceOp.MAX)
        return bool(flag)

    yield vote


CONTENDERS = {"ckpt": _manager, "blocking-vote": _blocking_vote}


def run(options: Options) -> Results:
    return Results(run_on_ranks(2, partial(_measure, options)), [Target(WORKLOAD, MEASURE, "under", 0.5, ())])


def _measure(options: Options) -> list[Timing]:
    seconds = defaultdict(list)
    for name in interleave(options.contenders, options.repeats):
        with CONTENDERS[name](options.scratch) as step:
            _train(step, WARM_UP_STEPS)
            seconds[name].append(_train(step, STEPS))
    return [Timing(WORKLOAD, name, MEASURE, rounds) for name, rounds in seconds.items()]


def _train(step: Callable[[], object], steps: int) -> float:
    """The seconds that the slowest rank spent inside `step`."""
    weight, inside = torch.randn(256, 256), 0.0
    for _ in range(steps):
        dist.all_reduce(weight @ weight)
        start = time.perf_counter()
        step()
        inside += time.perf_counter() - start
    slowest = torch.tensor(inside, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


SUITE = Suite(run, list(CONTENDERS))
