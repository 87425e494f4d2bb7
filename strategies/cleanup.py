"""Runs the deletions that follow a commit, so that the committed save neither fails nor waits long for them."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import threading
from collections.abc import Callable

from ckpt.core.compat.threads import start_thread
from ckpt.storage.base import Storage

_PATIENCE = 5.0

log = logging.getLogger("ckpt")


def run(storage: Storage, work: Callable[[], object], timeout: float, *, may_linger: bool) -> None:
    """Run the deletions `work`, and log a failure rather than raise it.

    Work that `may_linger` goes on in a thread if it is slow, and the process's exit waits `timeout` seconds for it.
    What it leaves undone lies under a marker, and is swept once that has expired.
    """
    done, process = threading.Event(), os.getpid()

    def clean_up() -> None:
        try:
            work()
        except Exception as error:
            log.warning("%s is committed, but older files in it could not be deleted: %s", storage.url, error)
        finally:
            done.set()
            atexit.unregister(wait)

    def wait() -> None:
        if os.getpid() == process:  # A forked child has the hook, but not the thread.
            done.wait(timeout)

    if may_linger:
        with contextlib.suppress(RuntimeError):  # The process is at its limit of threads, or is exiting.
            start_thread("ckpt-clean-up", clean_up)
            if not done.wait(min(_PATIENCE, timeout / 4)):
                atexit.register(wait)
            return
    clean_up()
