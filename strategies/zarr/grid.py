"""Regular chunk grids, and how to choose one that no shard's edge cuts through. Pure."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ckpt.core.box import Box, Shape

_OVERSIZE = 8  # A chunk may exceed its limit by this factor, where the alternative is tiny ones.
_UNDERSIZE = 4


@dataclass(frozen=True, slots=True)
class Grid:
    """The regular chunks of an array of `shape`."""

    shape: Shape
    chunk: Shape

    @classmethod
    def along(cls, boxes: Sequence[Box], shape: Shape, max_numel: int) -> Grid:
        """A grid with each chunk inside one of `boxes`, which tile `shape`, and with about `max_numel` in a chunk."""
        # The far edge is no cut, since chunks may overhang it. So the short last shard of torch.chunk costs nothing.
        periods = [math.gcd(*(box.offset[dim] for box in boxes)) for dim in range(len(shape))]
        chunk = [period or max(size, 1) for period, size in zip(periods, shape, strict=True)]
        for strictly, limit in ((False, max_numel), (True, _OVERSIZE * max_numel)):
            for dim, period in enumerate(periods):
                if math.prod(chunk) > limit:
                    fitting = max(max_numel // (math.prod(chunk) // chunk[dim]), 1)
                    chunk[dim] = _divisor(chunk[dim], fitting, strictly) if period else _even_part(chunk[dim], fitting)
        return cls(shape, tuple(chunk))

    @property
    def count(self) -> int:
        return math.prod(-(-size // step) for size, step in zip(self.shape, self.chunk, strict=True))

    def chunks(self, within: Box | None = None) -> Iterator[Box]:
        """The chunks that meet a box, or all. They have their stored shape, so they may overhang the array."""
        box = within or Box.whole(self.shape)
        if 0 in box.shape:  # Its other sides may be of any length, and `product` would list them.
            return iter(())
        starts = (
            range(start - start % step, start + size, step)
            for start, size, step in zip(box.offset, box.shape, self.chunk, strict=True)
        )
        return (Box(offset, self.chunk) for offset in itertools.product(*starts))

    def clip(self, chunk: Box) -> Box:
        """The part of a chunk that lies inside the array."""
        room = (size - start for size, start in zip(self.shape, chunk.offset, strict=True))
        return Box(chunk.offset, tuple(map(min, chunk.shape, room)))

    def interior(self, box: Box) -> Box | None:
        """The part of a box that is whole chunks."""
        offset, shape = [], []
        for start, length, step, size in zip(box.offset, box.shape, self.chunk, self.shape, strict=True):
            first, stop = -(-start // step) * step, start + length
            last = stop if stop == size else stop - stop % step
            if last <= first:
                return None
            offset.append(first)
            shape.append(last - first)
        return Box(tuple(offset), tuple(shape))


def _even_part(length: int, most: int) -> int:
    """The part of at most `most` that leaves the least padding."""
    return -(-length // -(-length // most))


def _divisor(length: int, most: int, strictly: bool) -> int:
    """The largest divisor up to `most`. If that is far less, the next one, so that a later dimension is cut instead."""
    divisors = [d for i in range(1, math.isqrt(length) + 1) if length % i == 0 for d in (i, length // i)]
    below = max(d for d in divisors if d <= most)
    if strictly or below * _UNDERSIZE >= most:
        return below
    return min((d for d in divisors if d > most), default=length)
