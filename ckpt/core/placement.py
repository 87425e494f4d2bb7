"""Which rank's file holds which box of a tensor, in a size that does not grow with the ranks."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ckpt.core.box import Box, Shape


class BoxSeries(NamedTuple):
    """`length` boxes of one shape. From each to the next, the rank and the offset move by a fixed step."""

    rank: int
    offset: Shape
    shape: Shape
    length: int
    rank_step: int
    offset_step: Shape

    @property
    def numel(self) -> int:
        return self.length * math.prod(self.shape)

    def fits(self, shape: Shape) -> bool:
        """Whether all its boxes lie inside a tensor of this shape, which the first and the last tell."""
        if self.length < 1 or len(self.offset_step) != len(shape) or not Box(self.offset, self.shape).fits(shape):
            return False
        last = (start + (self.length - 1) * step for start, step in zip(self.offset, self.offset_step, strict=True))
        return Box(tuple(last), self.shape).fits(shape)


Placement = tuple[BoxSeries, ...]


def compress(owners: Iterable[tuple[Box, int]]) -> Placement:
    """Boxes and their ranks as series. They are walked by rows and by columns, and the shorter result is kept."""
    by_rows = sorted(owners, key=lambda owner: (owner[0].offset, owner[0].shape, owner[1]))
    by_columns = sorted(by_rows, key=lambda owner: owner[0].offset[::-1])
    return _runs(by_rows) if by_rows == by_columns else min(_runs(by_rows), _runs(by_columns), key=len)


def expand(placement: Placement) -> Iterator[tuple[Box, int]]:
    """Each box of a placement, with the rank that holds it."""
    for run in placement:
        for i in range(run.length):
            offset = tuple(start + i * step for start, step in zip(run.offset, run.offset_step, strict=True))
            yield Box(offset, run.shape), run.rank + i * run.rank_step


def _runs(owners: list[tuple[Box, int]]) -> Placement:
    def step(i: int) -> tuple[int, Shape]:
        (a, a_rank), (b, b_rank) = owners[i - 1], owners[i]
        return b_rank - a_rank, tuple(map(operator.sub, b.offset, a.offset))

    runs, start = [], 0
    while start < len(owners):
        box, rank = owners[start]
        stop, steps = start + 1, (0, (0,) * len(box.offset))
        while stop < len(owners) and owners[stop][0].shape == box.shape:
            if stop == start + 1:
                steps = step(stop)
            elif step(stop) != steps:
                break
            stop += 1
        runs.append(BoxSeries(rank, box.offset, box.shape, stop - start, *steps))
        start = stop
    return tuple(runs)
