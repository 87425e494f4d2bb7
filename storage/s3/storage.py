"""A prefix in an S3 bucket."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from s3fs import S3FileSystem

from ckpt.core.errors import CheckpointError
from ckpt.storage.base import Storage
from ckpt.storage.credentials import login_in, without_login
from ckpt.storage.objects.requests import Refusal
from ckpt.storage.objects.storage import ObjectStorage
from ckpt.storage.s3.bucket import S3Bucket
from ckpt.storage.s3.copies import copy


class S3Storage(ObjectStorage):
    _bucket: S3Bucket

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
        return cls(S3Bucket(name, options, timeout), folder)

    def clone(
        self, name: str, source: Storage, original: str, size: int, tag: str | None, on_progress: Callable[[], object]
    ) -> str | None:
        if not isinstance(source, S3Storage):
            return super().clone(name, source, original, size, tag, on_progress)
        copied = {"Bucket": source._bucket.name, "Key": source._prefix + original}
        try:
            return copy(self._bucket, self._prefix + name, copied, size, tag, on_progress)
        except Refusal as refusal:
            raise OSError(str(refusal)) from None
