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
    kind: Literal["save", "load", "upload", "protected", "failed save", "failed upload", "failed peer copy"]
    step: int | None
    path: str
    nbytes: int
    """Over all ranks."""
    stall: float
    """The seconds for which training was held up on this rank."""
    seconds: float
    error: Exception | None = None
    """Why it failed, if `max_failures` is set."""

    @property
    def throughput(self) -> float:
        """In bytes per second."""
        return self.nbytes / self.seconds if self.nbytes else 0.0

    def logged(self, rank: int) -> Event:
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
