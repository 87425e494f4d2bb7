"""A prefix in a bucket."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from botocore.exceptions import ClientError
from s3fs import S3FileSystem

from ckpt.core import limits
from ckpt.core.errors import CheckpointError
from ckpt.storage.base import FileInfo, Storage, Writer
from ckpt.storage.credentials import login_in, without_login
from ckpt.storage.s3 import upload
from ckpt.storage.s3.bodies import receive
from ckpt.storage.s3.bucket import Bucket, Refusal, Try

_KEYS_PER_DELETE = 1000


class S3Storage(Storage):
    read_threads = 12

    def __init__(self, bucket: Bucket, folder: str) -> None:
        self._bucket = bucket
        self._prefix = "".join(f"{part}/" for part in folder.split("/") if part not in ("", "."))
        self.url = f"s3://{bucket.name}/{self._prefix}".rstrip("/")

    @classmethod
    def from_url(cls, url: str, options: Mapping[str, Any], timeout: float) -> S3Storage:
        if login := login_in(url):
            options = {"key": login[0], "secret": login[1], **options}
        path = without_login(url).partition("://")[2]
        if not path or path.startswith("/"):
            raise CheckpointError("An S3 URL needs a bucket, as in s3://bucket/run.")
        name, _, folder = path.partition("/")
        if path.startswith("arn:"):  # An access point, whose name has slashes of its own.
            name, folder, _ = S3FileSystem(asynchronous=True, skip_instance_cache=True).split_path(path)
        return cls(Bucket(name, options, timeout), folder)

    def child(self, name: str) -> S3Storage:
        return S3Storage(self._bucket, self._prefix + name)

    def folders(self) -> list[str]:
        prefixes = (entry["Prefix"] for page in self._pages(Delimiter="/") for entry in page.get("CommonPrefixes", ()))
        return sorted({prefix[len(self._prefix) : -1] for prefix in prefixes} - {""})

    def files(self) -> dict[str, FileInfo]:
        return self._objects(Delimiter="/")

    def walk(self) -> dict[str, FileInfo]:
        return self._objects()

    def get(self, name: str) -> bytes:
        async def request(this: Try) -> bytes:
            response = await this.send("get_object", Key=self._prefix + name)
            if "ContentLength" not in response:  # A proxy has sent it in chunks.
                return bytes(await response["Body"].read())
            limits.check(response["ContentLength"], limits.FILE_BYTES, self.describe(name), "bytes")
            data = bytearray(response["ContentLength"])
            await receive(response, [memoryview(data)], this.on_progress)
            return bytes(data)

        with self._reading(name):
            return self._bucket.retry(self._prefix + name, request)

    def read_into(self, name: str, offset: int, buffers: Sequence[memoryview]) -> None:
        end = offset + sum(map(len, buffers))

        async def request(this: Try) -> None:
            response = await this.send("get_object", Key=self._prefix + name, Range=f"bytes={offset}-{end - 1}")
            if (served := response.get("ContentRange", "")).startswith(f"bytes {offset}-{end - 1}/"):
                return await receive(response, buffers, this.on_progress)
            response["Body"].close()
            size = served.rpartition("/")[2] if served else str(response.get("ContentLength"))
            if size.isdigit() and int(size) < end:
                raise EOFError(f"{self.describe(name)} ends before byte {end}")
            raise Refusal(f"The server ignored a request for a range of {self.describe(name)}. Check any proxy.")

        if end > offset:  # HTTP has no empty range.
            with self._reading(name):
                self._bucket.retry(self._prefix + name, request)

    def put(self, name: str, data: bytes, *, exclusive: bool = False) -> None:
        (upload.put_if_absent if exclusive else upload.put)(self._bucket, self._prefix + name, memoryview(data))

    def publish(self, name: str, data: bytes) -> None:
        upload.put_at_most_once(self._bucket, self._prefix + name, memoryview(data))

    def create(self, name: str, size: int) -> AbstractContextManager[Writer]:
        return upload.stream(self._bucket, self._prefix + name, size)

    def clone(
        self, name: str, source: Storage, original: str, size: int, tag: str | None, on_progress: Callable[[], object]
    ) -> str | None:
        if not isinstance(source, S3Storage):
            return super().clone(name, source, original, size, tag, on_progress)
        copied = {"Bucket": source._bucket.name, "Key": source._prefix + original}
        try:
            return upload.copy(self._bucket, self._prefix + name, copied, size, tag, on_progress)
        except Refusal as refusal:
            raise OSError(str(refusal)) from None

    def delete(self, names: Iterable[str]) -> None:
        async def request(objects: list[dict[str, str]], this: Try) -> None:
            reply = await this.send("delete_objects", Delete={"Objects": objects, "Quiet": True})
            for failure in reply.get("Errors", ()):  # The status is 200 even if every key has failed.
                if failure.get("Code") != "NoSuchKey":
                    raise ClientError({"Error": failure}, "DeleteObjects")

        objects = [{"Key": self._prefix + name} for name in names]
        for start in range(0, len(objects), _KEYS_PER_DELETE):
            self._bucket.retry(self._prefix, partial(request, objects[start : start + _KEYS_PER_DELETE]))

    def abort_uploads(self, is_dead: Callable[[str], bool]) -> None:
        upload.abort_uploads(self._bucket, self._prefix, lambda key: is_dead(key.removeprefix(self._prefix)))

    def _objects(self, **query: str) -> dict[str, FileInfo]:
        return {
            entry["Key"].removeprefix(self._prefix): FileInfo(entry["Size"], entry["LastModified"].timestamp())
            for page in self._pages(**query)
            for entry in page.get("Contents", ())
            if not entry["Key"].endswith("/")  # What consoles leave to stand for a folder.
        }

    def _pages(self, **query: str) -> Iterator[Any]:
        async def request(this: Try) -> Any:
            page = await this.send("list_objects_v2", Prefix=self._prefix, **query)
            if "IsTruncated" not in page:  # botocore reads any other page with status 200 as an empty listing.
                raise ConnectionResetError("the reply is not a listing")
            return page

        while True:
            page = self._bucket.retry(self._prefix, request)
            yield page
            if not page["IsTruncated"]:
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        """Only S3's own word for it counts as absence. A bare 404 may come from anything on the way."""
        try:
            yield
        except Refusal as refusal:
            if refusal.code == "NoSuchKey":
                raise FileNotFoundError(errno.ENOENT, "No such file", self.describe(name)) from None
            if refusal.code == "InvalidRange":
                raise EOFError(f"{self.describe(name)} ends before the bytes that were asked for") from None
            raise
