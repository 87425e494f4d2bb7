"""Runs the examination on a thread, so that a signal, a dead peer or a stuck mount still ends in a clean-up.

A thread that waits inside NCCL or a file system call takes no signal and cannot be stopped. The main thread therefore
only watches. It first asks the work to stop, and if that goes unheard, cleans up without it and ends the process.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import NoReturn, TypeVar

from rich.console import Console
from rich.live import Live

from ckpt.core.compat.threads import settle, start_thread
from ckpt.core.errors import CheckpointError
from ckpt.tools.doctor.scratch import Scratch
from ckpt.tools.terminal import DAMAGED_OR_DIFFERENT, complain, line

T = TypeVar("T")

# Together they stay below the 30 s that torchrun and Kubernetes leave between SIGTERM and SIGKILL.
_SECONDS_TO_STOP, _SECONDS_TO_CLEAN = 8.0, 15.0


def within(seconds: float, work: Callable[[], T]) -> T:
    """Run `work` on a thread, and leave that behind with a TimeoutError if it takes longer."""
    outcome: Future[T] = Future()
    start_thread("ckpt-doctor", lambda: settle(outcome, work))
    return outcome.result(seconds)


class Supervisor:
    """Watches the work from the main thread. A phase that takes longer than `patience` seconds counts as stuck."""

    def __init__(self, patience: float) -> None:
        self.signal = 0
        """The first one that this process has received."""
        self.patience = patience
        self._phase, self._deadline = "meeting the other ranks", time.monotonic() + patience
        self._scratch: Scratch | None = None
        self._has_given_up = False

    def begin(self, phase: str) -> None:
        """Note that the work has reached this phase, which gives it a new deadline."""
        if self._has_given_up:  # It must not write behind the clean-up.
            threading.Event().wait()
        self._phase = phase
        if not self.signal:
            self._deadline = time.monotonic() + self.patience

    def guard(self, scratch: Scratch | None) -> None:
        """Remove this folder if the work has to be given up."""
        self._scratch = scratch

    def remove_guarded(self) -> None:
        if self._scratch is not None:
            self._scratch.remove()

    def run(self, work: Callable[[], T], is_launched: bool) -> T:
        outcome: Future[T] = Future()
        is_watched = sys.stderr.isatty() and os.environ.get("RANK", "0") == "0"
        progress = Live(console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False)
        with self._taking_signals(is_launched):
            start_thread("ckpt-doctor", lambda: settle(outcome, work))
            with progress if is_watched else contextlib.nullcontext():
                while not wait([outcome], 0.1).done and time.monotonic() < self._deadline:
                    progress.update(line("Cleaning up" if self.signal else f"Checking: {self._phase}"))
            if not outcome.done():
                self._give_up()
        return outcome.result()

    @contextlib.contextmanager
    def _taking_signals(self, is_launched: bool) -> Iterator[None]:
        def note(number: int, frame: object) -> None:
            if not self.signal:
                self.signal, self._deadline = number, time.monotonic() + _SECONDS_TO_STOP

        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        is_main = threading.current_thread() is threading.main_thread()
        before = {n: signal.signal(n, note) for n in numbers if is_main and signal.getsignal(n) != signal.SIG_IGN}
        try:
            yield
        finally:
            for number, handler in before.items():
                # Once a rank has exited with a failure, torchrun ends the others, which have yet to print and exit.
                signal.signal(number, signal.SIG_IGN if is_launched and number == signal.SIGTERM else handler)

    def _give_up(self) -> NoReturn:
        self._has_given_up = True
        problems = []
        if not self.signal:
            problems.append(
                f"Gave up after {self.patience:g} s without progress in '{self._phase}'. Check the storage and the "
                "network. If they are only slow, pass a larger --timeout."
            )
        if (scratch := self._scratch) is not None:
            try:
                within(_SECONDS_TO_CLEAN, scratch.remove)
            except (CheckpointError, OSError):
                problems.append(f"Delete {scratch.storage.url}, which could not be removed.")
        try:
            if problems:
                complain(" ".join(problems))
        finally:
            # An ordinary exit would wait for the stuck threads.
            os._exit(128 + self.signal if self.signal else DAMAGED_OR_DIFFERENT)
