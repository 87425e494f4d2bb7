"""Where bytes are kept. Nothing here knows of tensors, ranks or checkpoints."""

from ckpt.storage.base import FileInfo, Storage, Writer
from ckpt.storage.registry import Location, StorageOptions, open_storage, register_storage

__all__ = ["FileInfo", "Location", "Storage", "StorageOptions", "Writer", "open_storage", "register_storage"]
