"""S3 and the servers that speak its protocol. Importing this needs the `s3` extra."""

from ckpt.storage.s3.storage import S3Storage

__all__ = ["S3Storage"]
