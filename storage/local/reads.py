"""Reads ranges of local files: from the page cache if they are there, and otherwise past it."""

from __future__ import annotations

import contextlib
import errno
import io
import mmap
import os
import threading
from collections import Counter, deque
from collections.abc import Iterator, Sequence

from ckpt.core.buffers import copy_bytes, page_buffer
from ckpt.storage.local import links
from ckpt.storage.local.direct_io import set_direct
from ckpt.storage.local.page_cache import is_cached

_DIRECT_BYTES = 256 << 10
_READ_BYTES = 4 << 20  # Whole huge pages, and still in the cache when they are copied out.
_MAX_OFFSET = 1 << 62  # Beyond any file, and near where the system takes an offset for an error.
_MAX_BUFFERS = 1024  # IOV_MAX


class RangeReader:
    """Reads ranges of files for many threads, which share its open files and aligned buffers."""

    def __init__(self, direct_io: bool = True) -> None:
        self._direct_io = direct_io
        self._spare_buffers: deque[mmap.mmap] = deque()
        self._lock, self._readers = threading.Lock(), Counter[tuple[str, str]]()
        self._spare_files: dict[tuple[str, str], list[io.FileIO]] = {}

    def __reduce__(self) -> tuple[type[RangeReader], tuple[bool]]:
        return RangeReader, (self._direct_io,)

    def read_into(self, folder: str, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        remaining = [buffer for buffer in buffers if len(buffer)]
        if offset >= _MAX_OFFSET:
            raise EOFError(f"{os.path.join(folder, name)} ends before byte {offset + 1}")
        with self._opened(folder, name) as file:
            size = sum(map(len, remaining))
            cold = self._direct_io and size >= _DIRECT_BYTES and not is_cached(file.fileno(), offset, size)
            if cold and read_direct(file.fileno(), offset, remaining, self._spare_buffers):
                return
            done = 0
            while done < len(remaining):
                count = os.preadv(file.fileno(), remaining[done : done + _MAX_BUFFERS], offset)
                if count == 0:
                    raise EOFError(f"{os.path.join(folder, name)} ends before byte {offset + 1}")
                offset += count
                while count and count >= len(remaining[done]):
                    count -= len(remaining[done])
                    done += 1
                if count:
                    remaining[done] = remaining[done][count:]

    @contextlib.contextmanager
    def _opened(self, folder: str, name: str) -> Iterator[io.FileIO]:
        """A file for this thread alone. It stays open while others read it, since a cluster's server sees each open."""
        key = folder, name
        with self._lock:
            self._readers[key] += 1
            spare = self._spare_files.setdefault(key, [])
            file = spare.pop() if spare else None
        with contextlib.ExitStack() as to_close:
            try:
                file = file or open(links.readable(folder, name), "rb", buffering=0)  # noqa: SIM115
                with contextlib.ExitStack() as if_failed:  # Its handle may be stale.
                    yield if_failed.enter_context(file)
                    if_failed.pop_all()
                spare.append(file)
            finally:
                with self._lock:
                    self._readers[key] -= 1
                    if not self._readers[key]:
                        del self._readers[key]
                        for unused in self._spare_files.pop(key):
                            to_close.enter_context(unused)


def read_direct(descriptor: int, offset: int, buffers: Sequence[memoryview], spare: deque[mmap.mmap]) -> bool:
    """Fill the buffers by way of an aligned one. False, for ordinary reads to take over, if that does not work.

    The aligned one comes from `spare` and goes back there, since a fresh one costs as much as a read.
    """
    try:
        memory = spare.pop()
    except IndexError:
        memory = page_buffer(_READ_BYTES)
    aligned = memoryview(memory)
    end = offset + sum(map(len, buffers))
    arrived = aligned[:0]
    try:
        set_direct(descriptor, True)
        for buffer in buffers:
            while len(buffer):
                if not len(arrived):
                    skip = offset % mmap.PAGESIZE
                    length = min(_READ_BYTES, -(-(skip + end - offset) // mmap.PAGESIZE) * mmap.PAGESIZE)
                    arrived = aligned[skip : os.preadv(descriptor, [aligned[:length]], offset - skip)]
                    if not len(arrived):
                        return False
                    offset += len(arrived)
                count = min(len(buffer), len(arrived))
                copy_bytes(buffer[:count], arrived[:count])
                buffer, arrived = buffer[count:], arrived[count:]
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    finally:
        spare.append(memory)
        set_direct(descriptor, False)
    return True
