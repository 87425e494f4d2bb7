"""Errors and warnings. Each message says what went wrong, where, and what to do."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Self

LOAD_AN_EARLIER = "Load an earlier checkpoint, or restore the file from a copy."
_LOAD_KEYWORDS = r" (select|rename|resize)=(?![\w'])|[Pp]ass (strict|allow_pickle)="


class CheckpointError(Exception):
    """The base class of every refusal and failure of ckpt. Its message says what went wrong, where, and what to do.

    A call that several ranks make raises the same error on all of them. A traceback may name a private subclass.

    Attributes:
        rank: The rank on which the failure happened, or None if the ranks have not agreed on one.
    """

    rank: int | None = None
    call_id = ""
    """The call in which the ranks first agreed on the failure."""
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
    """A `CheckpointError` for damaged data: a stored file is missing, cut short, malformed or fails its checksum.

    Data is verified as it is read, so a load that raises this may have overwritten a part of the state.
    """


class NoCheckpointError(CheckpointError):
    """Nothing was committed at a path."""


class MismatchError(CheckpointError):
    """The state has other keys or shapes than the checkpoint. The advice names keywords that only `load` takes."""


class NoMemoryError(CheckpointError):
    """A tensor has no memory at the moment, which a later call may find otherwise."""


class StorageError(CheckpointError):
    """Storage is unreachable, full or refuses access. This says nothing about the data on it."""


class MissingRankError(CheckpointError):
    """A rank did not take part before the deadline."""


class TransferError(CheckpointError):
    """Sending to or receiving from another rank failed, usually because that rank did."""


class Superseded(CheckpointError):
    """A `CheckpointError` that says that a newer job has taken this run over.

    The job that gets it may no longer save, upload or delete in the run's folder, and should exit.
    """


class CheckpointWarning(UserWarning):
    """The warning for a call that worked, but not in the way that the caller may assume.

    Examples are keys that `strict=False` left out, and replicas that differ between ranks.
    """


class Preempted(SystemExit):
    """The `SystemExit` that a manager raises once the job has been told to stop and its last step is committed.

    Uncaught, it ends the process with status 75 and no traceback. That status tells a job script to run the job again.

    Attributes:
        step: The step that was committed, from which the next job resumes.
    """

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


@contextlib.contextmanager
def redirecting(way_out: str, settings: str = _LOAD_KEYWORDS) -> Iterator[None]:
    """For a caller that lacks the `settings` which a pattern matches: add `way_out` to any error that advises one."""
    try:
        yield
    except CheckpointError as error:
        if re.search(settings, str(error)):
            error.advising(f"{error.advice} {way_out}".lstrip())
        raise
