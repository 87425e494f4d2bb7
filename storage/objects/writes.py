"""Writes objects, whole or in parts, such that a request may be repeated after its reply was lost."""

from __future__ import annotations

import contextlib
import errno
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

from ckpt.core.errors import StorageError
from ckpt.storage.base import Writer
from ckpt.storage.objects.bodies import Pieces
from ckpt.storage.objects.bucket import ABSENT, Bucket, new_mark
from ckpt.storage.objects.parts import PartWriter
from ckpt.storage.objects.requests import Bulk, Refusal, Try

_BUFFER_BYTES = 192 << 20  # Leaves a quarter of a save's 256 MiB to whatever produces the bytes.


def plan_parts(bucket: Bucket[Any], size: int) -> tuple[int, int]:
    """The size of all parts but the last, and for how many of them there is memory."""
    wanted, concurrency = bucket.transfers
    part_bytes = max(wanted, -(-size // (bucket.most_parts << 20)) << 20)
    if part_bytes > bucket.largest_part:
        raise StorageError(f"A file of {size} bytes is too large for {bucket.describe('')}. Save from more ranks.")
    memory = max(_BUFFER_BYTES, (concurrency + 1) * wanted)
    return part_bytes, max(1, min(concurrency + 1, memory // part_bytes))


def put(bucket: Bucket[Any], key: str, data: Pieces) -> None:
    bucket.retry(key, partial(bucket.put, key=key, data=data))


def put_if_absent(bucket: Bucket[Any], key: str, data: Pieces) -> None:
    mark = new_mark()
    try:
        bucket.retry(key, partial(bucket.put, key=key, data=data, version=ABSENT, mark=mark))
    except Refusal as refusal:
        if refusal.fault.meaning not in ("unmet condition", "unsupported"):
            raise
        if refusal.fault.meaning == "unsupported" and bucket.look(key) is None:  # Two writers at once can both win.
            put(bucket, key, data)
        elif not bucket.bears(key, mark):
            raise FileExistsError(errno.EEXIST, "File exists", bucket.describe(key)) from None


def put_at_most_once(bucket: Bucket[Any], key: str, data: Pieces) -> None:
    """A put whose retry yields to any write since it began, as if its first try had come just before that write."""

    def version() -> str:
        return found.version if (found := bucket.look(key)) else ABSENT

    async def request(this: Try[Any]) -> bool:
        if this.number:
            try:
                await bucket.put(this, key, data, before)
                return True
            except Exception as error:
                if (meaning := this.client.judge(error).meaning) == "unmet condition":
                    return False
                if meaning not in ("unsupported", "absent"):
                    raise
        await bucket.put(this, key, data)
        return True

    before = version()
    # Some servers answer 412 even to the version that the object has, so the answer alone does not show another write.
    if not bucket.retry(key, request) and version() == before:
        put(bucket, key, data)


@contextlib.contextmanager
def stream(bucket: Bucket[Any], key: str, size: int) -> Iterator[Writer]:
    part_bytes, buffers = plan_parts(bucket, size)
    if size <= part_bytes:
        with PartWriter(lambda _, data: put(bucket, key, data), size, part_bytes, 1, 1) as writer:
            yield writer
        return
    upload, cancelled = bucket.begin_upload(key), threading.Event()

    def send(number: int, data: Pieces) -> None:
        bulk = Bulk(sum(map(len, data)), is_upload=True)
        bucket.retry(key, partial(upload.send, number=number, data=data), bulk=bulk, cancelled=cancelled)

    try:
        with PartWriter(send, size, part_bytes, bucket.transfers.concurrency, buffers, cancelled.set) as writer:
            yield writer
        upload.complete(-(-size // part_bytes))
    except BaseException:
        with contextlib.suppress(StorageError):
            upload.abort()
        raise
