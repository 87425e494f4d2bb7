"""The requests of Cloud Storage's JSON API. It has no upload in parallel parts, so parts are objects, then composed."""

from __future__ import annotations

import contextlib
import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp

from ckpt.core.errors import CheckpointError
from ckpt.storage.base import FileInfo
from ckpt.storage.credentials import public_url
from ckpt.storage.gcs.client import GcsClient
from ckpt.storage.objects.bodies import Payload, Pieces
from ckpt.storage.objects.bucket import Bucket, Head, Multipart, Page, new_mark
from ckpt.storage.objects.http import Rejected
from ckpt.storage.objects.requests import Refusal, Try
from ckpt.storage.objects.storage import ObjectStorage
from ckpt.storage.parallel import in_parallel

GcsTry = Try[GcsClient]

_MOST_SOURCES = 32  # Of one composition.
_BYTES = "application/octet-stream"
_MARK = "ckpt-write"
_PART = re.compile(r"(?s)(.*)\.[0-9a-f]{16}-\d+-\d+\.ckpt-part")


def open_url(url: str, options: Mapping[str, Any], timeout: float) -> ObjectStorage:
    name, _, folder = url.partition("://")[2].partition("/")
    if not name:
        raise CheckpointError("A Cloud Storage URL needs a bucket, as in gs://bucket/run.")
    return ObjectStorage(GcsBucket(name, options, timeout), folder, public_url(url))


