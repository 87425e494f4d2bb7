"""Every kind of tensor as boxes of a global one, on its own local memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate

from ckpt.core.box import Box, Shape
from ckpt.core.compat import tensors as compat
from ckpt.core.compat.tensors import TorchShardedTensor
from ckpt.core.errors import CheckpointError
from ckpt.core.memory import DTYPE_NAME, TORCH_DTYPE
from ckpt.core.mesh import Cut, local_layout
from ckpt.core.shard import ShardedTensor
from ckpt.core.weight_map import Segment, WeightMap

SMALL_BYTES = 64 << 10
"""Up to this size a plain tensor may differ between ranks, as BatchNorm statistics do."""

PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter, DTensor})
"""The types of tensor for which no handler is asked."""
_Pieces = list[tuple[Box, tuple[slice, ...] | None]]


@dataclass(slots=True)
class LocalTensor:
    """What this rank holds of one global tensor."""

    dtype: torch.dtype
    shape: Shape
    pieces: list[tuple[Box, torch.Tensor]]
    """Each box, none of them empty, with its memory."""
    sharded: bool = True
    form: object = None
    """If not None, tensors with the same form and dtype differ in nothing but their memory."""

    @property
    def is_small(self) -> bool:
        return not self.sharded and (not self.pieces or self.pieces[0][1].nbytes <= SMALL_BYTES)

    def identity(self) -> object:
        """A value that is equal for tied tensors, which are the same view of the same memory."""
        return (
            self.dtype,
            self.shape,
            *[
                (box.offset, box.shape, data.data_ptr(), data.stride(), data.device, data.is_conj(), data.is_neg())
                for box, data in self.pieces
            ],
        )

    def whole(self) -> torch.Tensor:
        """The tensor itself, if it is not sharded."""
        return self.pieces[0][1] if self.pieces else torch.empty(self.shape, dtype=self.dtype, device="cpu")

    def shards(self, key: str) -> list[ShardedTensor]:
        return [ShardedTensor(key, data, self.dtype, self.shape, box) for box, data in self.pieces]


class TensorDescriber:
    """Describes the tensors of one state. Most share their layout with others, so it remembers the layouts."""

    def __init__(self, modules: Callable[[], Iterable[torch.nn.Module]] = tuple) -> None:
        """`modules` gives those of the state. They are asked for only where a layout depends on who made it."""
        self._modules = modules
        self._layouts: dict[object, tuple[Shape, Shape, _Pieces | None]] = {}
        self._wholes: dict[Shape, Box] = {}

    def describe(self, tensor: Any, key: str) -> LocalTensor:
        if isinstance(tensor, DTensor):
            return self._describe_dtensor(tensor, key)
        if isinstance(tensor, LocalTensor):
            return tensor
        if isinstance(tensor, TorchShardedTensor):
            parts = [
                (Box(tuple(s.metadata.shard_offsets), tuple(s.tensor.shape)), s.tensor) for s in tensor.local_shards()
            ]
            return LocalTensor(tensor.dtype, tuple(tensor.size()), [(b, memory(t, key)) for b, t in parts if b.numel])
        data = memory(tensor, key)
        shape = tuple(data.shape)
        if shape not in self._wholes:
            self._wholes[shape] = Box.whole(shape)
        whole = self._wholes[shape]
        return LocalTensor(data.dtype, shape, [] if 0 in shape else [(whole, data)], False, whole)

    def _describe_dtensor(self, tensor: DTensor, key: str) -> LocalTensor:
        local, signature = compat.local_part(tensor)
        local = memory(local, key)
        if (layout := self._layouts.get(signature)) is None:
            layout = self._layouts[signature] = tuple(tensor.shape), *self._dtensor_layout(tensor, key)
        shape, local_shape, pieces = layout
        if pieces is None or (not pieces and not local.numel()):
            return LocalTensor(local.dtype, shape, [])
        if local.shape != local_shape:
            raise CheckpointError(
                f"{key!r} has a local tensor of shape {tuple(local.shape)}, but its placements {tensor.placements} "
                f"and shape {shape} imply {local_shape}. For uneven shards, give from_local a shape and stride."
            )
        if len(pieces) == 1 and pieces[0][1] is None:
            return LocalTensor(local.dtype, shape, [(pieces[0][0], local)], True, layout)
        views = [(box, local if at is None else local[at]) for box, at in pieces]
        return LocalTensor(local.dtype, shape, views, True, layout)

    def _dtensor_layout(self, tensor: DTensor, key: str) -> tuple[Shape, _Pieces | None]:
        """The local shape, and each global box with its place in the local tensor. No boxes outside the mesh."""
        mesh, shape, cuts = tensor.device_mesh, tuple(tensor.shape), []
        coordinate = mesh.get_coordinate()
        placement: Any
        for mesh_dim, placement in enumerate(tensor.placements):
            if isinstance(placement, Replicate):
                continue
            if (factor := compat.split_factor(placement)) is None or not compat.is_cut_in_mesh_order(tensor):
                raise CheckpointError(
                    f"{key!r} has the placement {placement!r}, of which ckpt cannot tell that a rank holds true "
                    "values, or which. Redistribute it to Shard or Replicate first."
                )
            if coordinate is not None:
                cuts.append(Cut(placement.dim, mesh.size(mesh_dim), coordinate[mesh_dim], factor))
        if coordinate is None:
            return (), None
        local_shape, pieces = local_layout(shape, cuts)
        is_in_doubt = compat.HAS_TWO_STRIDED_RULES and pieces != local_layout(shape, cuts, dealt=True)[1]
        if is_in_doubt and (mesh, tensor.placements, shape) not in self._made_by_fsdp:
            raise CheckpointError(
                f"{key!r} is an uneven strided shard, which torch {torch.__version__} lays out in one way for FSDP2 "
                "and in another elsewhere. Put the FSDP2 model itself in the state, or use torch 2.10 or later."
            )
        local = Box.whole(local_shape)
        return local_shape, [(box, None if at == local else at.slices(local)) for box, at in pieces]

    @cached_property
    def _made_by_fsdp(self) -> set[object]:
        sharded = {child for module in self._modules() for child in module.modules() if isinstance(child, FSDPModule)}
        parameters = (p for module in sharded for p in module.parameters() if isinstance(p, DTensor))
        return {(p.device_mesh, p.placements, tuple(p.shape)) for p in parameters}


def find_ties(tensors: Mapping[str, LocalTensor]) -> dict[str, str]:
    """For each tensor that is the same view of the same memory as an earlier one, that one's key."""
    by_address: dict[int, list[str]] = {}
    ties = {}
    for key, local in tensors.items():
        if local.pieces:
            same_start = by_address.setdefault(local.pieces[0][1].data_ptr(), [])
            for other in same_start:
                if tensors[other].identity() == local.identity():
                    ties[key] = other
                    break
            same_start.append(key)
    return ties


