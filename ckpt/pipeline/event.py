"""The figures of one save, load, upload or copy to other nodes."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Literal

from rich.filesize import decimal

_WORDS = {
    "save": ("Saved", "to"),
    "load": ("Loaded", "from"),
    "upload": ("Uploaded", "to"),
    "protected": ("Protected", "with copies on other nodes, in"),
}


@dataclass(frozen=True, slots=True)
class Event:
    """The record of one save, load, upload or copy to other nodes, which a manager passes to its `on_event`.

    `str(event)` is a line for a log.

    Attributes:
        kind: `"save"`, `"load"`, `"upload"`, or `"protected"` once other nodes have their copies of a step. With
            `max_failures`, it may also be `"failed save"`, `"failed upload"` or `"failed peer copy"`.
        step: The step, or None for a checkpoint that has no step.
        path: The checkpoint's folder or URL.
        nbytes: The size in bytes, over all ranks. It is 0 for a failure.
        stall: The seconds for which training was held up on this rank.
        seconds: The seconds from start to end, including the part in the background.
        error: The cause of a failure, and otherwise None.
    """

    kind: Literal["save", "load", "upload", "protected", "failed save", "failed upload", "failed peer copy"]
    step: int | None
    path: str
    nbytes: int
    stall: float
    seconds: float
    error: Exception | None = None

    @property
    def throughput(self) -> float:
        """The speed in bytes per second, which is `nbytes / seconds`."""
        return self.nbytes / self.seconds if self.nbytes else 0.0

    def logged(self, rank: int) -> Event:
        """Write the event to the log if `rank` is 0, and return it."""
        if rank == 0:
            logging.getLogger("ckpt").info("%s", self)
        return self

    def __str__(self) -> str:
        if self.error is not None:
            return f"The {self.kind.removeprefix('failed ')} of step {self.step} to {self.path} failed: {self.error}"
        verb, where = _WORDS[self.kind]
        what = "a checkpoint" if self.step is None else f"step {self.step}"
        return (
            f"{verb} {what} {where} {self.path}: {decimal(self.nbytes)}, stall {self.stall:.3f} s, "
            f"time {self.seconds:.3f} s, {decimal(round(self.throughput))}/s"
        )
