"""Let hours pass in a test without waiting for them."""

import contextlib
import time
from unittest import mock


@contextlib.contextmanager
def fast_forward():
    """Yield a function that moves this process's interval clocks ahead by so many seconds."""
    skipped = 0.0

    def advance(seconds):
        nonlocal skipped
        skipped += seconds

    def ahead(clock):
        return lambda: clock() + skipped

    with mock.patch.multiple(time, monotonic=ahead(time.monotonic), perf_counter=ahead(time.perf_counter)):
        yield advance
