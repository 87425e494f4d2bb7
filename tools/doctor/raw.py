"""The storage's own speed: a file for each rank, with no format, checksum or commit."""

from __future__ import annotations

import contextlib
import os
import queue
import random
from collections.abc import Callable, Iterable

from ckpt.core.buffers import page_buffer
from ckpt.core.compat.threads import ThreadPool
from ckpt.storage import Storage
from ckpt.storage.local.mounts import file_system_type, is_fuse
from ckpt.tools.doctor.disk_checks import has_direct_io, open_direct

_DISK_REQUEST, _DISK_THREADS = 4 << 20, 4
_STORE_REQUEST = 8 << 20


class RawFile:
    """One rank's test file, of whole pages. It uses direct I/O on a disk that has it, and else the store's stream."""

    def __init__(self, folder: Storage, name: str) -> None:
        self._folder, self._name, self._path = folder, name, folder.describe(name)
        # A mounted bucket takes writes only in order, and only to a new file.
        is_disk = folder.is_local and not is_fuse(file_system_type(folder.url))
        self._is_direct = is_disk and has_direct_io(self._path)
        self._request = _DISK_REQUEST if self._is_direct else _STORE_REQUEST
        self._threads = _DISK_THREADS if self._is_direct else folder.read_threads
        self._noise = memoryview(page_buffer(self._request))
        self._noise[:] = random.Random().randbytes(self._request)  # So that the storage cannot compress it.
        self._buffers: queue.SimpleQueue[memoryview] = queue.SimpleQueue()
        for _ in range(self._threads):
            self._buffers.put(memoryview(page_buffer(self._request)))

    def write(self, size: int) -> None:
        if not self._is_direct:
            with self._folder.create(self._name, size) as stream:
                for offset in range(0, size, self._request):
                    stream.write(self._noise[: size - offset])
            return
        with open(self._path, "wb", buffering=0, opener=open_direct) as file:
            file.truncate(size)  # Writes that grow a file take its lock in turn.
            self._in_requests(size, lambda offset, count: os.pwrite(file.fileno(), self._noise[:count], offset))
            os.fsync(file.fileno())

    def read(self, size: int) -> None:
        def request(offset: int, count: int) -> None:
            buffer = self._buffers.get()
            try:
                if file is None:
                    self._folder.read_into(self._name, offset, [buffer[:count]])
                else:
                    os.preadv(file.fileno(), [buffer[:count]], offset)
            finally:
                self._buffers.put(buffer)

        with open(self._path, "rb", 0, opener=open_direct) if self._is_direct else contextlib.nullcontext() as file:
            self._in_requests(size, request)

    def evict(self) -> None:
        evict(self._folder, [self._name])

    def delete(self) -> None:
        self._folder.delete([self._name])

    def _in_requests(self, size: int, request: Callable[[int, int], object]) -> None:
        with ThreadPool(self._threads) as pool:
            offsets = range(0, size, self._request)
            list(pool.map(lambda offset: request(offset, min(self._request, size - offset)), offsets))


def evict(folder: Storage, names: Iterable[str]) -> None:
    """Drop the files from this host's page cache, so that a read is as cold as that of a resume."""
    if folder.is_local and hasattr(os, "posix_fadvise"):
        for name in names:
            with contextlib.suppress(OSError), open(folder.describe(name), "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
