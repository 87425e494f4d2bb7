"""Run a measurement on real gloo ranks, and time it fairly."""

import gc
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

T = TypeVar("T")


def run_on_ranks(world_size: int, function: Callable[[], T]) -> T:
    """Call `function` in fresh processes with one compute thread each, and return rank 0's result."""
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        spawn(_rank_main, (world_size, function, Path(folder)), nprocs=world_size)
        return cast(T, pickle.loads(Path(folder, "result").read_bytes()))


def _rank_main(rank: int, world_size: int, function: Callable[[], object], folder: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=world_size)
    result = function()
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def interleave(contenders: Sequence[str], repeats: int) -> Iterator[str]:
    """Each contender once a round, in rotating order, so that a slow spell of the machine falls on them all."""
    for repeat in range(repeats):
        if dist.get_rank() == 0:
            print(f"round {repeat + 1} of {repeats}", file=sys.stderr)
        for turn in range(len(contenders)):
            yield contenders[(repeat + turn) % len(contenders)]


@contextmanager
def timed(seconds: list[float]) -> Iterator[None]:
    """Start the block on all ranks together, and append the slowest rank's time to `seconds`."""
    gc.collect()  # Nobody pays for the garbage of the contender before.
    dist.barrier()
    start = time.perf_counter()
    yield
    elapsed = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    seconds.append(elapsed.item())
