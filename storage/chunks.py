"""Turns a stream of writes into equal chunks, of which a few are on their way to the store at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from types import TracebackType

from ckpt.core.buffers import copy_bytes, page_buffer
from ckpt.core.compat.threads import ThreadPool

_LONG_WRITE = 256 << 10


class ChunkWriter:
    """Calls `send(offset, chunk)` on other threads. Chunks are page-aligned, and all but the last are full.

    It holds `in_flight` + 1 chunks; with none in flight, the caller's thread sends them. After a failure it waits for
    the sends that have begun. Unless it `is_buffered`, a long write is passed on as it is, which spares a copy.
    """

    def __init__(
        self,
        send: Callable[[int, memoryview], object],
        size: int,
        chunk_bytes: int,
        in_flight: int,
        is_buffered: bool = True,
    ) -> None:
        self._send, self._size, self._in_flight = send, size, in_flight
        self._pool = ThreadPool(max(in_flight, 1), thread_name_prefix="ckpt-write")
        self._sent: deque[tuple[Future[object], memoryview]] = deque()
        self._chunk = memoryview(page_buffer(min(chunk_bytes, size)))
        self._offset, self._filled, self._is_buffered = 0, 0, is_buffered or in_flight > 0

    def write(self, data: memoryview, /) -> None:
        if (total := self._offset + self._filled + len(data)) > self._size:
            raise ValueError(f"{total} bytes were written to a file of {self._size}")
        if not self._is_buffered and len(data) >= _LONG_WRITE:
            if self._filled:
                self._flush()
            self._send(self._offset, data)
            self._offset += len(data)
            return
        while len(data):
            if self._filled == len(self._chunk):
                self._flush()
            count = min(len(data), len(self._chunk) - self._filled)
            copy_bytes(self._chunk[self._filled : self._filled + count], data[:count])
            self._filled += count
            data = data[count:]

    def _flush(self) -> None:
        if not self._in_flight:
            self._send(self._offset, self._chunk[: self._filled])
            self._offset, self._filled = self._offset + self._filled, 0
            return
        self._sent.append((self._pool.submit(self._send, self._offset, self._chunk), self._chunk))
        self._offset += self._filled
        self._filled = 0
        if len(self._sent) > self._in_flight or self._sent[0][0].done():
            oldest, self._chunk = self._sent.popleft()
            oldest.result()
        else:
            self._chunk = memoryview(page_buffer(len(self._chunk)))

    def __enter__(self) -> ChunkWriter:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is None:
                if self._offset + self._filled != self._size:
                    raise ValueError(f"{self._offset + self._filled} bytes were written to a file of {self._size}")
                self._send(self._offset, self._chunk[: self._filled])
                for future, _ in self._sent:
                    future.result()
        finally:
            self._pool.shutdown(cancel_futures=True)
