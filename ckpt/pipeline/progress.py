"""A progress bar on the terminal, for reads that take long enough to wonder about."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

from ckpt.strategies.checkpoint import Checkpoint


@contextlib.contextmanager
def progress_bar(
    checkpoint: Checkpoint, what: str, total: int | None = None, *, delay: float = 0.0, shown: bool = True
) -> Iterator[None]:
    """Show what this block reads from the checkpoint. Without a `total`, that grows as reads are announced."""
    if not (shown and sys.stderr and sys.stderr.isatty()):
        yield
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TransferSpeedColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task(what, total=0)
    started, lock = time.monotonic(), threading.Lock()

    def update(done: int, expected: int) -> None:
        with lock:
            bar.update(task, advance=done, total=total or (bar.tasks[0].total or 0) + expected)
            if time.monotonic() - started >= delay and not bar.live.is_started:
                bar.start()

    try:
        with checkpoint.reporting_to(update):
            yield
    finally:
        if bar.live.is_started:
            bar.stop()
