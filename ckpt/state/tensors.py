"""Every kind of tensor as boxes of a global one, on its own local memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate

from ckpt.core.box import Box, Shape
from ckpt.core.compat import tensors as compat
from ckpt.core.compat.tensors import TorchShardedTensor
from ckpt.core.errors import CheckpointError, NoMemoryError
from ckpt.core.memory import DTYPE_NAME, TORCH_DTYPE, is_freed, local_of
from ckpt.core.mesh import Cut, local_layout
from ckpt.core.shard import ShardedTensor
from ckpt.core.weight_map import Segment, WeightMap
from ckpt.planning.metadata import TensorMetadata
from ckpt.planning.save import PLAIN, SHARDED, SMALL

SMALL_BYTES = 64 << 10
"""Up to this size a plain tensor may differ between ranks, as BatchNorm statistics do."""

PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter, DTensor})
"""The types of tensor for which no handler is asked."""
ALL_RANKS = -1
"""The scope of shards whose caller or framework says that they are replicas, wherever they are."""
_UNSHARDED = frozenset({torch.Tensor, torch.nn.Parameter})
_CACHED_LAYOUTS = 4096
_Pieces = list[tuple[Box, tuple[slice, ...] | None]]


@dataclass(slots=True)
class LocalTensor:
    """What this rank holds of one global tensor."""

    dtype: torch.dtype
    shape: Shape
    pieces: list[tuple[Box, torch.Tensor]]
    """Each box, none of them empty, with its memory."""
    sharded: bool = True
    metadata: TensorMetadata | None = None
    """Its description, if that is shared with the tensors that differ from it in nothing but their memory."""
    scope: int | None = ALL_RANKS
    """The ranks among which equal boxes are declared replicas: the lowest of a mesh or group, all, or None."""

    def describe(self) -> TensorMetadata:
        if self.metadata is not None:
            return self.metadata
        kind = SHARDED if self.sharded else SMALL if self.is_small else PLAIN
        return TensorMetadata(DTYPE_NAME[self.dtype], self.shape, tuple([(box, True) for box, _ in self.pieces]), kind)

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


class _Layout(NamedTuple):
    """Where this rank's part of a DTensor lies. It depends only on the signature and the dtype, so it is cached."""

    metadata: TensorMetadata
    local_shape: Shape | None
    """The shape that the local tensor must have, or None on a rank outside the mesh."""
    pieces: _Pieces
    """Each global box, with its place in the local tensor unless it is all of it."""
    scope: int
    is_in_doubt: bool


