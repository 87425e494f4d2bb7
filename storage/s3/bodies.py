"""Moves the bytes of requests and replies without gathering them into copies."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

_SLICE_BYTES = 512 << 10


class Payload:
    """A request's body: a file to botocore, which refuses a memoryview, and a stream of slices to aiohttp.

    aiohttp would copy a real file object piece by piece on a thread pool.
    """

    def __init__(self, data: memoryview, on_progress: Callable[[], None]) -> None:
        self._data, self._on_progress, self._position = data, on_progress, 0

    def __len__(self) -> int:
        return len(self._data)

    async def __aiter__(self) -> AsyncIterator[memoryview]:
        for start in range(0, len(self._data), _SLICE_BYTES):
            yield self._data[start : start + _SLICE_BYTES]
            self._on_progress()

    def read(self, size: int | None = -1) -> bytes:
        self._on_progress()
        data = self._data[self._position :][: None if size is None or size < 0 else size]
        self._position += len(data)
        return bytes(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def tell(self) -> int:
        return self._position


async def receive(response: Any, buffers: Sequence[memoryview], on_progress: Callable[[], None]) -> None:
    """Fill the buffers, which are as long as the reply's body, with each piece as it arrives."""
    async with response["Body"] as body:
        stream, arrived = body.raw_stream.content, memoryview(b"")
        for buffer in buffers:
            while len(buffer):
                if not len(arrived):
                    piece, _ = await stream.readchunk()
                    if not piece and stream.at_eof():
                        raise ConnectionResetError("the reply was cut short")
                    arrived = memoryview(piece)
                    on_progress()
                count = min(len(buffer), len(arrived))
                buffer[:count] = arrived[:count]
                buffer, arrived = buffer[count:], arrived[count:]
