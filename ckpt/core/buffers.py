"""Large page-aligned buffers."""

from __future__ import annotations

import contextlib
import mmap
import sys

_MADV_WIPEONFORK = 18


def page_buffer(size: int) -> mmap.mmap:
    """Memory that suits direct I/O, and that a fork neither copies nor turns copy-on-write."""
    buffer = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with contextlib.suppress(OSError):
                buffer.madvise(advice)
    return buffer
