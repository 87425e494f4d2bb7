"""S3's requests."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import aiohttp
from botocore.exceptions import ClientError

from ckpt.storage.base import FileInfo
from ckpt.storage.objects.bodies import Payload, Pieces
from ckpt.storage.objects.bucket import ABSENT, Bucket, Head, Multipart, Page, new_mark
from ckpt.storage.objects.requests import Refusal, Try
from ckpt.storage.s3.client import S3Client

S3Try = Try[S3Client]

_KEYS_PER_DELETE = 1000
_MARK = "ckpt-write"


class S3Bucket(Bucket[S3Client]):
    scheme, client_type = "s3", S3Client
    most_parts, largest_part = 10_000, 5 << 30
    _deletes_in_batches = True

    async def send(self, this: S3Try, operation: str, **parameters: Any) -> Any:
        if "Body" in parameters:
            parameters["Body"] = Payload(parameters["Body"], this.on_progress)
        return await this.client.send(operation, Bucket=self.name, **parameters)

    def call(self, operation: str, about: str, **parameters: Any) -> Any:
        return self.retry(about, lambda this: self.send(this, operation, **parameters))

    async def get(self, this: S3Try, key: str, span: str | None) -> aiohttp.ClientResponse:
        found = await self.send(this, "get_object", Key=key, **{"Range": span} if span else {})
        reply: aiohttp.ClientResponse = found["Body"].raw_stream
        return reply

    async def head(self, this: S3Try, key: str) -> Head | None:
        found = await self._unless(("404", "NoSuchKey"), this, "head_object", Key=key)
        return found and Head(found["ETag"], list(found.get("Metadata", {}).values()))

    async def put(self, this: S3Try, key: str, data: Pieces, version: str | None = None, mark: str = "") -> None:
        condition = {} if version is None else {"IfNoneMatch": "*"} if version == ABSENT else {"IfMatch": version}
        marked = {"Metadata": {_MARK: mark}} if mark else {}
        await self.send(this, "put_object", Key=key, Body=data, **condition, **marked)

    async def page(self, this: S3Try, prefix: str, is_deep: bool, token: str) -> Page:
        query = ({} if is_deep else {"Delimiter": "/"}) | ({"ContinuationToken": token} if token else {})
        page = await self.send(this, "list_objects_v2", Prefix=prefix, **query)
        if "IsTruncated" not in page:  # botocore reads any other page with status 200 as an empty listing.
            raise ConnectionResetError("the reply is not a listing")
        return Page(
            {own["Key"]: FileInfo(own["Size"], own["LastModified"].timestamp()) for own in page.get("Contents", ())},
            [own["Prefix"] for own in page.get("CommonPrefixes", ())],
            page["NextContinuationToken"] if page["IsTruncated"] else "",
        )

    async def remove(self, this: S3Try, key: str) -> None:
        await self._unless(("NoSuchKey",), this, "delete_object", Key=key)

    def delete(self, keys: Sequence[str]) -> None:
        async def request(batch: Sequence[str], this: S3Try) -> None:
            listed = {"Objects": [{"Key": key} for key in batch], "Quiet": True}
            for failure in (await self.send(this, "delete_objects", Delete=listed)).get("Errors", ()):
                if failure.get("Code") != "NoSuchKey":  # The status is 200 even if every key has failed.
                    raise ClientError({"Error": failure}, "DeleteObjects")

        while keys and self._deletes_in_batches:
            batch, keys = keys[:_KEYS_PER_DELETE], keys[_KEYS_PER_DELETE:]
            try:
                self.retry(batch[0], partial(request, batch))
            except Refusal:  # Servers that lack the request refuse it in many ways.
                super().delete(batch)
                self._deletes_in_batches = False
        super().delete(keys)

    def begin_upload(self, key: str) -> S3Upload:
        return S3Upload(self, key)

    def unfinished(self, prefix: str) -> Iterator[tuple[str, Callable[[S3Try], Any]]]:
        query = {"Prefix": prefix}
        while True:
            page = self.call("list_multipart_uploads", prefix, **query)
            for upload in page.get("Uploads", ()):
                if upload["Key"].startswith(prefix):
                    yield upload["Key"], partial(self.abort, key=upload["Key"], upload=upload["UploadId"])
            if page.get("IsTruncated"):  # S3 Express has only the first of the markers.
                query |= {
                    name: page[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker") if f"Next{name}" in page
                }
            elif query["Prefix"].endswith("/") and page["ResponseMetadata"]["HTTPHeaders"].get("server") == "MinIO":
                query = {"Prefix": ""}  # MinIO lists the uploads of one key or of the whole bucket, never of a folder.
            else:
                return

    async def abort(self, this: S3Try, key: str, upload: str) -> None:
        await self._unless(("NoSuchUpload",), this, "abort_multipart_upload", Key=key, UploadId=upload)

    async def _unless(self, harmless: Sequence[str], this: S3Try, operation: str, **parameters: Any) -> Any:
        """The reply, or None for one of the `harmless` codes."""
        try:
            return await self.send(this, operation, **parameters)
        except ClientError as error:
            if this.client.judge(error).code not in harmless:
                raise
            return None


class S3Upload(Multipart[S3Client]):
    def __init__(self, bucket: S3Bucket, key: str) -> None:
        self._bucket, self._key, self._mark = bucket, key, new_mark()
        self._parts: dict[int, dict[str, Any]] = {}

        async def begin(this: S3Try) -> tuple[Any, int]:
            reply = await bucket.send(this, "create_multipart_upload", Key=key, Metadata={_MARK: self._mark})
            return reply, this.number

        reply, self._false_starts = bucket.retry(key, begin)
        self.target = {"Key": key, "UploadId": reply["UploadId"]}
        # An upload that was begun with a checksum must list each part's; one that was not must list none.
        self._checksum = f"Checksum{reply.get('ChecksumAlgorithm')}"

    async def send(self, this: S3Try, number: int, data: Pieces) -> None:
        self.note(number, await self._bucket.send(this, "upload_part", PartNumber=number, Body=data, **self.target))

    def note(self, number: int, reply: Any) -> None:
        self._parts[number] = {"PartNumber": number} | {k: reply[k] for k in ("ETag", self._checksum) if k in reply}

    def complete(self, count: int) -> str | None:
        """Join the parts. Returns the object's ETag, unless the reply was lost."""
        try:
            etag = self._join(count)
        except Refusal as refusal:
            if refusal.fault.code != "InvalidPart":
                raise
            # A part that was sent twice has landed twice. With a KMS key, the same bytes get another ETag each time.
            self._take_listed_parts()
            etag = self._join(count)
        if self._false_starts:  # Each may have begun an upload whose id never reached us.
            self._bucket.abort_uploads(self._key, lambda key: key == self._key)
        return etag

    def abort(self) -> None:
        self._bucket.free(self._key, partial(self._bucket.abort, key=self._key, upload=self.target["UploadId"]))

    def _join(self, count: int) -> str | None:
        parts = {"Parts": [self._parts[number] for number in range(1, count + 1)]}

        async def request(this: S3Try) -> str:
            # Joining many parts can take minutes, while the server sends blanks that botocore does not report.
            this.stall *= math.ceil(count / 500)
            this.on_progress(0)
            reply = await self._bucket.send(this, "complete_multipart_upload", MultipartUpload=parts, **self.target)
            if "ETag" not in reply:  # The status is sent before the outcome is known.
                raise ConnectionResetError("the reply does not say that the upload is complete")
            return str(reply["ETag"])

        try:
            return self._bucket.retry(self._key, request)
        except Refusal as refusal:
            if refusal.fault.code != "NoSuchUpload" or not self._bucket.bears(self._key, self._mark):
                raise
            return None

    def _take_listed_parts(self) -> None:
        page = {"IsTruncated": True, "NextPartNumberMarker": 0}
        while page.get("IsTruncated"):
            page = self._bucket.call(
                "list_parts", self._key, PartNumberMarker=page["NextPartNumberMarker"], **self.target
            )
            listed: Any = page.get("Parts", ())
            for part in listed:
                self.note(part["PartNumber"], part)
