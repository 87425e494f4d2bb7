"""How much a checkpoint may ask of its reader. Each limit is far above real use, and is checked before memory is spent.

Anyone can compute a checksum, so a file that passes its own may still be made to exhaust the process that reads it.
"""

from __future__ import annotations

from typing import Any

from ckpt.core.errors import CorruptCheckpointError

FILE_BYTES = 2 << 30
"""A file that is read whole: a manifest, a marker, an index, the placements, a pickle, a config."""
HEADER_BYTES = 100_000_000
"""The header of a Hugging Face file. This is the limit of safetensors itself."""
BLOCK_BYTES = 256 << 20
"""A block, a Zarr chunk once it is decompressed, or the zip records around a tensor."""
UNBACKED_BYTES = 64 << 20
"""What is allocated on a checkpoint's word, before its files are seen to hold as much."""
EXPANSION = 1 << 16
"""Bytes of tensors for each compressed byte. Zstandard reaches half of this, on zeros."""
KEYS = 1 << 24
"""The tensors of a checkpoint, and likewise its values and its files."""
RANKS = 1 << 20
BOXES = 1 << 22
"""The shards of one tensor, and likewise the blocks or chunks that it is cut into."""
DIMENSIONS = 64
DEPTH = 256
"""The containers around a tensor or value."""
LAYERS = 2048
"""The layers that a model's config may claim."""
NAME_BYTES = 1024
"""A file's name, with the folders before it."""


def check(count: int, limit: int, where: str, what: str) -> None:
    """Raise a CorruptCheckpointError if `where` has more of `what` than the limit allows."""
    if count > limit:
        raise CorruptCheckpointError(f"{where} has {count:,} {what}, and ckpt's limit is {limit:,}.")


def checked_shape(sizes: Any) -> tuple[int, ...]:
    """A shape from a file. Raises ValueError unless a tensor can have it, so that it is safe to compute with."""
    if not isinstance(sizes, list | tuple) or len(sizes) > DIMENSIONS:
        raise ValueError(f"a shape is not a list within the limit of {DIMENSIONS} dimensions")
    span = 1
    for size in sizes:
        if type(size) is not int or size < 0 or (span := span * (size or 1)) >= 1 << 63:
            raise ValueError("a shape is not made of counts, or is too large for any tensor")
    return tuple(sizes)
