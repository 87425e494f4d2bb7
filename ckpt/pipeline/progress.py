"""A progress bar for loads that take long enough to wonder about."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

from ckpt.strategies.checkpoint import Checkpoint

DELAY = 2.0


@contextlib.contextmanager
def showing_progress(checkpoint: Checkpoint, rank: int) -> Iterator[None]:
    """Rank 0 shows its own share, which stands for all: the shares are even."""
    if rank != 0 or not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TransferSpeedColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task(f"Loading {checkpoint.storage.url}", total=0)
    started, lock = time.monotonic(), threading.Lock()

    def update(done: int, expected: int) -> None:
        with lock:
            bar.update(task, advance=done, total=(bar.tasks[0].total or 0) + expected)
            if time.monotonic() - started >= DELAY and not bar.live.is_started:
                bar.start()

    checkpoint.on_progress = update
    try:
        yield
    finally:
        if bar.live.is_started:
            bar.stop()
