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

import torch
import torch.distributed as dist

from tests.support.traces import leaving_no_trace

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
    """Call `function(*args, **kwargs)` on every rank of a fresh launch, and return the results in rank order.

    The function may be a closure. A rank that raises or hangs fails the test, and so does one that dies
    unless it is listed in `may_die`. With any other `backend`, each rank takes the accelerator of its number.
    """
    with contextlib.closing(_Launch(world_size, backend)) as launch:
        return launch.run(functools.partial(function, *args, **kwargs), timeout, may_die)


def on_ranks(world_size, fresh=False, **options):
    """Make a test's body run on every rank. Its fixtures are made once and sent to all of them.

    The ranks go on to serve the next such test, unless this one fails or leaves a trace in them. Ask for `fresh` ones
    to measure a process, or to change what `leaving_no_trace` does not look at.
    """

    def decorate(test):
        @functools.wraps(test)
        def launch(**fixtures):
            if fresh or options:
                run_ranks(world_size, test, **options, **fixtures)
                return
            with contextlib.ExitStack() as ending:
                ranks = _shared.pop(world_size, None) or _Launch(world_size, "gloo")
                ending.callback(ranks.close)
                if all(ranks.run(functools.partial(leaving_no_trace, functools.partial(test, **fixtures)), 120, ())):
                    _shared[world_size] = ranks
                    ending.pop_all()

        return launch

    return decorate


def end_shared_ranks():
    while _shared:
        _shared.popitem()[1].close()


def gather(value):
    """Every rank's `value`, in rank order."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class _Launch:
    """Processes that form one group, and run one job after another."""

    def __init__(self, world_size, backend):
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self._ranks = []
        processes = _PROCESSES if backend == "gloo" else multiprocessing.get_context("spawn")  # CUDA does not fork.
        for rank in range(world_size):
            ours, theirs = processes.Pipe()
            process = processes.Process(target=_rank_main, args=(rank, world_size, self._store.port, backend, theirs))
            process.start()
            theirs.close()
            self._ranks.append((process, ours))

    def run(self, job, timeout, may_die):
        message, results, deadline = (dict(os.environ), os.getcwd(), _pickled(job)), {}, time.monotonic() + timeout
        for _, pipe in self._ranks:
            pipe.send(message)
        while waiting := [rank for rank in range(len(self._ranks)) if rank not in results]:
            assert time.monotonic() < deadline, f"ranks {waiting} hang"
            for rank in waiting:
                process, pipe = self._ranks[rank]
                if not pipe.poll(0.01):
                    continue
                try:
                    failure, results[rank] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionResetError):
                    process.join()
                    failure = None if rank in may_die else f"exit code {process.exitcode}"
                    results[rank] = Died(process.exitcode)
                assert failure is None, f"rank {rank} failed: {failure}"
        return [results[rank] for rank in range(len(self._ranks))]

    def close(self):
        for process, pipe in self._ranks:
            # The whole group, since a rank may have left workers behind.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
            pipe.close()
        self._store = None  # A failure's traceback holds the launch, and a forked child that collects a server crashes.


_shared = {}


def _pickled(value):
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        import cloudpickle  # For closures. Not at the top, since tests/gpu runs without it.

        return cloudpickle.dumps(value)


def _rank_main(rank, world_size, port, backend, pipe):
    os.setsid()
    torch.set_num_threads(1)
    # Between jobs a rank stays connected: slower ones may still be receiving from it.
    with contextlib.suppress(EOFError):
        while True:
            environment, folder, job = pipe.recv()
            os.environ.clear()
            os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
            os.chdir(folder)
            try:
                if not dist.is_initialized():
                    _join(rank, world_size, port, backend)
                outcome = _pickled((None, pickle.loads(job)()))
            except BaseException:
                outcome = pickle.dumps((traceback.format_exc(), None))
            pipe.send_bytes(outcome)


def _join(rank, world_size, port, backend):
    if backend != "gloo":
        torch.accelerator.set_device_index(rank)
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=60))
