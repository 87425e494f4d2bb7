"""Makes one call for each of many files at once, since on a network file system each waits for a server."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from ckpt.core.compat.threads import settle, start_thread

T = TypeVar("T")
R = TypeVar("R")

THREADS = 32
_ITEMS_PER_THREAD = 2
_FEW = 4  # Up to so many calls are not worth a thread.


def in_parallel(call: Callable[[T], R], items: Iterable[T], threads: int = THREADS) -> list[R]:
    """The results in the order of the items. After a failure no further call begins, and it is raised.

    The threads are daemons, unlike a pool's, so a call that is stuck on a dead server cannot hold up the exit.
    """
    waiting = deque(enumerate(items))
    if (count := len(waiting)) <= _FEW:
        return [call(item) for _, item in waiting]
    results: dict[int, R] = {}
    stop = threading.Event()

    def work() -> None:
        try:
            while not stop.is_set() and (task := take(waiting)):
                results[task[0]] = call(task[1])
        finally:
            stop.set()

    workers = [Future[None]() for _ in range(min(threads, count // _ITEMS_PER_THREAD))]
    try:
        for worker in workers:
            try:
                start_thread("ckpt-files", partial(settle, worker, work))
            except RuntimeError:  # The process is at its limit of threads, or is exiting.
                settle(worker, work)
        failures = [error for worker in workers if (error := worker.exception()) is not None]
    finally:
        stop.set()
    if failures:
        raise failures[0]
    return [results[index] for index in range(count)]


def take(waiting: deque[T]) -> T | None:
    """The next of the items that several threads share."""
    try:
        return waiting.popleft()
    except IndexError:
        return None
