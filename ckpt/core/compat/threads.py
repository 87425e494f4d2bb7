"""Threads that still work while the interpreter exits, which is when a pending save has to be finished.

Python 3.12.0 to 3.12.2 refuse to start a thread once the main one has ended, before any exit hook has run.
"""

from __future__ import annotations

import contextlib
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_SPARE_THREADS = 32 if (3, 12) <= sys.version_info < (3, 12, 3) else 0
_late_work: dict[int, queue.SimpleQueue[Callable[[], object]]] = {}  # By process, since a fork takes no threads along.


def start_thread(name: str, work: Callable[[], object]) -> None:
    """Run `work` on a daemon thread: a new one, or a spare one where Python refuses that."""
    try:
        threading.Thread(target=work, name=name, daemon=True).start()
    except RuntimeError:
        if os.getpid() not in _late_work:
            raise
        _late_work[os.getpid()].put(work)


def reserve_threads() -> None:
    """Start the spare threads, on a Python that needs them. Call it before work that may outlast the main thread."""

    def serve() -> None:
        while True:
            waiting.get()()

    if _SPARE_THREADS and os.getpid() not in _late_work and not is_exiting():
        waiting = _late_work[os.getpid()] = queue.SimpleQueue()
        for _ in range(_SPARE_THREADS):
            start_thread("ckpt-spare", serve)


def settle(future: Future[T], work: Callable[[], T]) -> None:
    """Run `work`, and give the future its result or its exception."""
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


class ThreadPool(ThreadPoolExecutor):
    """A pool that does the work on the caller's thread if it cannot have one of its own."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        outcome, unclaimed = Future[T](), threading.Lock()

        def run_once() -> Future[T]:
            if unclaimed.acquire(blocking=False):  # A refused submission may have been queued all the same.
                settle(outcome, lambda: fn(*args, **kwargs))
            return outcome

        try:
            return super().submit(lambda: run_once().result())
        except RuntimeError:
            return run_once()


def before_pools_shut_down(hook: Callable[[], object]) -> None:
    """Run `hook` at exit while thread pools still take work, which is before `atexit` handlers run.

    Such hooks run in reverse order, and importing `ThreadPoolExecutor` has registered the one of the pools.
    """
    with contextlib.suppress(RuntimeError):  # ckpt is first used in an `atexit` handler.
        threading._register_atexit(hook)  # type: ignore[attr-defined]


def is_exiting() -> bool:
    """Whether this is an `atexit` handler, or whatever else runs after the main thread's end."""
    return not threading.main_thread().is_alive()
