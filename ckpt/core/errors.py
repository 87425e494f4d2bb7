"""Errors and warnings. Each message says what went wrong, where, and what to do."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self

LOAD_AN_EARLIER = "Load an earlier checkpoint, or restore the file from a copy."


class CheckpointError(Exception):
    """The base of every refusal and failure."""

    rank: int | None = None
    """The rank where it happened, once the ranks have agreed on it."""
    call_id = ""
    """The call in which they first agreed on it."""
    advice = ""
    """What to do about it. It follows the problem in the message, and a caller that knows better replaces it."""

    @property
    def problem(self) -> str:
        return super().__str__()

    def advising(self, advice: str) -> Self:
        self.advice = advice
        return self

    def agreed(self, rank: int | None, call_id: str) -> Self:
        self.rank, self.call_id = rank, call_id
        return self

    def __str__(self) -> str:
        return f"{self.problem} {self.advice}" if self.advice else self.problem


class CorruptCheckpointError(CheckpointError):
    """Stored data is missing, cut short or fails its checksum."""


class NoCheckpointError(CheckpointError):
    """Nothing was committed at a path."""


class NoMemoryError(CheckpointError):
    """A tensor has no memory at the moment, which a later call may find otherwise."""


class StorageError(CheckpointError):
    """Storage is unreachable, full or refuses access. This says nothing about the data on it."""


class MissingRankError(CheckpointError):
    """A rank did not take part before the deadline."""


class TransferError(CheckpointError):
    """Sending to or receiving from another rank failed, usually because that rank did."""


class Superseded(CheckpointError):
    """A newer job owns this run, so this one may no longer save, upload or delete. It should exit."""


class CheckpointWarning(UserWarning):
    """The call worked, but not in the way that the caller may assume."""


class Preempted(SystemExit):
    """The job was told to stop, and `step` is committed. Uncaught, it exits with status 75 and no traceback."""

    STATUS = 75  # EX_TEMPFAIL: not finished, so run it again.

    def __init__(self, step: int) -> None:
        super().__init__(self.STATUS)
        self.step = step

    def __reduce__(self) -> tuple[type[Preempted], tuple[int]]:
        return Preempted, (self.step,)


def enumerate_some(items: Iterable[object], limit: int = 8) -> str:
    """The first few items, for a message that must stay readable with thousands."""
    listed = list(items)
    shown = ", ".join(repr(item) for item in listed[:limit])
    return shown if len(listed) <= limit else f"{shown} and {len(listed) - limit} more"


def name_ranks(ranks: Iterable[int]) -> str:
    listed = list(ranks)
    return f"rank {listed[0]}" if len(listed) == 1 else f"ranks {enumerate_some(listed, 16)}"
