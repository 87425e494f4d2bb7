"""Megatron's sharded tensors as boxes on their own memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ckpt.core.box import Box, Shape
from ckpt.core.errors import CheckpointError
from ckpt.interop.megatron.state.classes import is_a
from ckpt.state.handlers.parameters import FlatRange
from ckpt.state.load_context import LoadContext
from ckpt.state.tensors import LocalTensor, memory
from ckpt.state.tree import items_of

PASS_ITS_DICT = "Pass optimizer.sharded_state_dict(...) in place of the optimizer."


class Piece(NamedTuple):
    """A box of the tensor that Megatron stores under `key`."""

    key: str
    shape: Shape
    box: Box
    data: torch.Tensor
    """Shaped like the box, so with a dimension of one for each axis that Megatron prepends."""
    padded_axis: int | None
    """The axis whose length depends on the layout, as a padded vocabulary's does."""

    @classmethod
    def of(cls, shard: Any) -> Piece:
        if shard.flattened_range is not None:
            raise CheckpointError(f"{shard.key!r} has a flattened_range. Pass the optimizer itself, or a newer dict.")
        if shard.data is None:
            raise CheckpointError(f"The ShardedTensor {shard.key!r} has no data. Call init_data() on it first.")
        data = memory(shard.data, shard.key)[(None,) * shard.prepend_axis_num]
        box = Box(tuple(map(int, shard.global_offset)), tuple(data.shape))
        padded_axis = shard.prepend_axis_num if shard.allow_shape_mismatch else None
        return cls(shard.key, tuple(map(int, shard.global_shape)), box, data, padded_axis)

    def local(self) -> LocalTensor:
        return LocalTensor(self.data.dtype, self.shape, [(self.box, self.data)] if self.box.numel else [])

    def want(self, context: LoadContext, key: str) -> None:
        """Have the load fill it from `key`, with zeros where the saved tensor had less padding."""
        saved, axis = context.saved.manifest.tensors.get(key), self.padded_axis
        if (
            saved is None
            or axis is None
            or saved.shape == self.shape
            or _without(saved.shape, axis) != _without(self.shape, axis)
            or len(saved.shape) != len(self.shape)
            or 1 in (saved.shape[axis], self.shape[axis])  # A value head is not a vocabulary with less padding.
        ):
            context.want(self.local(), key)
            return
        common = self.box.intersect(Box.whole(saved.shape))
        pieces = [] if common is None else [(common, self.data[common.slices(self.box)])]
        context.want(LocalTensor(self.data.dtype, saved.shape, pieces), key)
        kept = 0 if common is None else common.shape[axis]
        context.want_zeros(self.data.narrow(axis, kept, self.box.shape[axis] - kept))
        before, now = saved.shape[axis], self.shape[axis]
        context.warn(
            f"{self.key!r} has {before} rows in the checkpoint and {now} here. The difference is taken for padding, "
            f"and {'dropped' if before > now else 'filled with zeros'}."
        )


def leaves_in(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict | list | tuple):
        for _, item in items_of(tree):
            yield from leaves_in(item)
    else:
        yield tree


def pieces_like(leaf: Any, tensor: torch.Tensor, held: FlatRange | None = None) -> Iterator[Piece]:
    """The pieces of a tensor that is laid out like a leaf's parameter, or like a range of its flattened elements."""
    parameter = leaf.data
    shape = tuple(parameter.shape)
    parts = [(Box.whole(shape), tensor.detach())] if held is None else held.view(tensor, shape).pieces
    for shard in leaves_in(leaf.build()) if is_a(leaf, "ShardedTensorFactory") else [leaf]:
        piece, inside, prepended = Piece.of(shard), _box_within(parameter, shard), shard.prepend_axis_num
        for box, data in parts:
            if common := box.intersect(inside):
                shifts = zip(piece.box.offset[prepended:], common.offset, inside.offset, strict=True)
                offset = (*piece.box.offset[:prepended], *(start + at - origin for start, at, origin in shifts))
                view = data[common.slices(box)][(None,) * prepended]
                yield piece._replace(box=Box(offset, tuple(view.shape)), data=view)


def is_view_of(data: torch.Tensor, whole: torch.Tensor) -> bool:
    return data.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()


def _box_within(parameter: torch.Tensor, shard: Any) -> Box:
    data = shard.data
    if data is parameter:
        return Box.whole(data.shape)
    if not (is_view_of(data, parameter) and parameter.is_contiguous() and data.stride() == parameter.stride()):
        raise CheckpointError(
            f"The factory of {shard.key!r} rearranges its parameter, so the optimizer's state cannot be laid out like "
            f"it. {PASS_ITS_DICT}"
        )
    position, offset = int(data.storage_offset() - parameter.storage_offset()), []
    for stride in parameter.stride():
        index, position = divmod(position, stride)
        offset.append(index)
    return Box(tuple(offset), tuple(data.shape))


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]
