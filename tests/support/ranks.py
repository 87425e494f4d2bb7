"""Run a function on real gloo ranks, each in a process of its own."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta

import cloudpickle
import torch
import torch.distributed as dist

# Forking from a server that has imported torch starts eight ranks in under a second.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.fsdp", "pytest", "ckpt.manager.manager", "megatron.core.models.gpt"]
)


@dataclass(frozen=True)
class Died:
    """The result of a rank whose process ended without returning."""

    exitcode: int


def run_ranks(world_size, function, *args, timeout=120, may_die=(), backend="gloo", **kwargs):
    """Call `function(*args, **kwargs)` on every rank and return the results, in rank order.

    The function may be a closure. A rank that raises or hangs fails the test, and so does one that dies
    unless it is listed in `may_die`. With any other `backend`, each rank takes the accelerator of its number.
    """
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    job = cloudpickle.dumps((function, args, kwargs))
    ranks = []
    try:
        for rank in range(world_size):
            receiver, sender = _PROCESSES.Pipe(duplex=False)
            process = _PROCESSES.Process(
                target=_rank_main, args=(rank, world_size, store.port, backend, dict(os.environ), job, sender)
            )
            process.start()
            sender.close()
            ranks.append((process, receiver))
        return _collect(ranks, time.monotonic() + timeout, may_die)
    finally:
        for process, receiver in ranks:
            # The whole group, since a rank may have left workers behind.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
            receiver.close()


def on_ranks(world_size, **options):
    """Make a test's body run on every rank. Its fixtures are made once and sent to all of them."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**fixtures):
            run_ranks(world_size, test, **options, **fixtures)

        return launch

    return decorate


def gather(value):
    """Every rank's `value`, in rank order."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _collect(ranks, deadline, may_die):
    results = {}
    while waiting := [rank for rank in range(len(ranks)) if rank not in results]:
        assert time.monotonic() < deadline, f"ranks {waiting} hang"
        for rank in waiting:
            process, receiver = ranks[rank]
            if not receiver.poll(0.01):
                continue
            try:
                failure, results[rank] = pickle.loads(receiver.recv_bytes())
            except EOFError:
                process.join()
                failure = None if rank in may_die else f"exit code {process.exitcode}"
                results[rank] = Died(process.exitcode)
            assert failure is None, f"rank {rank} failed: {failure}"
    return [results[rank] for rank in range(len(ranks))]


def _rank_main(rank, world_size, port, backend, environment, job, sender):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    torch.set_num_threads(1)
    try:
        store = dist.TCPStore("127.0.0.1", port)
        if backend != "gloo":
            torch.accelerator.set_device_index(rank)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=60))
        function, args, kwargs = pickle.loads(job)
        outcome = cloudpickle.dumps((None, function(*args, **kwargs)))
    except BaseException:
        outcome = pickle.dumps((traceback.format_exc(), None))
    sender.send_bytes(outcome)
    # Stay connected until the test ends us: slower ranks may still be receiving from this one.
    time.sleep(600)
