"""Weight maps: which boxes of other tensors make up each weight under another naming.

One map serves three ends. Laid over live tensors it gives views to load into or to stream from, and laid over a
checkpoint it gives another checkpoint, which a load or an export reads. It holds no tensors itself.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ckpt.core.box import Box, Shape


class Segment(NamedTuple):
    """The box `box` of a weight lies at `at` in `source`, which is a tensor's name or a tensor to compute."""

    box: Box
    source: str | Piecewise | Result
    at: Box
    axes: tuple[int | None, ...] | None = None
    """For each axis of the weight, the source's axis, or None if the source has none for it. By default the last ones.

    `box` and `at` have the length one along the axes that they do not share.
    """

    @property
    def source_axes(self) -> Sequence[int | None]:
        ndim = len(self.at.shape)
        return range(ndim - len(self.box.shape), ndim) if self.axes is None else self.axes

    def narrow(self, box: Box) -> Segment | None:
        """The part of the segment that lies inside this box of the weight."""
        if (common := self.box.intersect(box)) is None:
            return None
        offset, shape = list(self.at.offset), list(self.at.shape)
        for own, axis in enumerate(self.source_axes):
            if axis is not None:
                offset[axis] += common.offset[own] - self.box.offset[own]
                shape[axis] = common.shape[own]
        return Segment(common, self.source, Box(tuple(offset), tuple(shape)), self.axes)

    def as_source(self, data: torch.Tensor) -> torch.Tensor:
        """The memory of `box`, with the axes of `at`."""
        strides = dict(zip(self.source_axes, data.stride(), strict=True))
        return data.as_strided(self.at.shape, [strides.get(axis, 1) for axis in range(len(self.at.shape))])

    def as_weight(self, data: torch.Tensor) -> torch.Tensor:
        """The memory of `at`, with the axes of `box`."""
        return data.as_strided(self.box.shape, [1 if axis is None else data.stride(axis) for axis in self.source_axes])


class MappedWeight(NamedTuple):
    """One weight under its new name, as the segments of other tensors that make it up."""

    dtype: str
    shape: Shape
    segments: Sequence[Segment]

    @staticmethod
    def of(source: str | Piecewise | Result, dtype: str, shape: Shape) -> MappedWeight:
        """The weight that is all of one source."""
        whole = Box.whole(shape)
        return MappedWeight(dtype, whole.shape, (Segment(whole, source, whole),))

    def origins(self) -> set[str]:
        """The names of the tensors that it is made of."""
        sources = {segment.source for segment in self.segments}
        inputs = (weight for source in sources if not isinstance(source, str) for weight in source.inputs.values())
        return {source for source in sources if isinstance(source, str)}.union(*map(MappedWeight.origins, inputs))


WeightMap = Mapping[str, MappedWeight]
"""The names of a tied weight have the very same `MappedWeight`."""

Read = Callable[[MappedWeight, Box], torch.Tensor]


@dataclass(frozen=True, eq=False)
class Piecewise:
    """A tensor of which any box can be computed from parts of the inputs, as in dequantizing."""

    inputs: WeightMap
    compute: Callable[[Read, Box], torch.Tensor]


@dataclass(frozen=True, eq=False)
class Result:
    """One of the tensors that a function makes of the whole inputs. Its other results have the same function."""

    inputs: WeightMap
    function: Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]]
    name: str
