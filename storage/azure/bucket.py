"""The Blob service's requests. A bucket is a container there, and a part is a block."""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Callable, Iterator, Mapping
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

import aiohttp
from adlfs import AzureBlobFileSystem

from ckpt.core.errors import CheckpointError
from ckpt.storage.azure.client import AzureClient
from ckpt.storage.base import FileInfo
from ckpt.storage.credentials import public_url
from ckpt.storage.objects.bodies import Payload, Pieces
from ckpt.storage.objects.bucket import ABSENT, Bucket, Head, Multipart, Page, new_mark
from ckpt.storage.objects.http import Rejected
from ckpt.storage.objects.requests import Refusal, Try
from ckpt.storage.objects.storage import ObjectStorage

AzureTry = Try[AzureClient]

_MARK = "x-ms-meta-ckptwrite"


def open_url(url: str, options: Mapping[str, Any], timeout: float) -> ObjectStorage:
    name, _, folder = AzureBlobFileSystem._strip_protocol(public_url(url)).partition("/")
    if not name or ":///" in url:
        raise CheckpointError("An Azure URL needs a container, as in az://container/run.")
    options = {**AzureBlobFileSystem._get_kwargs_from_urls(url), **options}
    return ObjectStorage(AzureBucket(name, options, timeout), folder, public_url(url))


class AzureBucket(Bucket[AzureClient]):
    scheme, client_type = "az", AzureClient
    most_parts, largest_part = 50_000, 4000 << 20

    async def get(self, this: AzureTry, key: str, span: str | None) -> aiohttp.ClientResponse:
        return await this.client.send("GET", self._url(key), {"x-ms-range": span} if span else {})

    async def head(self, this: AzureTry, key: str) -> Head | None:
        headers = await self._unless_absent(this, "HEAD", key)
        return None if headers is None else Head(headers["ETag"], [headers.get(_MARK, "")])

    async def put(self, this: AzureTry, key: str, data: Pieces, version: str | None = None, mark: str = "") -> None:
        condition = {} if version is None else {"If-None-Match": "*"} if version == ABSENT else {"If-Match": version}
        await self.write(
            this, key, data, {"x-ms-blob-type": "BlockBlob", **condition, **({_MARK: mark} if mark else {})}
        )

    async def write(
        self, this: AzureTry, key: str, data: Pieces, headers: Mapping[str, str] = {}, **query: str
    ) -> None:
        headers = {"Content-Type": "application/octet-stream", **headers}
        answer, _ = await this.client.call("PUT", self._url(key, **query), headers, Payload(data, this.on_progress))
        if "x-ms-request-id" not in answer:
            raise ConnectionResetError("the reply is not the service's")

    async def page(self, this: AzureTry, prefix: str, is_deep: bool, token: str) -> Page:
        return await self._listing(
            this, token, prefix=prefix, include="metadata", **{} if is_deep else {"delimiter": "/"}
        )

    async def remove(self, this: AzureTry, key: str) -> None:
        await self._unless_absent(this, "DELETE", key)

    def prune(self, prefix: str) -> None:
        """Remove an empty folder. Only an account with a hierarchical namespace has real folders."""
        key = prefix.rstrip("/")
        with contextlib.suppress(Refusal):
            headers = key and self.retry(key, partial(self._unless_absent, method="HEAD", key=key))
            if headers and headers.get("x-ms-resource-type") == "directory":
                page = next(self.pages(prefix, is_deep=False))
                for inner in () if page.objects else page.prefixes:
                    self.prune(inner)
                self.delete([key])

    def begin_upload(self, key: str) -> _Blocks:
        return _Blocks(self, key)

    def unfinished(self, prefix: str) -> Iterator[tuple[str, Callable[[AzureTry], Any]]]:
        """The blobs that have only blocks which were never committed. The service frees any others after a week."""

        def keys(include: str) -> set[str]:
            pages = self.paged(prefix, partial(self._listing, prefix=prefix, include=include))
            return {key for page in pages for key in page.objects}

        for key in keys("metadata,uncommittedblobs") - keys("metadata"):
            yield key, partial(self.remove, key=key)

    def _url(self, key: str | None, **query: str) -> str:
        path = quote(self.name if key is None else f"{self.name}/{key}")
        return f"/{path}?{urlencode(query, quote_via=quote)}".removesuffix("?")

    async def _unless_absent(self, this: AzureTry, method: str, key: str) -> Mapping[str, str] | None:
        try:
            return (await this.client.call(method, self._url(key)))[0]
        except Rejected as rejected:
            if rejected.meaning != "absent":
                raise
            return None

    async def _listing(self, this: AzureTry, token: str, **query: str) -> Page:
        query = {name: value for name, value in (query | {"marker": token}).items() if value}
        _, body = await this.client.call("GET", self._url(None, restype="container", comp="list", **query))
        page = None
        with contextlib.suppress(ElementTree.ParseError):
            page = ElementTree.fromstring(body)
        if page is None or page.tag != "EnumerationResults":
            raise ConnectionResetError("the reply is not a listing")
        objects = {
            blob.findtext("Name", ""): _info(blob)
            for blob in page.iterfind("Blobs/Blob")
            if blob.findtext("Metadata/hdi_isfolder") != "true"
        }
        prefixes = [inner.findtext("Name", "") for inner in page.iterfind("Blobs/BlobPrefix")]
        return Page(objects, prefixes, page.findtext("NextMarker", ""))


def _info(blob: ElementTree.Element) -> FileInfo:
    """A listed blob's size and time. One that was never committed has no time, and gets 0."""
    modified = blob.findtext("Properties/Last-Modified")
    size = int(blob.findtext("Properties/Content-Length") or 0)
    return FileInfo(size, parsedate_to_datetime(modified).timestamp() if modified else 0.0)


class _Blocks(Multipart[AzureClient]):
    def __init__(self, bucket: AzureBucket, key: str) -> None:
        self._bucket, self._key, self._upload = bucket, key, new_mark()

    async def send(self, this: AzureTry, number: int, data: Pieces) -> None:
        await self._bucket.write(this, self._key, data, comp="block", blockid=self._id(number))

    def complete(self, count: int) -> None:
        """Commit the blocks. `Latest` also finds blocks that are committed, so the request can be repeated."""
        listed = "".join(f"<Latest>{self._id(number)}</Latest>" for number in range(1, count + 1))
        body = memoryview(f'<?xml version="1.0" encoding="utf-8"?><BlockList>{listed}</BlockList>'.encode())
        self._bucket.retry(self._key, lambda this: self._bucket.write(this, self._key, [body], comp="blocklist"))

    def abort(self) -> None:
        self._bucket.abort_uploads(self._key, lambda key: key == self._key)

    def _id(self, number: int) -> str:
        """A block's id. All ids of one blob must have the same length."""
        return base64.b64encode(f"{self._upload}{number:08d}".encode()).decode()
