"""The ranks that run the doctor together, or the one process that runs it alone."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

import ckpt
from ckpt.core.compat.runtime import accelerator
from ckpt.core.errors import CheckpointError
from ckpt.distributed.context import context_for
from ckpt.tools.doctor.supervisor import Supervisor, within
from ckpt.tools.terminal import QuietExit

T = TypeVar("T")
Answer = TypeVar("Answer")

_SECONDS_TO_LEAVE = 5.0


def is_launched() -> bool:
    """Whether a launcher such as torchrun has started this process as a rank, which has yet to join the others."""
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys() and not dist.is_initialized()


@contextlib.contextmanager
def joined(supervisor: Supervisor, timeout: float, is_launched: bool) -> Iterator[Team]:
    """With the process group that a training script would make, if this process is a rank."""
    if is_launched:
        backend = dist.Backend.default_device_backend_map.get(accelerator() or "cpu", "gloo")
        try:
            # The supervisor has to give up first, since NCCL's own timeout aborts the process without a clean-up.
            dist.init_process_group(backend, timeout=timedelta(seconds=supervisor.patience + 30))
        except (RuntimeError, ValueError) as error:
            raise CheckpointError(
                f"The ranks could not meet: {error}. Check that they can reach MASTER_ADDR and each other, and name "
                "the right network interface in GLOO_SOCKET_IFNAME. If RANK is set by mistake, unset it to run alone."
            ) from error

    def leave() -> None:
        ckpt.release()
        if is_launched:
            dist.destroy_process_group()

    try:
        yield Team(supervisor, timeout)
    finally:
        # A broken group must not cost the report.
        with contextlib.suppress(CheckpointError, RuntimeError, TimeoutError):
            within(_SECONDS_TO_LEAVE, leave)


class Team:
    """Runs each phase on all ranks, and gives all the same result or the same error.

    The ranks agree through the key-value store, as ckpt's own calls do, so this works when the network does not.
    """

    def __init__(self, supervisor: Supervisor, timeout: float) -> None:
        self._supervisor, self.timeout = supervisor, timeout
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.backend = str(dist.get_backend()) if dist.is_initialized() else None

    def agree(self, phase: str, work: Callable[[], T], combine: Callable[[list[T]], Answer]) -> Answer:
        """Run `work`, which makes no call of ckpt's, and have rank 0 combine the ranks' results.

        If any rank has received a signal, all stop here.
        """
        self._supervisor.begin(phase)
        with context_for().ranks(f"check of {phase}", self.timeout) as ranks:
            result = work()
            signal, answer = ranks.finish(
                "",
                (self._supervisor.signal, result),
                lambda reports: (max(number for number, _ in reports), combine([found for _, found in reports])),
            )
        if signal:
            raise QuietExit(128 + signal)
        return answer

    def own(self, phase: str, work: Callable[[], T]) -> T:
        """Run `work`, and keep its result on this rank."""
        results: list[T] = []
        self.agree(phase, lambda: results.append(work()), lambda _: None)
        return results[0]

    def barrier(self, phase: str) -> None:
        self.own(phase, lambda: None)

    def first(self, phase: str, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone."""
        results: list[T] = self.agree(phase, lambda: [work()] if self.rank == 0 else [], lambda each: each[0])
        return results[0]

    def most(self, phase: str, measure: Callable[[], float]) -> float:
        return self.agree(phase, measure, lambda each: max(each))

    def time(self, phase: str, work: Callable[[], object]) -> float:
        """Start `work` on all ranks together, and return the seconds of the slowest. It makes no call of ckpt's."""
        self.barrier(phase)
        return self.most(phase, lambda: seconds_of(work))

    def time_call(self, phase: str, call: Callable[[], object]) -> float:
        """Like `time`, for a call of ckpt's, which itself fails on all ranks if it does on one."""
        self.barrier(phase)
        seconds = seconds_of(call)
        return self.most(phase, lambda: seconds)


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def count_hosts(team: Team) -> tuple[int, int]:
    """The hosts, and the most ranks that one of them has."""
    return team.agree("the hosts", socket.gethostname, lambda names: (len(set(names)), max(Counter(names).values())))


def take_device() -> torch.device:
    """This rank's accelerator, which becomes the thread's current one, or the CPU if there is none."""
    if (kind := accelerator()) is None:
        return torch.device("cpu")
    count, index = torch.accelerator.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    if count == 1 and "TORCHELASTIC_RUN_ID" not in os.environ:  # Slurm can show each rank only its own.
        index = 0
    if index >= count:
        raise CheckpointError(
            f"This host has more ranks than its {count} {kind} devices. Start it with --nproc-per-node={count}, or "
            "hide the devices to try the CPUs, as with CUDA_VISIBLE_DEVICES=''."
        )
    torch.accelerator.set_device_index(index)
    return torch.device(kind, index)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
