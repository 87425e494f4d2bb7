"""Turns a stream of writes into the parts of an object, of which many are on their way at a time."""

from __future__ import annotations

from collections.abc import Callable
from concurrent import futures
from types import TracebackType

from ckpt.core.buffers import copy_bytes, cut_up, page_buffer
from ckpt.core.compat.threads import ThreadPool
from ckpt.storage.objects.bodies import Pieces

_LEAST_LENT = 64 << 10  # A shorter piece is cheaper to copy than to send on its own.


class PartWriter:
    """Calls `send(number, pieces)` for each part, on up to `in_flight` threads. Whichever ends first makes room.

    What is written is copied, into the buffers of at most `buffers` parts. What is lent is sent from where it lies.
    After a failure it calls `on_failure`, which may hurry the sends that have begun, and waits for those.
    """

    def __init__(
        self,
        send: Callable[[int, Pieces], object],
        size: int,
        part_bytes: int,
        in_flight: int,
        buffers: int,
        on_failure: Callable[[], object] = lambda: None,
    ) -> None:
        self._send, self._size, self._part_bytes, self._on_failure = send, size, min(part_bytes, size), on_failure
        self._in_flight = in_flight
        self._unmapped = min(buffers, -(-size // part_bytes)) * self._part_bytes
        self._pool = ThreadPool(in_flight, thread_name_prefix="ckpt-write")
        self._sent: dict[futures.Future[object], memoryview | None] = {}
        self._spare: list[memoryview] = []
        self._pieces: list[memoryview] = []
        self._buffer: memoryview | None = None
        self._is_lent = False
        self._number = self._total = self._filled = 0
        self._copied = self._listed = 0
        """How much of the buffer is filled, and how much of that is among the pieces."""

    def write(self, data: memoryview, /) -> None:
        self._append(data, self._copy)

    def lend(self, data: memoryview, /) -> None:
        self._is_lent = True
        self._append(data, self._copy if len(data) < _LEAST_LENT else self._refer_to)

    def __enter__(self) -> PartWriter:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is None:
                self._finish()
        except BaseException:
            self._on_failure()
            raise
        else:
            if error is not None:
                self._on_failure()
        finally:
            self._pool.shutdown(cancel_futures=True)

    def _append(self, data: memoryview, add: Callable[[memoryview], None]) -> None:
        self._total += len(data)
        if self._total > self._size:
            raise ValueError(f"{self._total} bytes were written to a file of {self._size}")
        while len(data):
            if self._filled == self._part_bytes:
                self._flush()
            add(piece := data[: self._part_bytes - self._filled])
            self._filled += len(piece)
            data = data[len(piece) :]

    def _copy(self, data: memoryview) -> None:
        if self._unmapped:  # All buffers are one mapping, since a part need not be a whole number of huge pages.
            memory, self._unmapped = memoryview(page_buffer(self._unmapped, self._is_lent)), 0
            self._spare = [buffer for _, (buffer,) in cut_up([memory], self._part_bytes)]
        while self._buffer is None:
            if self._spare:
                self._buffer = self._spare.pop()
            else:
                self._reap(None)
        copy_bytes(self._buffer[self._copied : self._copied + len(data)], data)
        self._copied += len(data)

    def _refer_to(self, data: memoryview) -> None:
        self._list_copies()
        self._pieces.append(data)

    def _list_copies(self) -> None:
        if self._buffer is not None and self._copied > self._listed:
            self._pieces.append(self._buffer[self._listed : self._copied])
            self._listed = self._copied

    def _flush(self) -> None:
        self._list_copies()
        self._reap(None if len(self._sent) == self._in_flight else 0)
        self._number += 1
        self._sent[self._pool.submit(self._send, self._number, self._pieces)] = self._buffer
        self._pieces, self._buffer = [], None
        self._filled = self._copied = self._listed = 0

    def _reap(self, timeout: float | None) -> None:
        for future in futures.wait(self._sent, timeout, futures.FIRST_COMPLETED).done:
            if (buffer := self._sent.pop(future)) is not None:
                self._spare.append(buffer)
            future.result()

    def _finish(self) -> None:
        if self._total != self._size:
            raise ValueError(f"{self._total} bytes were written to a file of {self._size}")
        if not self._number:  # A small file is not worth a thread.
            self._list_copies()
            self._send(1, self._pieces)
            return
        self._flush()
        while self._sent:
            self._reap(None)
