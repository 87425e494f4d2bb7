"""Has the server copy an object, so that its bytes need not be sent again."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from ckpt.core.compat.threads import ThreadPool
from ckpt.storage.objects.requests import Refusal
from ckpt.storage.objects.writes import plan_parts
from ckpt.storage.s3.bucket import S3Bucket, S3Try

COPY_PART_BYTES = 128 << 20  # S3 allows 5 GiB, but a copy shows no progress and must end before it counts as stalled.
_IN_FLIGHT = 12


def copy(
    bucket: S3Bucket, key: str, source: dict[str, str], size: int, etag: str | None, on_progress: Callable[[], object]
) -> str | None:
    """Copy the source, if it still has that size and `etag`. Returns the copy's ETag."""
    found = bucket.call("head_object", key, Key=source["Key"]) if source["Bucket"] == bucket.name else {}
    if found.get("ContentLength") != size or "ETag" not in found or etag not in (None, found["ETag"]):
        raise Refusal(f"s3://{source['Bucket']}/{source['Key']} has changed, or is in another bucket.")

    async def copied(operation: str, this: S3Try, **parameters: Any) -> Any:
        reply = await bucket.send(this, operation, CopySource=source, CopySourceIfMatch=found["ETag"], **parameters)
        result = reply.get("CopyObjectResult") or reply.get("CopyPartResult") or {}
        if "ETag" not in result:  # The status is sent before the outcome is known.
            raise ConnectionResetError("the reply does not say that the copy is complete")
        return result

    part_bytes = max(COPY_PART_BYTES, plan_parts(bucket, size)[0])
    if size <= part_bytes:
        return str(bucket.retry(key, partial(copied, "copy_object", Key=key))["ETag"])
    upload, pool, cancelled = bucket.begin_upload(key), ThreadPool(_IN_FLIGHT), threading.Event()

    def copy_part(offset: int) -> None:
        number, span = offset // part_bytes + 1, f"bytes={offset}-{min(offset + part_bytes, size) - 1}"
        request = partial(copied, "upload_part_copy", PartNumber=number, CopySourceRange=span, **upload.target)
        upload.note(number, bucket.retry(key, request, cancelled=cancelled))

    try:
        for _ in pool.map(copy_part, offsets := range(0, size, part_bytes)):
            on_progress()
        return upload.complete(len(offsets))
    except BaseException:
        cancelled.set()
        pool.shutdown(cancel_futures=True)
        upload.abort()
        raise
    finally:
        pool.shutdown()
