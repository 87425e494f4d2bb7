"""The stores by their URL schemes. Each is imported on first use, so that a job on a disk waits for no other."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from ckpt.core.errors import CheckpointError
from ckpt.core.extras import import_extra, lazy
from ckpt.storage.base import Storage

Location = str | os.PathLike[str] | Storage
"""Where a checkpoint or a run lies: a path, a URL or a `Storage`."""
StorageOptions = Mapping[str, Any] | None
"""A store's settings, such as its endpoint and credentials, as every `storage_options` argument takes them."""
Factory = Callable[[str, Mapping[str, Any], float], Storage]

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+._-]*")
_FACTORIES: dict[str, Factory] = {}
_ANY_OTHER: Factory = lazy("ckpt.storage.filesystem.storage:FsspecStorage")


class StorageUrl(str):
    """A URL that remembers its store, so that code which is handed only a URL opens it with the same credentials."""

    storage: Storage

    @classmethod
    def of(cls, storage: Storage) -> StorageUrl:
        url = cls(storage.url)
        url.storage = storage
        return url


def open_storage(location: Location, options: StorageOptions = None, timeout: float = 600.0) -> Storage:
    """Open the folder at a path or a URL as a `Storage`. This touches no file and opens no connection.

    Args:
        location: A path or a URL. A `Storage` is returned as it is, and the other arguments are then ignored.
        options: What other calls take as `storage_options`: the settings of a disk, or those of a bucket and the
            arguments of its fsspec file system.
        timeout: In seconds. S3, Cloud Storage and Azure retry a failed request for 80% of this time.

    Returns:
        The folder, which need not exist. Every call that takes a path takes it too.

    Raises:
        CheckpointError: If the location or an option is not valid, or the package for the URL's scheme is missing.
    """
    if isinstance(location, Storage):
        return location
    if isinstance(location, StorageUrl):
        return location.storage
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not isinstance(text, str) or not text:
        raise CheckpointError(f"The path must be a non-empty str, a PathLike or a URL, not {location!r}.")
    text = text.removeprefix("file://")
    scheme, is_url, _ = text.partition("://")
    if not is_url:
        if text.startswith(("s3:/", "gs:/", "gcs:/", "az:/", "abfs:/", "abfss:/")):
            raise CheckpointError("The path looks like a URL that has lost a slash. Pass a URL as a str, not a Path.")
        storage: Storage = lazy("ckpt.storage.local.storage:LocalStorage")(text, options)
        return storage
    if not isinstance(options, Mapping | None):
        raise CheckpointError(f"storage_options must be a dict, not a {type(options).__name__}.")
    storage = _FACTORIES.get(scheme.lower(), _ANY_OTHER)(text, options or {}, timeout)
    if not isinstance(storage, Storage):
        raise CheckpointError(f"The factory for {scheme}:// must return a Storage, not a {type(storage).__name__}.")
    return storage


def register_storage(scheme: str, factory: Factory) -> None:
    """Make URLs that begin with `scheme://` open in a store of your own. Call it on every rank.

    Args:
        scheme: A name such as "mystore", in any case. The factory replaces whatever served that scheme before.
        factory: Called as `factory(url, storage_options, timeout)`, and returns a `Storage`. It must not touch the
            store yet.

    Raises:
        CheckpointError: If `scheme` is not a scheme's name or is "file", or if `factory` cannot be called.
    """
    if not isinstance(scheme, str) or not _SCHEME.fullmatch(scheme) or scheme.lower() == "file":
        raise CheckpointError(f"scheme must be a name such as 'mystore', without '://' and not 'file', not {scheme!r}.")
    if not callable(factory):
        raise CheckpointError(f"factory must be a function of a URL, its options and a timeout, not {factory!r}.")
    _FACTORIES[scheme.lower()] = factory


def _register_service(schemes: str, package: str, extra: str, opener: str) -> None:
    def open_url(url: str, options: Mapping[str, Any], timeout: float) -> Storage:
        import_extra(package, extra, f"A URL that begins with {url.partition(':')[0]}://")
        # Only gcsfs itself makes the check of each upload that its option `consistency` asks for.
        through_fsspec = options.get("through_fsspec", options.get("consistency") not in (None, "none"))
        if not isinstance(through_fsspec, bool):
            raise CheckpointError(f"through_fsspec in storage_options must be True or False, not {through_fsspec!r}.")
        factory: Factory = _ANY_OTHER if through_fsspec else lazy(opener)
        return factory(url, {name: value for name, value in options.items() if name != "through_fsspec"}, timeout)

    for scheme in schemes.split():
        register_storage(scheme, open_url)


register_storage("oss", lazy("ckpt.storage.filesystem.oss:OssStorage"))
_register_service("s3 s3a", "s3fs", "s3", "ckpt.storage.s3:S3Storage.from_url")
_register_service("gs gcs", "gcsfs", "gcs", "ckpt.storage.gcs:open_url")
_register_service("az abfs abfss", "adlfs", "azure", "ckpt.storage.azure:open_url")
