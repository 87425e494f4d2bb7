"""From what a caller names to the folder in which to look for a checkpoint."""

from __future__ import annotations

import os
from typing import NamedTuple

from ckpt.core.manifest import MANIFEST
from ckpt.storage.base import Storage
from ckpt.storage.local.storage import LinkedFile
from ckpt.storage.registry import Location, StorageOptions, StorageUrl, open_storage

TORCH_SUFFIXES = (".pt", ".pth", ".tar", ".bin", ".ckpt")
"""How the files of `torch.save` are named."""


class Source(NamedTuple):
    """Where to look for a checkpoint: a folder, and its parent if the location may be a single file instead."""

    storage: Storage
    parent: Storage | None = None


def open_source(location: Location, options: StorageOptions = None, timeout: float = 600.0) -> Source:
    """Like `open_storage`, for a location that may also name a manifest, an index or one file of weights."""
    storage = open_storage(location, options, timeout)
    if isinstance(location, Storage | StorageUrl):
        return Source(storage)
    text = storage.url if storage.is_local else os.fspath(location).rstrip("/")
    folder, _, name = text.rpartition("/")
    is_index = name in (MANIFEST, ".metadata") or name.endswith((".safetensors.index.json", ".bin.index.json"))
    is_bucket = folder.endswith(":/")
    if is_bucket or (not is_index and not name.endswith((".safetensors", *TORCH_SUFFIXES))):
        return Source(storage)
    if storage.is_local and not is_index and os.path.isfile(text) and os.path.islink(text):
        return Source(storage, LinkedFile(text))
    parent = open_storage(folder or "/", options, timeout)
    return Source(parent) if is_index else Source(storage, parent)
