"""When to save, and when to stop."""

from __future__ import annotations

import time
from datetime import timedelta

from ckpt.distributed.context import Timeout, seconds


class Schedule:
    """The times to save and to stop, by this rank's clock. Clocks differ, so these are put to a vote."""

    def __init__(self, every: int | timedelta | None, time_limit: Timeout | None) -> None:
        self.every = every
        self._last_save = time.monotonic()
        self._end = None if time_limit is None else self._last_save + seconds(time_limit)
        self._last_step: float | None = None
        self._step_seconds = self._save_seconds = self._upload_seconds = 0.0

    @property
    def uses_clock(self) -> bool:
        return isinstance(self.every, timedelta) or self._end is not None

    @property
    def has_time_limit(self) -> bool:
        return self._end is not None

    def due_at(self, step: int) -> bool:
        return isinstance(self.every, int) and step % self.every == 0

    def period_is_over(self) -> bool:
        return isinstance(self.every, timedelta) and time.monotonic() - self._last_save >= self.every.total_seconds()

    def time_is_running_out(self) -> bool:
        """Whether what is left is needed for two more steps, the end of a save in progress, and one more save."""
        needed = 2 * (self._step_seconds + self._save_seconds + self._upload_seconds)
        return self._end is not None and time.monotonic() + needed >= self._end

    def note_step(self) -> None:
        now = time.monotonic()
        if self._last_step is not None:
            self._step_seconds = now - self._last_step
        self._last_step = now

    def restart_period(self) -> None:
        self._last_save = time.monotonic()

    def note_duration(self, kind: str, duration: float) -> None:
        if kind == "upload":
            self._upload_seconds = max(self._upload_seconds, duration)
        else:
            self._save_seconds = max(self._save_seconds, duration)
