"""From a path or URL to its store."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckpt.core.errors import CheckpointError
from ckpt.core.extras import import_extra
from ckpt.core.manifest import MANIFEST
from ckpt.storage.base import Storage
from ckpt.storage.local import LinkedFile, LocalStorage

Location = str | os.PathLike[str] | Storage
StorageOptions = Mapping[str, Any] | None


class StorageUrl(str):
    """A URL that remembers its store, so that code which is handed only a URL opens it with the same credentials."""

    storage: Storage

    @classmethod
    def of(cls, storage: Storage) -> StorageUrl:
        url = cls(storage.url)
        url.storage = storage
        return url


def open_storage(location: Location, options: StorageOptions = None, timeout: float = 600.0) -> Storage:
    """The store for a location. This touches no file and opens no connection.

    `options` are those of the URL's fsspec file system, and `timeout` is how long a failing request is retried.
    """
    if isinstance(location, Storage):
        return location
    if isinstance(location, StorageUrl):
        return location.storage
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not isinstance(text, str) or not text:
        raise CheckpointError(f"The path must be a non-empty str, a PathLike or a URL, not {location!r}.")
    text = text.removeprefix("file://")
    if "://" not in text:
        if text.startswith(("s3:/", "gs:/")):
            raise CheckpointError("The path looks like a URL that has lost a slash. Pass a URL as a str, not a Path.")
        return LocalStorage(text)
    if not isinstance(options, Mapping | None):
        raise CheckpointError(f"storage_options must be a dict, not a {type(options).__name__}.")
    # Imported here, so that a job on a disk does not wait for them.
    if text.lower().startswith(("s3://", "s3a://")):
        import_extra("s3fs", "s3", "An s3:// URL")
        from ckpt.storage.s3 import S3Storage

        return S3Storage.from_url(text, options or {}, timeout)
    from ckpt.storage.filesystem import FsspecStorage

    return FsspecStorage(text, options or {})


class Source(NamedTuple):
    """Where to look for a checkpoint: a folder, and its parent if the location may be a single file instead."""

    storage: Storage
    parent: Storage | None = None


def open_source(location: Location, options: StorageOptions = None, timeout: float = 600.0) -> Source:
    """Like `open_storage`, for a location that may also name a manifest, an index or one safetensors file."""
    storage = open_storage(location, options, timeout)
    if isinstance(location, Storage | StorageUrl):
        return Source(storage)
    text = storage.url if storage.is_local else os.fspath(location).rstrip("/")
    folder, _, name = text.rpartition("/")
    is_index = name in (MANIFEST, ".metadata") or name.endswith(".safetensors.index.json")
    if not is_index and not name.endswith(".safetensors"):
        return Source(storage)
    if storage.is_local and not is_index and os.path.isfile(text) and os.path.islink(text):
        return Source(storage, LinkedFile(text))
    parent = open_storage(folder or "/", options, timeout)
    return Source(parent) if is_index else Source(storage, parent)
