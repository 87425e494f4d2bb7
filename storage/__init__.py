"""Where bytes are kept. Nothing here knows of tensors or ranks."""

from ckpt.storage.base import FileInfo, Storage, Writer
from ckpt.storage.urls import Location, StorageOptions, open_storage

__all__ = ["FileInfo", "Location", "Storage", "StorageOptions", "Writer", "open_storage"]