def mapped_views(weights: WeightMap, sources: Mapping[str, torch.Tensor]) -> dict[str, LocalTensor]:
    """What this rank holds of each weight of a map, on the memory of the map's sources."""

    def view(segment: Segment) -> torch.Tensor:
        source = sources[segment.source]
        return source[segment.at.slices(Box.whole(source.shape))][(0,) * (source.ndim - len(segment.box.shape))]

    return {
        name: LocalTensor(TORCH_DTYPE[dtype], shape, [(segment.box, view(segment)) for segment in segments])
        for name, (dtype, shape, segments) in weights.items()
    }


def is_tensor(value: object) -> bool:
    """Whether a value is stored as shards. Sparse and quantized tensors have no boxes, and are plain values."""
    if type(value) is DTensor:
        return value.layout is torch.strided
    if isinstance(value, torch.Tensor):
        return isinstance(value, TorchShardedTensor) or (value.layout is torch.strided and not value.is_quantized)
    return isinstance(value, ShardedTensor | LocalTensor)


def memory(tensor: torch.Tensor, key: str) -> torch.Tensor:
    """The tensor, outside autograd, once it is known to be plain memory."""
    if type(tensor) is not torch.Tensor:
        if torch.nn.parameter.is_lazy(tensor):
            raise CheckpointError(f"{key!r} belongs to a lazy module that has not run yet. Run one forward pass first.")
        if compat.has_own_storage_format(tensor):
            raise CheckpointError(f"{key!r} is a {type(tensor).__name__}, whose memory ckpt cannot read. Convert it.")
    if tensor.is_meta:
        raise CheckpointError(f"{key!r} is on the meta device and has no memory. Call to_empty(device=...) first.")
    if tensor.dtype not in DTYPE_NAME or tensor.is_nested:
        raise CheckpointError(f"{key!r} is nested or has the unknown dtype {tensor.dtype}. Convert it.")
    return tensor.detach() if tensor.requires_grad else tensor
