"""Weight maps: which boxes of a model's own tensors make up each weight under another naming.

One map serves three ends. Laid over live tensors it gives views to load into or to stream from, and laid over a
checkpoint it gives another checkpoint, which an export reads.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckpt.core.box import Box, Shape


class Segment(NamedTuple):
    """The box `box` of a weight lies at `at` in the tensor `source`.

    `at` has a further leading axis of length one for each axis along which the source stacks such weights.
    """

    box: Box
    source: str
    at: Box

    def narrow(self, box: Box) -> Segment | None:
        """The part of the segment that lies inside this box of the weight."""
        if (common := self.box.intersect(box)) is None:
            return None
        stacked = len(self.at.shape) - len(box.shape)
        shifts = zip(self.at.offset[stacked:], common.offset, self.box.offset, strict=True)
        offset = (*self.at.offset[:stacked], *(at + start - origin for at, start, origin in shifts))
        return Segment(common, self.source, Box(offset, (*self.at.shape[:stacked], *common.shape)))


class MappedWeight(NamedTuple):
    dtype: str
    shape: Shape
    segments: Sequence[Segment]


WeightMap = Mapping[str, MappedWeight]
