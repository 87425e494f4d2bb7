"""The model's parameters, as they lie in the tensors that an optimizer steps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ckpt.core.box import Shape, boxes_of_range
from ckpt.state.tensors import ALL_RANKS, LocalTensor


class FlatRange(NamedTuple):
    """`size` elements of a flattened parameter, from `start` on, lie in a local tensor from `position` on."""

    position: int
    start: int
    size: int
    scope: int = ALL_RANKS
    """As in `LocalTensor`."""

    def view(self, tensor: torch.Tensor, shape: Shape) -> LocalTensor:
        row, position, pieces = tensor.detach().view(-1), self.position, []
        for box in boxes_of_range(shape, self.start, self.start + self.size):
            pieces.append((box, row[position : position + box.numel].view(box.shape)))
            position += box.numel
        return LocalTensor(tensor.dtype, shape, pieces, scope=self.scope)


@dataclass(slots=True)
class ParamInfo:
    """One parameter of the bare model. An optimizer's tensor holds one, or with FSDP1's flat ones, many."""

    keys: dict[str, str]
    """Its names, several if it is tied, each with its key in the state."""
    shape: Shape
    range: FlatRange | None = None

    @property
    def name(self) -> str:
        return next(iter(self.keys))
