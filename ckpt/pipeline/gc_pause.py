"""Keeps Python's cycle collector out of the time that training waits for."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Switch the collector off for a block that makes a few short-lived objects for each tensor, and no cycles.

    That many allocations set off a full collection, which in a process with torch loaded takes longer than the
    staging, and on each rank at another moment.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
