"""Moves the bytes of requests and replies without gathering them into copies."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import aiohttp

from ckpt.core.buffers import cut_up, span_of

Pieces = Sequence[memoryview]
"""Bytes that lie in several places, in order."""

_SLICE_BYTES = 256 << 10
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)  # Linux's number, which conda's Pythons do not name.


class Payload:
    """A request's body: a file to botocore, which refuses a memoryview, and a stream of slices to aiohttp.

    aiohttp would copy a real file object piece by piece on a thread pool.
    """

    def __init__(self, pieces: Pieces, on_progress: Callable[[int], None]) -> None:
        self._pieces, self._on_progress = pieces, on_progress
        self._size, self._position = sum(map(len, pieces)), 0

    def __len__(self) -> int:
        return self._size

    async def __aiter__(self) -> AsyncIterator[memoryview | bytes]:
        for start, pieces in cut_up(self._pieces, _SLICE_BYTES):
            # A request that is given up may still send what it has queued, when the memory is in other use. With its
            # end queued as a copy, it is either sound or incomplete.
            is_near_the_end = start + 2 * _SLICE_BYTES >= self._size
            for piece in [b"".join(pieces)] if is_near_the_end else pieces:
                self._on_progress(len(piece))
                yield piece

    def read(self, size: int | None = -1) -> bytes:
        self._on_progress(0)
        data = b"".join(span_of(self._pieces, self._position, self._size if size is None or size < 0 else size))
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position


async def receive(reply: aiohttp.ClientResponse, buffers: Pieces, on_progress: Callable[[int], None]) -> None:
    """Fill the buffers, which are as long as the reply's body, with each piece as it arrives."""
    stream, arrived = reply.content, memoryview(b"")
    for buffer in buffers:
        while len(buffer):
            if not len(arrived):
                piece, _ = await stream.readchunk()
                if not piece and stream.at_eof():
                    raise ConnectionResetError("the reply was cut short")
                arrived = memoryview(piece)
                on_progress(len(piece))
            count = min(len(buffer), len(arrived))
            buffer[:count] = arrived[:count]
            buffer, arrived = buffer[count:], arrived[count:]


def new_socket(address: tuple[Any, ...]) -> socket.socket:
    """A socket that accepts little more than it can send at once, so that a slow upload is seen to be slow."""
    made = socket.socket(*address[:3])
    with contextlib.suppress(OSError):
        made.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _SLICE_BYTES)
    return made
