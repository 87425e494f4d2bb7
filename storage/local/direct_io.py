"""Moves large files past the page cache, which would only cost fresh pages and evict the training data."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import sys

from ckpt.storage.chunks import ChunkWriter

_CHUNK_BYTES = 4 << 20
_IN_FLIGHT = 4


def stream_to(descriptor: int, size: int) -> ChunkWriter:
    """A writer that uses direct I/O where the file system has it, and ordinary writes where it does not."""

    def send(offset: int, chunk: memoryview) -> None:
        if len(chunk) % mmap.PAGESIZE:
            # Only the end of the file can be ragged, and direct I/O takes whole pages.
            set_direct(descriptor, False)
        try:
            _write_all(descriptor, chunk, offset)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some file systems accept the flag and then refuse the write.
                raise
            set_direct(descriptor, False)
            _write_all(descriptor, chunk, offset)

    if size > _CHUNK_BYTES:
        _preallocate(descriptor, size)
        with contextlib.suppress(OSError):
            set_direct(descriptor, True)
    return ChunkWriter(send, size, _CHUNK_BYTES, _IN_FLIGHT)


def _write_all(descriptor: int, data: memoryview, offset: int) -> None:
    while len(data):
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count


def set_direct(descriptor: int, on: bool) -> None:
    direct = getattr(os, "O_DIRECT", 0)
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | direct if on else flags & ~direct)


def _preallocate(descriptor: int, size: int) -> None:
    """Reserve the blocks, so that writes need not take turns and a full disk shows at once.

    `os.posix_fallocate` will not do: where the file system cannot reserve, it writes to every block instead.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None, use_errno=True)
        failed = libc.fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))
        if failed and (code := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(code, os.strerror(code))
