"""Run a measurement on real gloo ranks, and time it fairly."""

import gc
import multiprocessing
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
from torch.multiprocessing.spawn import start_processes

T = TypeVar("T")

# Ranks fork from a server that has imported these, which saves each of them many seconds.
_PRELOADED = ["torch._dynamo", "torch.distributed.fsdp", "ckpt.manager.manager", "benchmarks.contenders"]


def run_on_ranks(world_size: int, function: Callable[[], T], backend: str = "gloo") -> T:
    """Call `function` in fresh processes with one compute thread each, and return rank 0's result."""
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    multiprocessing.set_forkserver_preload(_PRELOADED)
    method = "forkserver" if backend == "gloo" else "spawn"  # CUDA does not survive a fork.
    with tempfile.TemporaryDirectory() as folder:
        arguments = (world_size, function, Path(folder), backend, dict(os.environ))
        start_processes(_rank_main, arguments, nprocs=world_size, start_method=method)
        return cast(T, pickle.loads(Path(folder, "result").read_bytes()))


def _rank_main(
    rank: int, world_size: int, function: Callable[[], object], folder: Path, backend: str, environment: dict[str, str]
) -> None:
    os.environ.clear()  # The fork server's is that of the first launch.
    os.environ.update(environment)
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, init_method=(folder / "store").as_uri(), rank=rank, world_size=world_size)
    gc.freeze()  # Or each collection before a timing would walk through all of torch.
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
    seconds.append(max(on_each_rank(time.perf_counter() - start)))


def on_each_rank(value: float) -> list[float]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
