"""Writes objects, whole or in parts, such that a request may be repeated after its reply was lost."""

from __future__ import annotations

import contextlib
import errno
import logging
import math
import secrets
import threading
from collections.abc import Callable, Iterator
from typing import Any

from botocore.exceptions import ClientError

from ckpt.core.compat.threads import ThreadPool
from ckpt.core.errors import StorageError
from ckpt.storage.base import Writer
from ckpt.storage.chunks import ChunkWriter
from ckpt.storage.s3.bucket import Bucket, Refusal, Try, refused_with

PART_BYTES = 8 << 20
MAX_PART_BYTES = 5 << 30
MAX_PARTS = 10_000
COPY_PART_BYTES = 128 << 20  # S3 allows 5 GiB, but a copy shows no progress and must end before it counts as stalled.

_BUFFER_BYTES = 192 << 20  # Leaves a quarter of a save's 256 MiB to whatever produces the bytes.
_IN_FLIGHT = 12
_WRITE_ID = "ckpt-write"  # In an object's metadata: tells our own write, whose reply was lost, from a rival's.
_ABSENT = ("404", "NoSuchKey")

log = logging.getLogger("ckpt")


def plan_parts(size: int) -> tuple[int, int]:
    """The size of all parts but the last, and how many are sent while one more is being filled."""
    part_bytes = max(PART_BYTES, -(-size // (MAX_PARTS << 20)) << 20)
    if part_bytes > MAX_PART_BYTES:
        raise StorageError(f"A file of {size} bytes is too large for S3. Save from more ranks.")
    return part_bytes, max(0, min(_IN_FLIGHT, _BUFFER_BYTES // part_bytes - 1))


def put(bucket: Bucket, key: str, data: memoryview) -> None:
    bucket.call("put_object", key, Key=key, Body=data)


def put_if_absent(bucket: Bucket, key: str, data: memoryview) -> None:
    mark = {_WRITE_ID: secrets.token_hex(8)}
    try:
        bucket.call("put_object", key, Key=key, Body=data, IfNoneMatch="*", Metadata=mark)
    except Refusal as refusal:
        if refusal.code not in ("PreconditionFailed", "NotImplemented"):
            raise
        if refusal.code == "NotImplemented" and _head(bucket, key) is None:  # Here two writers at once can both win.
            put(bucket, key, data)
        elif not _bears(bucket, key, mark):
            raise FileExistsError(errno.EEXIST, "File exists", f"s3://{bucket.name}/{key}") from None


def put_at_most_once(bucket: Bucket, key: str, data: memoryview) -> None:
    """A put whose retry yields to any write since it began, as if its first try had come just before that write."""
    before = _head(bucket, key)
    unchanged = {"IfMatch": before["ETag"]} if before else {"IfNoneMatch": "*"}

    async def request(this: Try) -> bool:
        if this.number:
            try:
                await this.send("put_object", Key=key, Body=data, **unchanged)
                return True
            except ClientError as error:
                if refused_with(error, ["PreconditionFailed"]):
                    return False
                if not refused_with(error, ["NotImplemented", *_ABSENT]):
                    raise
        await this.send("put_object", Key=key, Body=data)
        return True

    # Some servers answer 412 even to the ETag that the object has, so the answer alone does not show another write.
    if not bucket.retry(key, request) and (_head(bucket, key) or {}).get("ETag") == (before or {}).get("ETag"):
        put(bucket, key, data)


@contextlib.contextmanager
def stream(bucket: Bucket, key: str, size: int) -> Iterator[Writer]:
    part_bytes, in_flight = plan_parts(size)
    if size <= part_bytes:
        with ChunkWriter(lambda _, data: put(bucket, key, data), size, part_bytes, 0) as writer:
            yield writer
        return
    upload = _Multipart(bucket, key, part_bytes)
    try:
        with ChunkWriter(upload.send, size, part_bytes, in_flight, on_failure=upload.cancelled.set) as writer:
            yield writer
        upload.complete()
    except BaseException:
        _abort(bucket, key, upload.id)
        raise


def copy(
    bucket: Bucket, key: str, source: dict[str, str], size: int, etag: str | None, on_progress: Callable[[], object]
) -> str | None:
    """Have the server copy an object, if it still has that size and `etag`. Returns the copy's ETag."""
    found = bucket.call("head_object", key, Key=source["Key"]) if source["Bucket"] == bucket.name else {}
    if found.get("ContentLength") != size or "ETag" not in found or etag not in (None, found["ETag"]):
        raise Refusal(f"s3://{source['Bucket']}/{source['Key']} has changed, or is in another bucket.")
    origin = {"CopySource": source, "CopySourceIfMatch": found["ETag"]}
    part_bytes = max(COPY_PART_BYTES, plan_parts(size)[0])
    if size <= part_bytes:
        return str(bucket.retry(key, lambda this: _copied(this, "copy_object", Key=key, **origin))["ETag"])
    upload, pool = _Multipart(bucket, key, part_bytes), ThreadPool(_IN_FLIGHT)
    try:
        for _ in pool.map(lambda offset: upload.copy(offset, size, origin), range(0, size, part_bytes)):
            on_progress()
        return upload.complete()
    except BaseException:
        upload.cancelled.set()
        pool.shutdown(cancel_futures=True)
        _abort(bucket, key, upload.id)
        raise
    finally:
        pool.shutdown()


async def _copied(this: Try, operation: str, **parameters: Any) -> Any:
    reply = await this.send(operation, **parameters)
    result = reply.get("CopyObjectResult") or reply.get("CopyPartResult") or {}
    if "ETag" not in result:  # The status is sent before the outcome is known.
        raise ConnectionResetError("the reply does not say that the copy is complete")
    return result


class _Multipart:
    def __init__(self, bucket: Bucket, key: str, part_bytes: int) -> None:
        self._bucket, self._key, self._part_bytes = bucket, key, part_bytes
        self._mark = {_WRITE_ID: secrets.token_hex(8)}
        self._parts: dict[int, dict[str, Any]] = {}
        self.cancelled = threading.Event()

        async def begin(this: Try) -> tuple[Any, int]:
            return await this.send("create_multipart_upload", Key=key, Metadata=self._mark), this.number

        reply, self._false_starts = bucket.retry(key, begin)
        self.id: str = reply["UploadId"]
        # An upload that was begun with a checksum must list each part's; one that was not must list none.
        self._checksum = f"Checksum{reply.get('ChecksumAlgorithm')}"

    def send(self, offset: int, data: memoryview) -> None:
        number = offset // self._part_bytes + 1
        reply = self._bucket.retry(
            self._key,
            lambda this: this.send("upload_part", Key=self._key, UploadId=self.id, PartNumber=number, Body=data),
            cancelled=self.cancelled,
        )
        self._note(number, reply)

    def copy(self, offset: int, size: int, origin: dict[str, Any]) -> None:
        number, span = offset // self._part_bytes + 1, f"bytes={offset}-{min(offset + self._part_bytes, size) - 1}"
        part = {"Key": self._key, "UploadId": self.id, "PartNumber": number, "CopySourceRange": span, **origin}
        reply = self._bucket.retry(
            self._key, lambda this: _copied(this, "upload_part_copy", **part), cancelled=self.cancelled
        )
        self._note(number, reply)

    def _note(self, number: int, reply: Any) -> None:
        self._parts[number] = {"PartNumber": number} | {k: reply[k] for k in ("ETag", self._checksum) if k in reply}

    def complete(self) -> str | None:
        """Returns the object's ETag, unless the reply was lost."""
        parts = {"Parts": [self._parts[number] for number in sorted(self._parts)]}

        async def request(this: Try) -> str:
            # Joining many parts can take minutes, while the server sends blanks that botocore does not report.
            this.stall *= math.ceil(len(self._parts) / 500)
            this.on_progress()
            reply = await this.send("complete_multipart_upload", Key=self._key, UploadId=self.id, MultipartUpload=parts)
            if "ETag" not in reply:  # The status is sent before the outcome is known.
                raise ConnectionResetError("the reply does not say that the upload is complete")
            return str(reply["ETag"])

        etag = None
        try:
            etag = self._bucket.retry(self._key, request)
        except Refusal as refusal:
            if refusal.code != "NoSuchUpload" or not _bears(self._bucket, self._key, self._mark):
                raise
        if self._false_starts:  # Each may have begun an upload whose id never reached us.
            abort_uploads(self._bucket, self._key, lambda key: key == self._key)
        return etag


def abort_uploads(bucket: Bucket, prefix: str, is_dead: Callable[[str], bool]) -> None:
    """Best effort: listing uploads takes a permission of its own, and no checkpoint depends on it."""
    try:
        uploads = [upload for upload in _uploads(bucket, prefix) if upload["Key"].startswith(prefix)]
    except Refusal as refusal:
        log.info("Unfinished uploads cannot be listed, so they are left to the bucket's lifecycle rule: %s", refusal)
        return
    for upload in uploads:
        if is_dead(upload["Key"]):
            _abort(bucket, upload["Key"], upload["UploadId"])


def _uploads(bucket: Bucket, prefix: str) -> Iterator[dict[str, Any]]:
    query = {"Prefix": prefix}
    while True:
        page = bucket.call("list_multipart_uploads", prefix, **query)
        yield from page.get("Uploads", ())
        if page.get("IsTruncated"):
            query |= {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}
        elif query["Prefix"].endswith("/") and page["ResponseMetadata"]["HTTPHeaders"].get("server") == "MinIO":
            query = {"Prefix": ""}  # MinIO lists the uploads of one key or of the whole bucket, never of a folder.
        else:
            return


def _abort(bucket: Bucket, key: str, upload: str) -> None:
    try:
        bucket.retry(key, lambda this: this.send("abort_multipart_upload", Key=key, UploadId=upload), brief=True)
    except StorageError as error:
        if not refused_with(error, ["NoSuchUpload"]):
            log.warning("An unfinished upload could not be aborted, and its parts take up space: %s", error)


def _head(bucket: Bucket, key: str) -> Any:
    try:
        return bucket.call("head_object", key, Key=key)
    except Refusal as refusal:
        if refusal.code in _ABSENT:
            return None
        raise


def _bears(bucket: Bucket, key: str, mark: dict[str, str]) -> bool:
    metadata = (_head(bucket, key) or {}).get("Metadata", {})
    return mark[_WRITE_ID] in metadata.values()
