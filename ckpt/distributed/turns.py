"""Keeps the calls of two threads apart, since calls share buffers and are matched across ranks by their order."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from ckpt.core.errors import CheckpointError


class Turn:
    """One thread's use of a group, from the start of a call until that call returns."""

    def __init__(self) -> None:
        self._is_contested = False

    def contest(self) -> None:
        self._is_contested = True

    def check(self) -> None:
        """Raises if another thread wanted the group at the same time, and so may have got it first on other ranks."""
        if self._is_contested:
            raise CheckpointError(
                "Two threads called ckpt at the same time, and the ranks could pair their calls wrongly. Nothing was "
                "committed. Make all calls from one thread, or give each thread a group= of its own."
            )


class Turns:
    """The lock on a group's calls. Threads wait for each other, and on several ranks their turns are contested too."""

    def __init__(self, has_other_ranks: bool) -> None:
        self._has_other_ranks = has_other_ranks
        self._lock, self._depth, self._current = threading.RLock(), 0, Turn()

    @contextlib.contextmanager
    def take(self) -> Iterator[Turn]:
        if has_waited := not self._lock.acquire(blocking=False):
            if self._has_other_ranks:
                self._current.contest()
            self._lock.acquire()
        if not self._depth:
            self._current = Turn()
            if has_waited and self._has_other_ranks:
                self._current.contest()
        self._depth += 1
        try:
            yield self._current
        finally:
            self._depth -= 1
            self._lock.release()
