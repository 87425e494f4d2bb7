"""Rectangular regions of a tensor. All resharding is arithmetic on these."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ckpt.core import limits

Shape = tuple[int, ...]
ShardId = tuple[str, Shape, Shape]
"""Key, offset and shape. The replicas of a shard have the same id."""


@dataclass(frozen=True, slots=True, order=True)
class Box:
    """A rectangular region of a global tensor."""

    offset: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def intersect(self, other: Box) -> Box | None:
        offset, shape = [], []
        for a, a_size, b, b_size in zip(self.offset, self.shape, other.offset, other.shape, strict=True):
            start, stop = max(a, b), min(a + a_size, b + b_size)
            if stop <= start:
                return None
            offset.append(start)
            shape.append(stop - start)
        return Box(tuple(offset), tuple(shape))

    def fits(self, shape: Shape) -> bool:
        """Whether the box lies inside a tensor of this shape."""
        return len(shape) == len(self.shape) == len(self.offset) and all(
            0 <= start <= start + size <= limit
            for start, size, limit in zip(self.offset, self.shape, shape, strict=True)
        )

    def within(self, outer: Box) -> Box:
        """The same region, counted from the corner of a box that holds it."""
        return Box(tuple([start - origin for start, origin in zip(self.offset, outer.offset, strict=True)]), self.shape)

    def slices(self, within: Box) -> tuple[slice, ...]:
        """The index that selects this box from memory that holds `within`."""
        return tuple(
            slice(start - origin, start - origin + size)
            for start, size, origin in zip(self.offset, self.shape, within.offset, strict=True)
        )

    def blocks(self, max_numel: int) -> list[Box]:
        """Cut into boxes of at most `max_numel` elements that follow each other in row-major order.

        The stored format depends on this rule.
        """
        numel = self.numel
        if numel <= max_numel:
            return [self] if numel else []
        dim = next(d for d in range(len(self.shape)) if math.prod(self.shape[d + 1 :]) <= max_numel)
        step = max_numel // math.prod(self.shape[dim + 1 :])
        count = math.prod(self.shape[:dim]) * -(-self.shape[dim] // step)
        limits.check(count, limits.BOXES, f"A tensor of shape {self.shape}", "blocks")
        outer = [range(start, start + size) for start, size in zip(self.offset[:dim], self.shape, strict=False)]
        stop = self.offset[dim] + self.shape[dim]
        return [
            Box((*index, start, *self.offset[dim + 1 :]), (*[1] * dim, min(step, stop - start), *self.shape[dim + 1 :]))
            for index in itertools.product(*outer)
            for start in range(self.offset[dim], stop, step)
        ]

    def split(self, count: int) -> list[Box]:
        """Cut into at most `count` nearly equal boxes, along the outermost dimension that is long enough."""
        if count <= 1 or not self.shape:
            return [self]
        dims = range(len(self.shape))
        even = (d for d in dims if self.shape[d] % count == 0 or self.shape[d] >= 20 * count)
        dim = next(even, max(dims, key=self.shape.__getitem__))
        cuts = sorted({self.offset[dim] + self.shape[dim] * i // count for i in range(count + 1)})
        return [
            Box((*self.offset[:dim], a, *self.offset[dim + 1 :]), (*self.shape[:dim], b - a, *self.shape[dim + 1 :]))
            for a, b in itertools.pairwise(cuts)
        ]

    def __reduce__(self) -> tuple[type[Box], tuple[Shape, Shape]]:
        """Plans hold many boxes, and a dataclass with slots is slow to pickle."""
        return Box, (self.offset, self.shape)

    def __str__(self) -> str:
        return "[" + ", ".join(f"{a}:{a + n}" for a, n in zip(self.offset, self.shape, strict=True)) + "]"


def boxes_of_range(shape: Shape, start: int, stop: int) -> list[Box]:
    """The elements `start` to `stop` of a flattened tensor, in order, as at most two boxes for each dimension."""
    if start >= stop or not shape:
        return [Box((), ())] if start < stop else []
    row = math.prod(shape[1:])

    def within(index: int) -> list[Box]:
        inner = boxes_of_range(shape[1:], max(start - index * row, 0), min(stop - index * row, row))
        return [Box((index, *box.offset), (1, *box.shape)) for box in inner]

    first, last = -(-start // row), stop // row  # The whole rows.
    if first > last:
        return within(last)
    whole = [Box((first, *[0] * len(shape[1:])), (last - first, *shape[1:]))] if first < last else []
    return [*within(first - 1), *whole, *within(last)]


class BoxIndex:
    """Finds the boxes that meet a given one, without looking at all of them."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        self.boxes = boxes
        self._dim: int | None = None
        if len(boxes) > 4 and boxes[0].shape:
            dim = self._dim = max(range(len(boxes[0].shape)), key=lambda d: len({box.offset[d] for box in boxes}))
            self._order = sorted(range(len(boxes)), key=lambda i: boxes[i].offset[dim])
            self._starts = [boxes[i].offset[dim] for i in self._order]
            stops = (boxes[i].offset[dim] + boxes[i].shape[dim] for i in self._order)
            self._reach = list(itertools.accumulate(stops, max))

    def overlaps(self, box: Box) -> Iterator[tuple[int, Box]]:
        """The position of each box that meets `box`, and what the two have in common."""
        candidates: Sequence[int] = range(len(self.boxes))
        if self._dim is not None:
            start = box.offset[self._dim]
            stop = start + box.shape[self._dim]
            candidates = self._order[bisect_right(self._reach, start) : bisect_left(self._starts, stop)]
        for position in candidates:
            if common := self.boxes[position].intersect(box):
                yield position, common


def tiling_fault(boxes: Sequence[Box], shape: Shape) -> str | None:
    """Why these boxes do not cover a tensor of this shape exactly once, or None if they do."""
    for box in boxes:
        if not box.fits(shape):
            return f"the shard {box} lies outside the shape {shape}"
    if _is_grid(boxes, shape):
        return None
    index = BoxIndex(boxes)
    for position, box in enumerate(boxes):
        for other, _ in index.overlaps(box):
            if other != position:
                return f"the shards {box} and {boxes[other]} overlap"
    covered, total = sum(box.numel for box in boxes), math.prod(shape)
    if covered != total:
        return f"the shards leave a gap: they cover {covered} of the {total} elements of shape {shape}"
    return None


def _is_grid(boxes: Sequence[Box], shape: Shape) -> bool:
    """Whether the boxes are all the cells of a grid, which is told without comparing any two."""
    cells = 1
    for dim, limit in enumerate(shape):
        spans, reached = sorted({(box.offset[dim], box.shape[dim]) for box in boxes}), 0
        for start, size in spans:
            if start != reached or not size:
                return False
            reached += size
        if reached != limit:
            return False
        cells *= len(spans)
    return cells == len(boxes) == len({box.offset for box in boxes})
