"""Alibaba's OSS, whose fsspec file system departs from the interface in three places."""

from __future__ import annotations

from typing import Any

from ckpt.storage.filesystem.storage import FsspecStorage


class OssStorage(FsspecStorage):
    def _fetch(self, fs: Any, path: str, offset: int, size: int) -> bytes:
        """ossfs takes a range's end as its last byte. In `cat_file`, one past the file's end gives all of it."""
        try:
            data: bytes = fs.get_object(path, offset, offset + size)
        except OSError as error:
            if getattr(error.__cause__, "status", None) != 416:
                raise
            return b""
        return data[:size]

    def _create_object(self, fs: Any, path: str, data: bytes) -> None:
        fs.invalidate_cache()
        if fs.isfile(path):  # A bucket with versioning ignores the header.
            raise FileExistsError(path)
        try:
            fs.pipe_file(path, data, headers={"x-oss-forbid-overwrite": "true"})
        except OSError as error:
            if getattr(error.__cause__, "code", None) != "FileAlreadyExists":
                raise
            raise FileExistsError(path) from None

    def _open_stream(self, fs: Any, path: str) -> Any:
        return _Appender(fs, path)


class _Appender:
    """ossfs's own file loses count of its position after the first block."""

    def __init__(self, fs: Any, path: str) -> None:
        self._fs, self._path, self._position = fs, path, 0
        fs.rm_file(path)

    def write(self, data: bytes) -> None:
        self._position = self._fs.append_object(self._path, self._position, data)

    def close(self) -> None:
        pass
