"""Where bytes are kept. Nothing here knows of tensors or ranks."""

from ckpt.storage.base import FileInfo, Storage, Writer
from ckpt.storage.urls import Location, open_storage

__all__ = ["FileInfo", "Location", "Storage", "Writer", "open_storage"]
