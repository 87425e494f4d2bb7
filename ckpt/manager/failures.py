"""Counts failed saves, uploads and peer copies, so that training goes on through as many in a row as is allowed."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, cast

from ckpt.core.errors import CheckpointError, Superseded
from ckpt.pipeline.event import Event

log = logging.getLogger("ckpt")

Kind = Literal["save", "upload", "peer copy"]


class Failures:
    """The failures in a row of each kind. All ranks are told of the same ones, and so reach the same verdicts."""

    def __init__(self, limit: int, announce: Callable[[Event], object]) -> None:
        self.limit, self._announce = limit, announce
        self._in_a_row: Counter[Kind] = Counter()
        self._last_save_failure: CheckpointError | None = None

    def succeeded(self, kind: Kind) -> None:
        self._in_a_row[kind] = 0
        if kind == "save":
            self._last_save_failure = None

    def tolerates(self, kind: Kind, step: int | None, path: str, error: BaseException) -> bool:
        """Report a failure, and return whether training goes on."""
        self._in_a_row[kind] += 1
        if not isinstance(error, CheckpointError):
            return False
        event = Event(cast(Any, f"failed {kind}"), step, path, 0, 0.0, 0.0, error)
        goes_on = self._in_a_row[kind] <= self.limit and not isinstance(error, Superseded)
        count = f" Training goes on: that is {self._in_a_row[kind]} in a row, and max_failures is {self.limit}."
        log.warning("%s%s", event, count if goes_on else "")
        if kind == "save":
            self._last_save_failure = error if goes_on else None
        if self.limit:
            self._announce(event)
        return goes_on

    def raise_if_last_save_failed(self) -> None:
        """Raise a tolerated failure of the last save. This is for the end of a job, when no save will follow."""
        error, self._last_save_failure = self._last_save_failure, None
        if error is not None:
            raise error
