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

CHUNK_BYTES = 4 << 20
THREADS = 4


def stream_to(descriptor: int, size: int, direct_io: bool = True, threads: int = THREADS) -> ChunkWriter:
    """A writer that uses direct I/O where the file system has it, and ordinary writes where it does not.

    With one thread it only ever appends, as a mounted bucket demands.
    """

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

    def send_out_of_order(offset: int, chunk: memoryview) -> None:
        try:
            send(offset, chunk)
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.ENOTSUP, errno.ESPIPE):
                advice = 'If the mount takes writes only in order, pass storage_options={"write_threads": 1}'
                raise OSError(error.errno, f"{error.strerror}. {advice}") from None
            raise

    if size > CHUNK_BYTES and threads > 1:
        _preallocate(descriptor, size)
    if size > CHUNK_BYTES and direct_io:
        with contextlib.suppress(OSError):
            set_direct(descriptor, True)
    if threads == 1:
        return ChunkWriter(send, size, CHUNK_BYTES, 0)
    return ChunkWriter(send_out_of_order, size, CHUNK_BYTES, threads)


def stream_to_memory(descriptor: int, size: int) -> ChunkWriter:
    """A writer without threads or buffers, for a file system in memory, where a write is only a copy."""
    return ChunkWriter(
        lambda offset, data: _write_all(descriptor, data, offset), size, CHUNK_BYTES, 0, is_buffered=False
    )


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
