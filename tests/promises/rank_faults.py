"""Runs a call on fresh ranks, of which one fails at a chosen point. Most of a case is waiting, so many run at once.

A point is anywhere that a clean run is seen to pass: a round of agreement, rank 0's decision in that round, a step
of the exchange, or an access to storage. Ranks 0 and 1 share a host, and rank 2 has one of its own.
"""

import collections
import contextlib
import errno
import gc
import itertools
import multiprocessing.connection
import os
import signal
import socket
import time
from dataclasses import dataclass, field, replace
from datetime import timedelta
from unittest import mock

import torch.distributed as dist

import ckpt
from ckpt.distributed.coordinator import Coordinator
from ckpt.distributed.transport.group import OwnGroup
from ckpt.distributed.transport.host import Host
from tests.promises.rank_calls import CALLS, WORLD_SIZE, write_sources
from tests.support.disk import before

SILENCES = ("dies", "stalls", "strays")
_AT_ONCE, _STARTING_AT_ONCE = 20, 3
_HANG = 60
_FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Case:
    call: str
    fault: str | None = None
    culprit: int | None = None
    point: tuple[str, str, int] | None = None
    """Its kind, its name, and how often the rank has passed one like it."""
    instead: str | None = None
    """The call that the culprit makes in place of `call`."""
    store_on_rank_0: bool = False
    """As without torchrun, whose agent otherwise hosts the store."""
    timeout: float = 3.0


@dataclass
class Outcome:
    case: Case
    struck: float | None = None
    ended: dict = field(default_factory=dict)
    """By rank: when its call ended, and the error if it raised."""
    points: dict = field(default_factory=dict)


class Stage:
    """Forks the ranks of each case from this process, in which every call has already imported what it needs."""

    def __init__(self, folder, store_port):
        dist.destroy_process_group()
        self._folder, self._store_port, self._numbers = folder, store_port, itertools.count()
        write_sources(folder / "sources")
        for call in CALLS.values():
            call(self._fresh_folder(), 60)
        gc.freeze()

    def run(self, cases):
        waiting, running, outcomes = collections.deque(cases), [], []
        while waiting or running:
            starting = sum(job.outcome.struck is None for job in running)
            if waiting and len(running) < _AT_ONCE and starting < _STARTING_AT_ONCE:
                running.append(_Job(waiting.popleft(), self._fresh_folder(), self._fresh_folder(), self._store_port))
                continue
            multiprocessing.connection.wait([pipe for job in running for pipe in job.pipes.values()], 1)
            for job in [job for job in running if job.is_over()]:
                running.remove(job)
                job.stop()
                case = job.outcome.case
                if job.was_premature() and case.timeout < 20:
                    waiting.append(replace(case, timeout=2 * case.timeout))
                else:
                    outcomes.append(job.outcome)
        return outcomes

    def _fresh_folder(self):
        folder = self._folder / str(next(self._numbers))
        folder.mkdir()
        for source in (self._folder / "sources").iterdir():
            (folder / source.name).mkdir()
            for file in source.iterdir():
                os.link(file, folder / source.name / file.name)
        return folder


class _Job:
    def __init__(self, case, folder, other_folder, store_port):
        self.outcome, self.pipes, self._processes = Outcome(case), {}, []
        self._started = time.monotonic()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(WORLD_SIZE):
                self.pipes[rank], sender = _FORK.Pipe(duplex=False)
                arguments = (case, rank, folder, other_folder, store_port, listener, sender)
                self._processes.append(_FORK.Process(target=_rank_main, args=arguments))
                self._processes[-1].start()
                sender.close()

    def is_over(self):
        outcome, case = self.outcome, self.outcome.case
        for rank, pipe in list(self.pipes.items()):
            try:
                while pipe.poll():
                    when, report = pipe.recv()
                    if report is None:
                        outcome.struck = when
                    else:
                        outcome.ended[rank], outcome.points[rank] = (when, report[0]), report[1]
            except EOFError:
                self.pipes.pop(rank).close()
        silent = {case.culprit} if case.fault in SILENCES else set()
        return self.pipes.keys() <= silent or time.monotonic() > (outcome.struck or self._started) + _HANG

    def was_premature(self):
        """On a crowded machine a short timeout can run out before the fault, and then nothing has been tried."""
        outcome = self.outcome
        return outcome.case.fault is not None and outcome.struck is None and len(outcome.ended) == WORLD_SIZE

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
            process.close()
        for pipe in self.pipes.values():
            pipe.close()


def _rank_main(case, rank, folder, other_folder, store_port, listener, sender):
    hosts = case.store_on_rank_0 and rank == 0
    port = listener.getsockname()[1] if case.store_on_rank_0 else store_port
    descriptor = listener.detach() if hosts else listener.close()
    store = dist.TCPStore("127.0.0.1", port, is_master=hosts, wait_for_workers=False, master_listen_fd=descriptor)
    store = dist.PrefixStore(folder.name, store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD_SIZE, timeout=timedelta(seconds=2 * _HANG))
    dist.barrier()
    call, points, error, guilty = case.call, [], None, rank == case.culprit
    is_broken = False

    def passing(kind, name):
        nonlocal is_broken
        points.append(point := (kind, name, sum(earlier[:2] == (kind, name) for earlier in points)))
        if guilty and point == case.point:
            sender.send((time.monotonic(), None))
            is_broken = case.fault == "loses its disk"
            _strike(case, other_folder)
        if is_broken and kind == "storage":
            code = errno.ENOSPC if name in ("put", "create") else errno.EIO
            raise OSError(code, os.strerror(code))

    if guilty and case.point is None:
        sender.send((time.monotonic(), None))
        call, folder = (case.instead, folder) if case.instead else (call, other_folder)
    try:
        with _watching(passing):
            CALLS[call](folder, case.timeout)
    except Exception as raised:
        error = (isinstance(raised, ckpt.CheckpointError), f"{type(raised).__name__}: {raised}")
    sender.send((time.monotonic(), (error, points)))
    os._exit(0)  # As an uncaught error would: the others must not depend on this rank any longer.


def _strike(case, other_folder):
    if case.fault == "raises":
        raise ValueError("injected")
    if case.fault == "strays":
        ckpt.save({"stray": 1}, other_folder / "stray", timeout=case.timeout)
    if case.fault in ("dies", "stalls"):
        # To this very thread, which would otherwise go on until the main one has taken the signal.
        signal.raise_signal(signal.SIGKILL if case.fault == "dies" else signal.SIGSTOP)


@contextlib.contextmanager
def _watching(passing):
    scatter = Coordinator.scatter

    def watched_scatter(ranks, phase, report, decide):
        name = phase.partition(" /")[0]  # Each case has a folder of its own.
        passing("round", name)
        return scatter(ranks, phase, report, lambda reports: (passing("decision", name), decide(reports))[1])

    def watched(owner, method):
        original = getattr(owner, method)
        return mock.patch.object(owner, method, lambda *args: (passing("exchange", method), original(*args))[1])

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(mock.patch.object(Coordinator, "scatter", watched_scatter))
        hooks.enter_context(mock.patch("socket.gethostname", return_value=f"node{dist.get_rank() // 2}"))
        for method in ("connect", "send_and_receive", "broadcast"):
            hooks.enter_context(watched(OwnGroup, method))
        hooks.enter_context(watched(Host, "barrier"))
        for method in ("put", "create", "read_into"):
            hooks.enter_context(before(method, lambda *_, method=method, **__: passing("storage", method)))
        yield
