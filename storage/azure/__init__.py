"""Azure Blob Storage. Importing this needs the `azure` extra."""

from ckpt.storage.azure.bucket import open_url

__all__ = ["open_url"]