class GcsBucket(Bucket[GcsClient]):
    scheme, client_type = "gs", GcsClient
    most_parts, largest_part = 10_000, 5 << 30

    async def get(self, this: GcsTry, key: str, span: str | None) -> aiohttp.ClientResponse:
        try:
            return await this.client.send(
                "GET", "/download" + self._url(key, alt="media"), {"Range": span} if span else {}
            )
        except Rejected as rejected:
            if rejected.status != 404:
                raise
        await self._confirm_absence(this, key)
        raise Rejected(404, "", "No such object", "absent")

    async def head(self, this: GcsTry, key: str) -> Head | None:
        try:
            found = await self._json(this, "object", "GET", self._url(key))
        except Rejected as rejected:
            if rejected.status != 404:
                raise
            await self._confirm_absence(this, key)
            return None
        return Head(str(found["generation"]), list((found.get("metadata") or {}).values()))

    async def put(self, this: GcsTry, key: str, data: Pieces, version: str | None = None, mark: str = "") -> None:
        query = {"name": key} | ({} if version is None else {"ifGenerationMatch": version or "0"})
        kind, content_type = "media", _BYTES
        if mark or not any(map(len, data)):
            boundary, described = secrets.token_hex(16), json.dumps({"name": key, "metadata": {_MARK: mark}})
            opening = f"--{boundary}\r\nContent-Type: application/json\r\n\r\n{described}\r\n"
            opening += f"--{boundary}\r\nContent-Type: {_BYTES}\r\n\r\n"
            data = [memoryview(opening.encode()), *data, memoryview(f"\r\n--{boundary}--".encode())]
            kind, content_type = "multipart", f"multipart/related; boundary={boundary}"
        with self._in_the_bucket():
            url = "/upload" + self._url(None, uploadType=kind, **query)
            await self._json(this, "object", "POST", url, content_type, data)

    async def page(self, this: GcsTry, prefix: str, is_deep: bool, token: str) -> Page:
        page = await self._listing(this, token, prefix=prefix, **{} if is_deep else {"delimiter": "/"})
        return page._replace(objects={key: info for key, info in page.objects.items() if not _PART.fullmatch(key)})

    async def remove(self, this: GcsTry, key: str) -> None:
        try:
            await this.client.call("DELETE", self._url(key))
        except Rejected as rejected:
            if rejected.status != 404:
                raise

    def begin_upload(self, key: str) -> _Composition:
        return _Composition(self, key)

    def unfinished(self, prefix: str) -> Iterator[tuple[str, Callable[[GcsTry], Any]]]:
        for page in self.paged(prefix, partial(self._listing, prefix=prefix)):
            for match in filter(None, map(_PART.fullmatch, page.objects)):
                yield match[1], partial(self.remove, key=match[0])

    def compose(self, key: str, sources: Sequence[str]) -> None:
        """Join objects into one. The service deletes the sources, so that soft delete does not keep and bill them."""
        mark = new_mark()
        described = {
            "sourceObjects": [{"name": source} for source in sources],
            "destination": {"contentType": _BYTES, "metadata": {_MARK: mark}},
            "deleteSourceObjects": True,
        }
        url, body = self._url(key, "/compose"), [memoryview(json.dumps(described).encode())]
        try:
            self.retry(key, lambda this: self._json(this, "object", "POST", url, "application/json", body))
        except Refusal as refusal:
            if refusal.fault.status != 404 or not self.bears(key, mark):
                raise

    def _url(self, key: str | None, verb: str = "", **query: str) -> str:
        path = "" if key is None else f"/{quote(key, safe='')}{verb}"
        arguments = urlencode(query or {"alt": "json"}, quote_via=quote)
        return f"/storage/v1/b/{quote(self.name, safe='')}/o{path}?{arguments}"

    async def _json(self, this: GcsTry, kind: str, method: str, url: str, type_: str = "", data: Pieces = ()) -> Any:
        headers = {"Content-Type": type_} if type_ else {}
        _, body = await this.client.call(method, url, headers, Payload(data, this.on_progress))
        with contextlib.suppress(ValueError, LookupError, TypeError):
            if (found := json.loads(body))["kind"] == f"storage#{kind}":
                return found
        raise ConnectionResetError(f"the reply is not {'a listing' if kind == 'objects' else 'an object'}")

    async def _listing(self, this: GcsTry, token: str, **query: str) -> Page:
        query |= {"fields": "kind,nextPageToken,prefixes,items(name,size,updated)"}
        with self._in_the_bucket():
            page = await self._json(
                this, "objects", "GET", self._url(None, **query, **{"pageToken": token} if token else {})
            )
        objects = {
            own["name"]: FileInfo(int(own["size"]), datetime.fromisoformat(own["updated"]).timestamp())
            for own in page.get("items", ())
        }
        return Page(objects, page.get("prefixes", []), page.get("nextPageToken", ""))

    async def _confirm_absence(self, this: GcsTry, key: str) -> None:
        """Raise unless a listing agrees that the object is absent. A 404 may also mean that the bucket is missing."""
        if key in (await self._listing(this, "", prefix=key, maxResults="1")).objects:
            raise ConnectionResetError("an object that is listed was not found")

    @contextlib.contextmanager
    def _in_the_bucket(self) -> Iterator[None]:
        """Around a request for which only the bucket has to exist."""
        try:
            yield
        except Rejected as rejected:
            raise Rejected(404, "", "No such bucket", "no bucket") if rejected.status == 404 else rejected from None


class _Composition(Multipart[GcsClient]):
    def __init__(self, bucket: GcsBucket, key: str) -> None:
        self._bucket, self._key, self._stem = bucket, key, f"{key}.{new_mark()}-"

    async def send(self, this: GcsTry, number: int, data: Pieces) -> None:
        await self._bucket.put(this, self._name(0, number), data)

    def complete(self, count: int) -> None:
        names, level = [self._name(0, number) for number in range(1, count + 1)], 0
        while len(names) > _MOST_SOURCES:
            level, starts = level + 1, range(0, len(names), _MOST_SOURCES)
            groups = {self._name(level, start): names[start : start + _MOST_SOURCES] for start in starts}
            in_parallel(lambda group: self._bucket.compose(*group), groups.items(), self._bucket.transfers.concurrency)
            names = list(groups)
        self._bucket.compose(self._key, names)
        self.abort()  # A part that was sent twice may have landed after it was composed.

    def abort(self) -> None:
        self._bucket.abort_uploads(self._stem, lambda key: True)

    def _name(self, level: int, number: int) -> str:
        return f"{self._stem}{level}-{number}.ckpt-part"
