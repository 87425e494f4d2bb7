"""Google Cloud Storage. Importing this needs the `gcs` extra."""

from ckpt.storage.gcs.bucket import open_url

__all__ = ["open_url"]
