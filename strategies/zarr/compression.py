"""Zstandard, the only thing that this backend takes from the `zarr` extra."""

from __future__ import annotations

from typing import Any

from ckpt.core.extras import import_extra

LEVELS = range(-131072, 23)


def zstd(level: int) -> Any:
    """A numcodecs codec. It keeps no state between calls, so threads can share it."""
    return import_extra("numcodecs", "zarr", "A zarr checkpoint with zstd compression").Zstd(level=level)
