"""A prefix in a bucket."""

from __future__ import annotations

import contextlib
import copy
import errno
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

from ckpt.core import limits
from ckpt.core.buffers import cut_up
from ckpt.core.compat.threads import ThreadPool
from ckpt.storage.base import FileInfo, Storage, Writer
from ckpt.storage.objects import writes
from ckpt.storage.objects.bodies import Pieces, receive
from ckpt.storage.objects.bucket import Bucket
from ckpt.storage.objects.requests import Bulk, Refusal, Try

_LEAST_RANGE_BYTES = 2 << 20


class ObjectStorage(Storage):
    """The objects under one prefix of a bucket, as a folder."""

    def __init__(self, bucket: Bucket[Any], folder: str, url: str | None = None) -> None:
        """`url` is the user's spelling, where a service has several."""
        self._bucket, self._prefix = bucket, _as_prefix(folder)
        self.url = (url or bucket.describe(self._prefix)).rstrip("/")
        self.read_bytes = max(self.read_bytes, bucket.transfers.part_size)
        self.read_threads = self.small_writes = bucket.transfers.concurrency
        self._being_read: dict[object, int] = {}
        """The size of each read that is under way, here or in a folder inside."""

    def child(self, name: str) -> Self:
        child, inner = copy.copy(self), _as_prefix(name)
        child._prefix, child.url = self._prefix + inner, self.describe(inner).rstrip("/")
        return child

    def sibling(self, name: str) -> Self:
        above = copy.copy(self)
        above._prefix, above.url = _as_prefix(self._prefix[:-1].rpartition("/")[0]), self.url.rpartition("/")[0]
        return above.child(name)

    def folders(self) -> list[str]:
        prefixes = (prefix for page in self._bucket.pages(self._prefix, False) for prefix in page.prefixes)
        return sorted({prefix[len(self._prefix) : -1] for prefix in prefixes} - {""})

    def files(self) -> dict[str, FileInfo]:
        return self._objects(is_deep=False)

    def walk(self) -> dict[str, FileInfo]:
        return self._objects(is_deep=True)

    def get(self, name: str) -> bytes:
        async def request(this: Try[Any]) -> bytes:
            async with await self._bucket.get(this, self._prefix + name, None) as reply:
                if reply.content_length is None:  # A proxy has sent it in chunks.
                    return await reply.read()
                limits.check(reply.content_length, limits.FILE_BYTES, self.describe(name), "bytes")
                data = bytearray(reply.content_length)
                await receive(reply, [memoryview(data)], this.on_progress)
                return bytes(data)

        with self._reading(name):
            return self._bucket.retry(self._prefix + name, request)

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        """Read a range, in several requests while few reads are under way, since a service caps each connection."""
        size = self._being_read[call := object()] = sum(map(len, buffers))
        try:
            even_share = max(sum(self._being_read.copy().values()) // self.read_threads, _LEAST_RANGE_BYTES)
            if (count := max(round(size / even_share), -(-size // self.read_bytes))) > 1:
                self._read_ranges(name, offset, cut_up(buffers, -(-size // count)))
            elif size:  # HTTP has no empty range.
                self._read_range(name, offset, buffers)
        finally:
            del self._being_read[call]

    def put(self, name: str, data: bytes, *, exclusive: bool = False) -> None:
        (writes.put_if_absent if exclusive else writes.put)(self._bucket, self._prefix + name, [memoryview(data)])

    def publish(self, name: str, data: bytes) -> None:
        writes.put_at_most_once(self._bucket, self._prefix + name, [memoryview(data)])

    def create(self, name: str, size: int) -> AbstractContextManager[Writer]:
        return writes.stream(self._bucket, self._prefix + name, size)

    def delete(self, names: Iterable[str]) -> None:
        self._bucket.delete([self._prefix + name for name in names])

    def prune(self) -> None:
        self._bucket.prune(self._prefix)

    def abort_uploads(self, is_dead: Callable[[str], bool]) -> None:
        self._bucket.abort_uploads(self._prefix, lambda key: is_dead(key.removeprefix(self._prefix)))

    def _objects(self, is_deep: bool) -> dict[str, FileInfo]:
        return {
            key.removeprefix(self._prefix): info
            for page in self._bucket.pages(self._prefix, is_deep)
            for key, info in page.objects.items()
            if not key.endswith("/")  # What consoles leave to stand for a folder.
        }

    def _read_ranges(self, name: str, offset: int, ranges: Iterable[tuple[int, Pieces]]) -> None:
        pool = ThreadPool(self.read_threads, thread_name_prefix="ckpt-read")
        try:
            list(pool.map(lambda run: self._read_range(name, offset + run[0], run[1]), ranges))
        finally:
            pool.shutdown(cancel_futures=True)

    def _read_range(self, name: str, offset: int, buffers: Pieces) -> None:
        end = offset + sum(map(len, buffers))

        async def request(this: Try[Any]) -> None:
            async with await self._bucket.get(this, self._prefix + name, f"bytes={offset}-{end - 1}") as reply:
                if (served := reply.headers.get("Content-Range", "")).startswith(f"bytes {offset}-{end - 1}/"):
                    return await receive(reply, buffers, this.on_progress)
                size = served.rpartition("/")[2] if served else str(reply.content_length)
            if size.isdigit() and int(size) < end:
                raise EOFError(f"{self.describe(name)} ends before byte {end}")
            raise Refusal(f"The server ignored a request for a range of {self.describe(name)}. Check any proxy.")

        with self._reading(name):
            self._bucket.retry(self._prefix + name, request, bulk=Bulk(end - offset, is_upload=False))

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        """Turn the service's own codes into FileNotFoundError and EOFError. A bare 404 may come from a proxy."""
        try:
            yield
        except Refusal as refusal:
            if refusal.fault.meaning == "absent":
                raise FileNotFoundError(errno.ENOENT, "No such file", self.describe(name)) from None
            if refusal.fault.meaning == "past the end":
                raise EOFError(f"{self.describe(name)} ends before the bytes that were asked for") from None
            raise


def _as_prefix(folder: str) -> str:
    return "".join(f"{part}/" for part in folder.split("/") if part not in ("", "."))
