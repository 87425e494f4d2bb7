"""Work that goes on beside the training, and is finished before the process exits."""

from __future__ import annotations

import atexit
import contextlib
import logging
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future

from ckpt.core.compat.threads import before_pools_shut_down, reserve_threads, start_thread
from ckpt.core.errors import StorageError


class BackgroundTask(Future[None]):
    """A save or an upload that runs on a thread from now on. Done without an exception means committed.

    The thread is a daemon, so that a write which never returns cannot keep the process alive.
    """

    def __init__(self, call: str, timeout: float, work: Callable[[], object]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._call, self._progress, self._reported = call, 0, False
        # Long enough for the work to name a missing rank itself, which says more than our giving up would.
        self._patience = 2 * timeout + 5
        self._thread: threading.Thread | None = None
        reserve_threads()
        _unfinished.add(self)
        start_thread("ckpt-save", lambda: self._run(work))

    def is_current(self) -> bool:
        """Whether the caller is this very work, or a callback of it."""
        return self._thread is threading.current_thread()

    def note_progress(self) -> None:
        """Record that the work has got further. Whoever waits for it goes on waiting for as long as it does."""
        self._progress += 1

    def dismiss(self) -> None:
        """Record that the caller has seen the failure, or will, so that no later call or exit hook reports it."""
        self._reported = True
        if self.done():
            _unfinished.discard(self)

    def has_failed(self) -> bool:
        return self.done() and self.unreported_failure() is not None

    def unreported_failure(self) -> BaseException | None:
        """Wait for the work, and return its failure unless the caller has seen that."""
        error = self.outcome()
        return None if self._reported and self.done() else error

    def outcome(self) -> BaseException | None:
        """Wait for the work, without counting as the caller's look at its failure."""
        while True:
            progress = self._progress
            with contextlib.suppress(TimeoutError):
                return super().exception(self._patience)
            if progress == self._progress:
                return StorageError(
                    f"The background {self._call} has still not finished after {self._patience:g} s. "
                    "Check the storage. If it is only slow, raise timeout=."
                )

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.dismiss()
        return error

    def _run(self, work: Callable[[], object]) -> None:
        self._thread = threading.current_thread()
        try:
            work()
        except BaseException as error:
            self.set_exception(error)
        else:
            _unfinished.discard(self)
            self.set_result(None)
        finally:
            self._thread = None


_unfinished: set[BackgroundTask] = set()
_lost: list[BaseException] = []


def _finish_tasks() -> None:
    while tasks := list(_unfinished):  # A save may start an upload as it ends.
        _unfinished.difference_update(tasks)
        _lost.extend(filter(None, [task.unreported_failure() for task in tasks]))
        if not all(task.done() for task in tasks):  # The interpreter would go on to wait for their stuck threads.
            _report_lost_failures()


def _finish_at_exit() -> None:
    _finish_tasks()
    if multiprocessing.parent_process() is not None:  # A forked worker leaves without running `atexit` handlers.
        _report_lost_failures()


def _report_lost_failures() -> None:
    _finish_tasks()
    if _lost:
        for error in _lost:
            print("A background save failed, and its checkpoint was not committed:", file=sys.stderr)
            traceback.print_exception(error)
        logging.shutdown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # An exit handler has no other way to set the exit status.


os.register_at_fork(after_in_child=_unfinished.clear)
before_pools_shut_down(_finish_at_exit)
atexit.register(_report_lost_failures)
