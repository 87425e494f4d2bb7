"""Large page-aligned buffers."""

from __future__ import annotations

import contextlib
import mmap
import sys

_MADV_WIPEONFORK = 18
_LONG_COPY = 256 << 10


def page_buffer(size: int) -> mmap.mmap:
    """Memory that suits direct I/O, and that a fork neither copies nor turns copy-on-write."""
    buffer = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with contextlib.suppress(OSError):
                buffer.madvise(advice)
    return buffer


def copy_bytes(target: memoryview, source: memoryview) -> None:
    """A long copy lets other threads run meanwhile, which numpy does and memoryview does not."""
    if len(source) < _LONG_COPY:
        target[:] = source
    else:
        import numpy as np  # Not at the top: reading a manifest should not have to wait for this import.

        np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))
