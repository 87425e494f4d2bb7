"""The doctor as a command: it joins the other ranks, lets only rank 0 speak, and gives all the same exit status."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

from ckpt.core.errors import CheckpointError, MissingRankError
from ckpt.tools.doctor.examination import examine
from ckpt.tools.doctor.supervisor import Supervisor
from ckpt.tools.doctor.team import is_launched, joined
from ckpt.tools.terminal import DAMAGED_OR_DIFFERENT, GOOD, WRONG_CALL, QuietExit, Report


def doctor(path: str, size: int | None, timeout: float) -> Report:
    """Run the checks, and return the report on rank 0. The other ranks raise QuietExit, as all do after a signal."""
    launched = is_launched()
    # Longer than the ranks wait for each other, since their errors say more.
    supervisor = Supervisor(patience=2 * timeout + 10)

    def work() -> Report:
        with joined(supervisor, timeout, launched) as team:
            try:
                report = examine(team, supervisor, path, size).report()
            except CheckpointError as error:
                if team.rank == 0 or isinstance(error, MissingRankError):
                    raise
                raise QuietExit(WRONG_CALL) from error
            if team.rank:
                raise QuietExit(GOOD if report.good else DAMAGED_OR_DIFFERENT)
            return report

    with _stdout_to_stderr() if launched else contextlib.nullcontext():
        return supervisor.run(work, launched)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """NCCL, and the gloo of some versions of torch, log to stdout, which is for the report alone."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
