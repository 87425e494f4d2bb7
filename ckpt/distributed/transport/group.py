"""A process group of ckpt's own, which can be aborted without harm to the training's."""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ckpt.core.compat import backends
from ckpt.core.compat.backends import Backend
from ckpt.core.compat.threads import settle, start_thread
from ckpt.core.devices import on_device
from ckpt.core.errors import TransferError
from ckpt.distributed.store_client import StoreClient, StoreLostError

T = TypeVar("T")
Addressed = tuple[torch.Tensor, int]
"""A row of bytes, and the peer."""

_TIME_TO_REPORT = 10.0
_TIME_TO_CLOSE = 10.0
_QUIET = 0.5  # A wait that lasts this long begins to ask, at this interval, whether another rank has given up.
_LONGEST_NAP = 0.001

_backends: dict[str, Backend] = {}
"""By the group's name. A forked child keeps them, since destroying one waits for threads that the child lacks."""


def patience(timeout: float) -> float:
    """How long a transfer may wait. Its rank must report the stalled one before the others count it as missing too."""
    return timeout - min(timeout / 3, _TIME_TO_REPORT)


class OwnGroup:
    """The ranks of a call, over gloo if `device` is the CPU and otherwise over NCCL. Operations are launched in the
    caller's order, and `wait` ends them. Whatever waits raises a TransferError at its deadline.

    Connecting blocks inside the library, before there is anything to wait on. So whatever may connect runs on a
    thread that the caller can abandon.
    """

    def __init__(self, client: StoreClient, name: str, device: torch.device) -> None:
        self.rank, self.size, self.device = client.rank, client.size, device
        self.is_nccl = device.type != "cpu"
        self._client, self._name, self._process = client, name, os.getpid()
        self._works: list[dist.Work] = []
        self._has_collectives = False
        self._watched: futures.Future[None] | None = None
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        start_thread("ckpt-connect", functools.partial(_serve, self._jobs, device))

    def connect(self, deadline: float) -> None:
        """Create the communicator. All ranks call this, once."""
        name, rank, size, device = self._name, self.rank, self.size, self.device

        def create() -> Backend:
            store = self._client.own_store(name)
            return (
                backends.new_nccl(store, rank, size, device) if self.is_nccl else backends.new_gloo(store, rank, size)
            )

        _backends[name] = self._abandonably(create, deadline, "the other ranks")

    def connect_collectives(self, deadline: float) -> None:
        """Launch one small collective of each kind, since NCCL connects at the first. Gloo needs no such step."""

        def launch() -> None:
            rows = torch.zeros(self.size, 64, dtype=torch.uint8, device=self.device)
            self.all_gather(rows)
            self.broadcast(rows, 0, deadline)

        if self.is_nccl and not self._has_collectives:
            self._abandonably(launch, deadline, "the other ranks")
            self.wait(deadline, "the other ranks")
            self._has_collectives = True

    def send_and_receive(
        self, sends: Sequence[Addressed], receives: Sequence[Addressed], deadline: float, who: str
    ) -> None:
        launch = functools.partial(backends.send_and_receive, _backends[self._name], sends, receives)
        self._works += self._abandonably(launch, deadline, who)

    def broadcast(self, data: torch.Tensor, source: int, deadline: float) -> None:
        options: Any = dist.BroadcastOptions()
        options.rootRank = source
        if not self.is_nccl:  # Or gloo's own thread would wait on after the caller has given up.
            options.timeout = _left(deadline)
        with _blaming(f"rank {source}"), on_device(self.device):
            self._works.append(_backends[self._name].broadcast([data], options))

    def all_gather(self, rows: torch.Tensor) -> None:
        with _blaming("the other ranks"), on_device(self.device):
            self._works.append(backends.all_gather(_backends[self._name], rows, self.rank))

    def watch(self, deadline: float) -> None:
        """Abort what has been launched if it fails before the caller is back, who may be waiting for the whole GPU."""

        def abort_unless_done(works: Sequence[dist.Work]) -> None:
            try:
                with _blaming("the other ranks"):
                    for work in works:
                        self._until(functools.partial(_poll, work), deadline)
            except BaseException:
                self.abort()
                raise

        if self.is_nccl:
            self._watched = futures.Future()
            self._jobs.put(
                functools.partial(settle, self._watched, functools.partial(abort_unless_done, [*self._works]))
            )

    def wait(self, deadline: float, who: str) -> None:
        """Wait for all that has been launched."""
        if (watched := self._watched) is not None:  # To NCCL, what has been aborted looks complete.
            self._watched = None
            watched.result()
        with _blaming(who):
            for number in range(len(self._works)):  # No local holds one, since a traceback would keep its sockets.
                if self.is_nccl:  # If its own `wait` runs out of time, its watchdog ends the process.
                    self._until(functools.partial(_poll, self._works[number]), deadline)
                    self._works[number].wait()
                else:
                    self._works[number].wait(_left(deadline))
        self._works.clear()

    def close(self) -> None:
        """Free the connections and the device memory. No rank may have anything under way."""
        if os.getpid() == self._process:
            self._end("shutdown", self._jobs.put)

    def abort(self) -> None:
        """Stop what is under way, and tell the ranks that may be waiting for this one."""
        self._client.submit(lambda connection: connection.store.set(f"{self._name}/aborted", "1"))
        while self._works and not self.is_nccl:
            with contextlib.suppress(RuntimeError):  # Only running out of time makes gloo let go of a buffer.
                self._works.pop().wait(timedelta(milliseconds=1))
        self._end("abort", functools.partial(start_thread, "ckpt-abort"))

    def _end(self, method: str, run: Callable[[Callable[[], object]], None]) -> None:
        def end() -> None:
            with on_device(self.device):
                if (backend := _backends.pop(self._name, None)) is not None and self.is_nccl:
                    getattr(backend, method)()
                self._works.clear()

        ended: futures.Future[None] = futures.Future()
        run(functools.partial(settle, ended, end))
        self._jobs.put(None)
        futures.wait([ended], _TIME_TO_CLOSE if self.is_nccl else _QUIET)

    def _abandonably(self, launch: Callable[[], T], deadline: float, who: str) -> T:
        stream = torch.accelerator.current_stream(self.device) if self.is_nccl else contextlib.nullcontext()

        def on_callers_stream() -> T:
            with stream:
                return launch()

        result: futures.Future[T] = futures.Future()
        self._jobs.put(functools.partial(settle, result, on_callers_stream))
        with _blaming(who):
            self._until(lambda seconds: bool(futures.wait([result], seconds).done), deadline)
            return result.result()

    def _until(self, is_done_within: Callable[[float], bool], deadline: float) -> None:
        while not is_done_within(min(_QUIET, max(deadline - time.monotonic(), 0))):
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("no answer in time")
            if self._client.call(lambda connection: connection.store.check([f"{self._name}/aborted"]), left):
                raise ConnectionAbortedError("another rank has given up")


def _serve(jobs: queue.SimpleQueue[Callable[[], object] | None], device: torch.device) -> None:
    with on_device(device):
        while job := jobs.get():
            job()
            del job


def _poll(work: dist.Work, seconds: float) -> bool:
    started = time.monotonic()
    while not work.is_completed():
        if (waited := time.monotonic() - started) >= seconds:
            return False
        time.sleep(min(waited / 20, _LONGEST_NAP))
    return True


def _left(deadline: float) -> timedelta:
    return timedelta(seconds=max(deadline - time.monotonic(), 0.01))


@contextlib.contextmanager
def _blaming(who: str) -> Iterator[None]:
    try:
        yield
    except StoreLostError:
        raise
    except (RuntimeError, OSError) as error:
        raise TransferError(f"The exchange with {who} failed: {error}. Check their logs, and the network.") from error
