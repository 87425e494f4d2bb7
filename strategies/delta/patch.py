"""A patch: where a block's elements have changed, and by how much. It works on bits, so it loses nothing."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

_Integers = np.ndarray[Any, Any]

_FAR = 255  # A byte of the gaps that only skips so many elements.
_WIDEST = 8


def make_patch(old: memoryview, new: memoryview, itemsize: int) -> bytes | None:
    """The patch from `old` to `new`, which is empty if they are equal, or None if it would save too little."""
    before, after = _elements(old, itemsize), _elements(new, itemsize)
    positions = np.flatnonzero(before != after)
    if not len(positions) or len(positions) * 2 > len(before):
        return None if len(positions) else b""
    skips, rests = np.divmod(np.diff(positions, prepend=-1) - 1, _FAR)
    ends = np.cumsum(skips + 1)
    gaps = np.full(ends[-1], _FAR, np.uint8)
    gaps[ends - 1] = rests
    steps = after[positions] - before[positions]
    folded = (steps << 1) ^ -(steps >> (8 * steps.itemsize - 1))  # Small steps of either sign become small numbers.
    # Each plane has its own statistics and no repeats but runs, so each gets its own Huffman table.
    packer = zlib.compressobj(wbits=-zlib.MAX_WBITS, memLevel=9, strategy=zlib.Z_RLE)
    planes = (gaps, *folded.view(np.uint8).reshape(-1, steps.itemsize).T)
    packed = b"".join(packer.compress(plane.tobytes()) + packer.flush(zlib.Z_BLOCK) for plane in planes)
    patch = len(positions).to_bytes(4, "little") + packed + packer.flush()
    return patch if len(patch) * 4 <= len(new) else None


def apply_patch(patch: bytes | memoryview, block: memoryview, itemsize: int) -> None:
    """Change `block` in place. Raises ValueError, before any change, if the patch is not for a block of this size."""
    elements, count = _elements(block, itemsize), int.from_bytes(patch[:4], "little")
    try:
        data = np.frombuffer(zlib.decompressobj(-zlib.MAX_WBITS).decompress(patch[4:], 2 * len(block) + 8), np.uint8)
    except zlib.error as error:
        raise ValueError(error) from None
    gaps, planes = np.split(data, [len(data) - count * elements.itemsize])
    is_end = gaps != _FAR
    positions = np.cumsum(gaps + is_end, dtype=np.int64)[is_end] - 1
    if not count or len(positions) != count or positions[-1] >= len(elements):
        raise ValueError("its positions do not fit the block")
    folded = np.ascontiguousarray(planes.reshape(elements.itemsize, count).T).view(elements.dtype)[:, 0]
    elements[positions] += (folded >> 1) ^ -(folded & 1)


def _elements(data: memoryview, itemsize: int) -> _Integers:
    return np.frombuffer(data, f"<u{min(itemsize, _WIDEST)}")
