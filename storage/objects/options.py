"""The `storage_options` of a bucket that are ckpt's own. All others go to the service's fsspec file system."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ckpt.core.errors import CheckpointError

_BOUNDS = {"part_size": (5 << 20, 2 << 30), "concurrency": (1, 256)}


class Transfers(NamedTuple):
    """How a rank moves a large file. By default, the requests in flight fit well into a call's 256 MiB."""

    part_size: int = 5 << 20
    concurrency: int = 32

    @classmethod
    def split_off(cls, options: Mapping[str, Any]) -> tuple[Transfers, dict[str, Any]]:
        """Split `storage_options` into these settings and the options for the fsspec file system."""
        own = {name: options[name] for name in _BOUNDS if options.get(name) is not None}
        for name, value in own.items():
            least, most = _BOUNDS[name]
            if type(value) is not int or not least <= value <= most:
                unit = "bytes" if name == "part_size" else "requests"
                raise CheckpointError(
                    f"{name} in storage_options must be an int from {least:,} to {most:,} ({unit}), not {value!r}."
                )
        return cls(**own), {name: value for name, value in options.items() if name not in _BOUNDS}
