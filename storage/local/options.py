"""The `storage_options` of a path."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ckpt.core.errors import CheckpointError

_MOST_THREADS = 32


class LocalOptions(NamedTuple):
    """The settings of a folder on a file system. For one that is None, the type of the mount decides."""

    direct_io: bool | None = None
    write_threads: int | None = None

    @classmethod
    def checked(cls, options: object) -> LocalOptions:
        """The settings in a user's dict. Other keys are ignored, so that one dict can serve a path and a URL."""
        given = options if isinstance(options, Mapping) else {}
        direct_io, threads = given.get("direct_io"), given.get("write_threads")
        if not isinstance(direct_io, bool | None):
            raise CheckpointError(f"direct_io in storage_options must be True or False, not {direct_io!r}.")
        if threads is not None and (type(threads) is not int or not 1 <= threads <= _MOST_THREADS):
            raise CheckpointError(
                f"write_threads in storage_options must be an int from 1 to {_MOST_THREADS}, not {threads!r}."
            )
        return cls(direct_io, threads)
