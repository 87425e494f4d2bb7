"""Finds the leaves of a sharded state dict that stand for each parameter, by their memory."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Path
from ckpt.interop.megatron.state.pieces import PASS_ITS_DICT, Piece, pieces_like
from ckpt.state.handlers.parameters import FlatRange


class Named(NamedTuple):
    """A parameter, with the leaves that give it its key and its place in the checkpoint."""

    parameter: torch.Tensor
    leaves: list[Any]
    """One for all of it, or one for each of the slices into which a fused or grouped parameter is cut."""
    model: Path

    @property
    def key(self) -> str:
        return str(self.leaves[0].key)

    @property
    def is_stacked(self) -> bool:
        """Whether other parameters, such as those of other layers, have the same key."""
        return bool(next(self.pieces(self.parameter)).data.ndim > self.leaves[0].data.ndim)

    @property
    def is_copy(self) -> bool:
        """Whether the main one is on another stage or tensor-parallel rank."""
        return isinstance(replica := self.leaves[0].replica_id, tuple) and any(replica[:2])

    def pieces(self, tensor: torch.Tensor, held: FlatRange | None = None) -> Iterator[Piece]:
        """The pieces of a tensor that is laid out like the parameter, or like a range of its flattened elements."""
        if self.leaves[0].data.shape == self.parameter.shape:
            yield from pieces_like(self.leaves[0], tensor, held)
            return
        if sum(leaf.data.numel() for leaf in self.leaves if leaf.data.is_contiguous()) != self.parameter.numel():
            raise CheckpointError(
                f"{self.key!r} rearranges its parameter, so the optimizer's state cannot be laid out like it. "
                f"{PASS_ITS_DICT}"
            )
        _, first, size, _ = held or FlatRange(0, 0, self.parameter.numel())
        for leaf in self.leaves:
            offset = (leaf.data.data_ptr() - self.parameter.data_ptr()) // self.parameter.element_size()
            start, stop = max(first, offset), min(first + size, offset + leaf.data.numel())
            if start < stop:
                yield from pieces_like(leaf, tensor, FlatRange(start - first, start - offset, stop - start))


def named_parameters(chunk: nn.Module, state: dict[str, Any], model: Path) -> Iterator[Named]:
    tensors = [leaf for leaf in state.values() if isinstance(getattr(leaf, "data", None), torch.Tensor)]
    whole = {id(leaf.data): leaf for leaf in tensors}
    views = sorted((leaf for leaf in tensors if not isinstance(leaf.data, nn.Parameter)), key=_address)
    for parameter in chunk.parameters():
        if id(parameter) in whole:
            yield Named(parameter, [whole[id(parameter)]], model)
            continue
        ends = parameter.data_ptr(), parameter.data_ptr() + parameter.nbytes
        if inside := views[slice(*(bisect.bisect_left(views, end, key=_address) for end in ends))]:
            yield Named(parameter, inside, model)


def _address(leaf: Any) -> int:
    return int(leaf.data.data_ptr())
