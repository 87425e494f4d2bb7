"""Tells a transfer that lags from a store that is slow, by comparing it with those that ran beside it."""

from __future__ import annotations

import asyncio
import statistics
import time
from collections import deque
from dataclasses import dataclass, field

GRACE = 0.25
"""The least number of seconds before a transfer is judged."""

_LONGEST_GRACE = 2.0
_REMEMBERED = 128
_LEAST_WITNESSES = 3
_SLOWER = 3


@dataclass(eq=False, slots=True)
class Progress:
    """How far one try at a transfer has got."""

    size: int
    moved: int = 0
    began: float = field(default_factory=time.monotonic)
    ended: float | None = None

    def rate(self, now: float) -> float:
        return self.moved / max((self.ended or now) - self.began, 1e-6)


class Pace:
    """A client's recent transfers in one direction. Only its event loop uses it."""

    def __init__(self, concurrency: int) -> None:
        self.slots = asyncio.Semaphore(concurrency)
        self._recent: deque[Progress] = deque(maxlen=_REMEMBERED)
        self._grace = GRACE
        self.twins = 0
        """How many requests are under way for a second or third time."""

    def note(self, progress: Progress) -> None:
        self._recent.append(progress)

    def note_race(self, has_paid: bool) -> None:
        """Wait longer after a twin that did not end first. Where a CPU or the server is the limit, twins only cost."""
        self._grace = max(self._grace / 2, GRACE) if has_paid else min(self._grace * 2, _LONGEST_GRACE)

    def lags(self, own: Progress) -> bool:
        """Whether a new request is likely to end before this one does."""
        now = time.monotonic()
        rates = [
            other.rate(now)
            for other in self._recent
            if other is not own and 4 * other.size >= own.size
            if (other.ended > own.began if other.ended else now - other.began >= GRACE)
        ]
        if now - own.began < self._grace or len(rates) < _LEAST_WITNESSES:
            return False
        usual, rate = statistics.median(rates), own.rate(now)
        left = own.size - own.moved if own.moved < own.size else own.size  # All is sent, and the reply is overdue.
        return _SLOWER * rate < usual and left * usual > own.size * rate