class TensorDescriber:
    """Describes the tensors of one state. A layout that an earlier tensor or save has had is only looked up."""

    def __init__(self, modules: Callable[[], Iterable[torch.nn.Module]] = tuple) -> None:
        """`modules` gives those of the state. They are asked for only where a layout depends on who made it."""
        self._modules = modules

    def describe(self, tensor: Any, key: str) -> LocalTensor:
        if type(tensor) not in _UNSHARDED:
            if isinstance(tensor, DTensor):
                return self._describe_dtensor(tensor, key)
            if isinstance(tensor, LocalTensor):
                return tensor
            if isinstance(tensor, TorchShardedTensor):
                shards = tensor.local_shards()
                parts = [(Box(tuple(s.metadata.shard_offsets), tuple(s.tensor.shape)), s.tensor) for s in shards]
                pieces = [(box, memory(data, key)) for box, data in parts if box.numel]
                return LocalTensor(tensor.dtype, tuple(tensor.size()), pieces, scope=None)
        data = memory(tensor, key)
        dtype = data.dtype
        metadata = _plain_layout(data.shape, DTYPE_NAME[dtype], dtype.itemsize)
        pieces = [(metadata.pieces[0][0], data)] if metadata.pieces else []
        if not pieces and compat.is_placeholder(tensor):
            raise NoMemoryError(
                f"{key!r} is an empty placeholder for a parameter that is partitioned elsewhere. Pass the wrapper that "
                "holds its parts, or gather it first."
            )
        return LocalTensor(dtype, metadata.shape, pieces, False, metadata, None)

    def _describe_dtensor(self, tensor: DTensor, key: str) -> LocalTensor:
        local, signature = compat.local_part(tensor)
        local = memory(local, key)
        dtype = local.dtype
        try:
            metadata, local_shape, pieces, scope, is_in_doubt = _dtensor_layout(signature, DTYPE_NAME[dtype])
        except _UnknownPlacementError as error:
            raise CheckpointError(
                f"{key!r} has the placement {error}, of which ckpt cannot tell that a rank holds true "
                "values, or which. Redistribute it to Shard or Replicate first."
            ) from None
        if is_in_doubt and (tensor.device_mesh, tensor.placements, metadata.shape) not in self._made_by_fsdp:
            raise CheckpointError(
                f"{key!r} is an uneven strided shard, which torch {torch.__version__} lays out in one way for FSDP2 "
                "and in another elsewhere. Put the FSDP2 model itself in the state, or use torch 2.10 or later."
            )
        if local.shape != local_shape and local_shape is not None and (pieces or local.numel()):
            raise CheckpointError(
                f"{key!r} has a local tensor of shape {tuple(local.shape)}, but its placements {tensor.placements} "
                f"and shape {metadata.shape} imply {local_shape}. For uneven shards, give from_local a shape and "
                "stride."
            )
        if len(pieces) == 1 and pieces[0][1] is None:
            return LocalTensor(dtype, metadata.shape, [(pieces[0][0], local)], True, metadata, scope)
        views = [(box, local if at is None else local[at]) for box, at in pieces]
        return LocalTensor(dtype, metadata.shape, views, True, metadata, scope)

    @cached_property
    def _made_by_fsdp(self) -> set[object]:
        sharded = {child for module in self._modules() for child in module.modules() if isinstance(child, FSDPModule)}
        parameters = (p for module in sharded for p in module.parameters() if isinstance(p, DTensor))
        return {(p.device_mesh, p.placements, tuple(p.shape)) for p in parameters}


class _UnknownPlacementError(Exception):
    pass


@lru_cache(maxsize=_CACHED_LAYOUTS)
def _plain_layout(size: torch.Size, dtype: str, itemsize: int) -> TensorMetadata:
    box = Box.whole(size)
    kind = SMALL if box.numel * itemsize <= SMALL_BYTES else PLAIN
    return TensorMetadata(dtype, box.shape, ((box, True),) if box.numel else (), kind)


@lru_cache(maxsize=_CACHED_LAYOUTS)
def _dtensor_layout(signature: compat.Signature, dtype: str) -> _Layout:
    """This rank's layout of a DTensor. The main replica comes first along every replicated dimension of the mesh."""
    _, mesh_reference, placements, order, size = signature
    mesh: Any = mesh_reference()
    shape, coordinate, cuts, is_main = tuple(size), mesh.get_coordinate(), [], True
    for mesh_dim, placement in enumerate(placements):
        if isinstance(placement, Replicate):
            is_main = is_main and not (coordinate and coordinate[mesh_dim])
        elif (factor := compat.split_factor(placement)) is None or not compat.is_mesh_order(order):
            raise _UnknownPlacementError(repr(placement))
        elif coordinate is not None:
            cuts.append(Cut(placement.dim, mesh.size(mesh_dim), coordinate[mesh_dim], factor))
    if coordinate is None:
        return _Layout(TensorMetadata(dtype, shape, (), SHARDED), None, [], ALL_RANKS, False)
    local_shape, pieces = local_layout(shape, cuts)
    local = Box.whole(local_shape)
    return _Layout(
        TensorMetadata(dtype, shape, tuple([(box, is_main) for box, _ in pieces]), SHARDED),
        local_shape,
        [(box, None if at == local else at.slices(local)) for box, at in pieces],
        int(mesh.mesh.min()),
        compat.HAS_TWO_STRIDED_RULES and pieces != local_layout(shape, cuts, dealt=True)[1],
    )


def find_ties(tensors: Mapping[str, LocalTensor]) -> dict[str, str]:
    """For each tensor that is the same view of the same memory as an earlier one, that one's key."""
    firsts: dict[int, str] = {}
    by_identity: dict[object, str] = {}
    ties = {}
    for key, local in tensors.items():
        if local.pieces and (first := firsts.setdefault(local.pieces[0][1].data_ptr(), key)) is not key:
            by_identity.setdefault(tensors[first].identity(), first)
            if (other := by_identity.setdefault(local.identity(), key)) is not key:
                ties[key] = other
    return ties


