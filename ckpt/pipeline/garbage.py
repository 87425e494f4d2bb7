"""Keeps Python's cycle collector out of the time that training waits for."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Describing a state makes a few short-lived objects for each tensor, and no cycles to speak of.

    That many allocations set off a full collection, which in a process with torch loaded takes longer than the
    snapshot, and on each rank at another moment.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
