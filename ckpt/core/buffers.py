"""Large page-aligned buffers, batches that fit into one, and runs of bytes that lie in several."""

from __future__ import annotations

import contextlib
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

MADV_HUGEPAGE, _MADV_WIPEONFORK = 14, 18  # Linux's numbers, which some builds of Python lack.
_LONG_COPY = 256 << 10


def page_buffer(size: int, is_sparse: bool = False) -> mmap.mmap:
    """Memory that suits direct I/O, and that a fork neither copies nor turns copy-on-write.

    One that `is_sparse` may be little used, and so gets no huge pages.
    """
    buffer = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        for advice in (_MADV_WIPEONFORK,) if is_sparse else (MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with contextlib.suppress(OSError):
                buffer.madvise(advice)
    return buffer


def copy_bytes(target: memoryview, source: memoryview) -> None:
    """Copy between buffers of one size. A long copy goes through NumPy, which lets other threads run meanwhile."""
    if len(source) < _LONG_COPY:
        target[:] = source
    else:
        import numpy as np  # Not at the top: reading a manifest should not have to wait for this import.

        np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))


def in_batches(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """The items in order, in lists of at most `limit` bytes. An item that is larger has a list to itself."""
    batch: list[T] = []
    filled = 0
    for item in items:
        if batch and filled + size_of(item) > limit:
            yield batch
            batch, filled = [], 0
        batch.append(item)
        filled += size_of(item)
    if batch:
        yield batch


def span_of(buffers: Iterable[memoryview], start: int, size: int) -> list[memoryview]:
    """Up to `size` bytes from `start` on, as if the buffers were one."""
    found = []
    for buffer in buffers:
        if len(piece := buffer[start : start + size]):
            found.append(piece)
        start, size = max(start - len(buffer), 0), size - len(piece)
    return found


def cut_up(buffers: Iterable[memoryview], size: int) -> Iterator[tuple[int, list[memoryview]]]:
    """The buffers as runs of `size` bytes, each with its offset. The last may be shorter."""
    run: list[memoryview] = []
    offset, room = 0, size
    for buffer in buffers:
        while len(buffer):
            run.append(piece := buffer[:room])
            buffer, room = buffer[len(piece) :], room - len(piece)
            if not room:
                yield offset, run
                run, offset, room = [], offset + size, size
    if run:
        yield offset, run