def mapped_views(weights: WeightMap, sources: Mapping[str, torch.Tensor]) -> dict[str, LocalTensor]:
    """What this rank holds of each weight of a map, on the memory of the map's sources."""

    def view(segment: Segment) -> torch.Tensor:
        source = sources[str(segment.source)]
        return segment.as_weight(source[segment.at.slices(Box.whole(source.shape))])

    return {
        name: LocalTensor(TORCH_DTYPE[dtype], shape, [(segment.box, view(segment)) for segment in segments])
        for name, (dtype, shape, segments) in weights.items()
    }


def is_tensor(value: object) -> bool:
    """Whether a value is stored as shards. Sparse and quantized tensors have no boxes, and are plain values."""
    if type(value) is DTensor:
        return compat.local_tensor(value).layout is torch.strided
    if isinstance(value, torch.Tensor):
        is_torchs = type(value) not in _UNSHARDED and isinstance(value, TorchShardedTensor)
        return is_torchs or (value.layout is torch.strided and not value.is_quantized)
    return isinstance(value, ShardedTensor | LocalTensor)


def memory(tensor: torch.Tensor, key: str) -> torch.Tensor:
    """The tensor, outside autograd, once it is known to be plain memory."""
    if type(tensor) not in _UNSHARDED:
        if torch.nn.parameter.is_lazy(tensor):
            raise NoMemoryError(f"{key!r} belongs to a lazy module that has not run yet. Run one forward pass first.")
        if (inner := _only_inner(tensor)) is not None:
            return memory(inner, key)
        if compat.has_own_storage_format(tensor):
            raise CheckpointError(f"{key!r} is a {type(tensor).__name__}, whose memory ckpt cannot read. Convert it.")
    if tensor.is_meta:
        raise NoMemoryError(f"{key!r} is on the meta device and has no memory. Call to_empty(device=...) first.")
    if tensor.dtype not in DTYPE_NAME or tensor.is_nested:
        raise CheckpointError(f"{key!r} is nested or has the unknown dtype {tensor.dtype}. Convert it.")
    if is_freed(tensor):
        raise NoMemoryError(
            f"The storage of {key!r} has been freed, as offloading does. Bring it back before a save or a load."
        )
    return tensor.detach() if tensor.requires_grad else tensor


def has_inner_tensors(value: object) -> bool:
    """Whether this is a subclass, or a DTensor of one, whose values are not simply those of one inner tensor."""
    local = compat.local_tensor(value) if isinstance(value, DTensor) else value
    return type(local) not in _UNSHARDED and _is_wrapper(local) and _only_inner(local) is None


def plain_like(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """`empty_like`, which gives plain memory for a subclass too."""
    local = local_of(tensor)
    if not _is_wrapper(local):
        return torch.empty_like(tensor, dtype=dtype, requires_grad=False)
    return sharded_like(tensor, torch.empty(local.shape, dtype=dtype or local.dtype, device=local.device))


def sharded_like(like: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    """`local`, as this rank's shard of a tensor that is laid out like `like`."""
    if not isinstance(like, DTensor):
        return local
    with torch.no_grad():
        return DTensor.from_local(local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def _is_wrapper(value: object) -> bool:
    is_subclass = isinstance(value, torch.Tensor) and compat.has_own_storage_format(value)
    return is_subclass and hasattr(value, "__tensor_flatten__") and not isinstance(value, DTensor)


def _only_inner(tensor: Any) -> torch.Tensor | None:
    """The tensor that a subclass only wraps, as float8 training's weights do. A number beside it may be a scale."""
    if not _is_wrapper(tensor):
        return None
    inner, context = compat.inner_tensors(tensor)
    if len(inner) != 1 or any(type(leaf) in (int, float, str) for leaf in _items_in(context)):
        return None
    (only,) = inner.values()
    return only if (only.shape, only.dtype) == (tensor.shape, tensor.dtype) else None


def _items_in(context: object) -> Iterable[object]:
    return (
        context.values() if isinstance(context, dict) else context if isinstance(context, list | tuple) else [context]
    )
