"""From a path or URL to its store."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ckpt.core.errors import CheckpointError
from ckpt.storage.base import Storage
from ckpt.storage.local import LocalStorage

Location = str | os.PathLike[str] | Storage
StorageOptions = Mapping[str, Any] | None


def open_storage(location: Location, options: StorageOptions = None, timeout: float = 600.0) -> Storage:
    """The store for a location. This touches no file and opens no connection.

    `options` are those of the URL's fsspec file system, and `timeout` is how long a failing request is retried.
    """
    if isinstance(location, Storage):
        return location
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not isinstance(text, str) or not text:
        raise CheckpointError(f"The path must be a non-empty str, a PathLike or a URL, not {location!r}.")
    text = text.removeprefix("file://")
    if "://" in text:
        raise CheckpointError(f"There is no store for {text.partition('://')[0]}:// URLs. Use a path on a disk.")
    return LocalStorage(text)
