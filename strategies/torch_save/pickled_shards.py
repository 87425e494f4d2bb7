"""Pickled DTensors and torch ShardedTensors as boxes of a global tensor, with no process group or mesh."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from ckpt.core.box import Box, Shape, tiling_fault
from ckpt.core.errors import CheckpointError, CorruptCheckpointError
from ckpt.core.mesh import Cut, local_layout
from ckpt.core.shard import ShardedTensor
from ckpt.strategies.block_reads import BlockRead
from ckpt.strategies.foreign import ForeignCheckpoint
from ckpt.strategies.torch_save.pickles import Allowed, not_allowed, refusal
from ckpt.strategies.torch_save.rebuilt import StandIn, stand_in
from ckpt.strategies.torch_save.stored_tensor import StoredTensor

_CLASSES = {
    "tensor": "DTensor",
    "tensor._api": "DTensor",
    "tensor._dtensor_spec": "DTensorSpec TensorMeta ShardOrderEntry",
    "tensor.placement_types": "Shard _StridedShard Replicate Partial",
    "_tensor.api": "DTensor",  # Where these were before torch 2.5.
    "_tensor.placement_types": "DTensorSpec TensorMeta Shard _StridedShard Replicate Partial",
    "device_mesh": "DeviceMesh",
    "_mesh_layout": "_MeshLayout _FlatLayout",
    "remote_device": "_remote_device",
    "_shard.metadata": "ShardMetadata",
    "_shard.sharded_tensor.api": "ShardedTensor ShardedTensor.ProcessGroupState",
    "_shard.sharded_tensor.shard": "Shard",
    "_shard.sharded_tensor.metadata": "ShardedTensorMetadata TensorProperties MEM_FORMAT_ENCODING",
    "_shard.sharding_spec.api": "EnumerableShardingSpec",
    "_shard.sharding_spec.chunk_sharding_spec": "ChunkShardingSpec",
}


class Wrapper(StandIn):
    """A tensor subclass that has no memory of its own. Its arguments begin with its class, dtype and global shape."""


def stand_ins(where: str, allow_pickle: bool, defer_refusals: bool = False) -> Allowed:
    def nested_class(owner: object, name: str) -> object:
        """Pickle protocol 2 reaches a nested class through `getattr`, and that is all that it may be used for."""
        if name == "ProcessGroupState":
            return _STAND_INS["torch.distributed._shard.sharded_tensor.api", "ShardedTensor.ProcessGroupState"]
        if allow_pickle:
            return getattr(owner, name)
        if defer_refusals:
            return refusal("builtins.getattr")
        raise not_allowed(where, "builtins.getattr")

    return {**_STAND_INS, ("builtins", "getattr"): nested_class}


_STAND_INS: Allowed = {
    **{(f"torch.distributed.{at}", name): stand_in(name) for at, names in _CLASSES.items() for name in names.split()},
    ("torch._utils", "_rebuild_wrapper_subclass"): Wrapper,
}


class Assembled(NamedTuple):
    """A global tensor, and stored pieces that cover it exactly once."""

    dtype: torch.dtype
    shape: Shape
    pieces: dict[Box, StoredTensor]

    @classmethod
    def whole(cls, tensor: StoredTensor) -> Assembled:
        """A tensor that is stored in one piece."""
        return cls(tensor.dtype, tensor.shape, {Box.whole(tensor.shape): tensor} if tensor.nbytes else {})


class AssembledCheckpoint(ForeignCheckpoint):
    """A checkpoint whose tensors lie in the files of `torch.save`."""

    _tensors: dict[str, Assembled]

    def pieces(self, key: str) -> tuple[Box, ...]:
        return tuple(self._tensors[key].pieces)

    def piece_reads(self, key: str, piece: int, shard: ShardedTensor) -> Iterable[BlockRead]:
        box = self.pieces(key)[piece]
        return self._tensors[key].pieces[box].reads(box, shard)


def assemble(parts: Mapping[int, Wrapper], what: str) -> Assembled:
    """Put a global tensor together from each rank's part. A piece that several ranks hold must be the same on all."""
    layouts = {(part.args[0].__name__, part.args[1], tuple(part.args[2])) for part in parts.values()}
    if len(layouts) > 1:
        raise CorruptCheckpointError(f"The ranks disagree on the type or shape of {what}. Are the files of one save?")
    ((kind, dtype, shape),) = layouts
    if kind not in ("DTensor", "ShardedTensor"):
        raise CheckpointError(f"{what} is a {kind}, whose memory ckpt cannot read. Convert it, and save again.")
    pieces: dict[Box, StoredTensor] = {}
    for box, piece in _dtensor_pieces(parts, shape, what) if kind == "DTensor" else _shards(parts, what):
        if piece.dtype != dtype:
            raise CorruptCheckpointError(f"{what} is {dtype}, but has a shard of {piece.dtype}.")
        if box.numel and not pieces.setdefault(box, piece).equals(piece):
            raise CheckpointError(
                f"Ranks that hold the same part {box} of {what} saved different values. They may be experts or "
                "pipeline stages under one name, which the files do not tell apart. Load them with their own trainer."
            )
    if fault := _tiling_fault(tuple(pieces), shape):
        raise CorruptCheckpointError(f"{what} cannot be put together: {fault}. Are the files all of one save?")
    return Assembled(dtype, shape, pieces)


# Most tensors of a model share their layout with others.
_tiling_fault = lru_cache(maxsize=256)(tiling_fault)
_local_layout = lru_cache(maxsize=4096)(local_layout)


def _shards(parts: Mapping[int, Wrapper], what: str) -> list[tuple[Box, StoredTensor]]:
    shards = [shard.fields for part in parts.values() for shard in part.state[0]]
    stored = [(shard["metadata"].fields["shard_offsets"], _plain(shard["tensor"], what)) for shard in shards]
    return [(Box(tuple(offset), tensor.shape), tensor) for offset, tensor in stored]


def _dtensor_pieces(parts: Mapping[int, Wrapper], shape: Shape, what: str) -> list[tuple[Box, StoredTensor]]:
    held = []
    for rank, part in parts.items():
        fields = part.fields
        spec = fields["_spec"].fields
        if (coordinate := spec["mesh"].state["_coordinate_on_dim"]) is not None:
            held.append((rank, _plain(fields["_local_tensor"], what), spec, coordinate))
    # How a mesh pickles its shape changes with torch's version. Its ranks' coordinates say the same.
    mesh_shape = [max(axis) + 1 for axis in zip(*(coordinate for *_, coordinate in held), strict=True)]
    pieces = []
    for rank, local, spec, coordinate in held:
        local_shape, places = _local_layout(shape, cuts := _cuts(spec, mesh_shape, coordinate, what))
        if "shard_order" not in spec and places != _local_layout(shape, cuts, True)[1]:  # From before torch 2.10.
            raise CheckpointError(
                f"{what} is an uneven strided shard, which the torch that saved it lays out in two ways, and the files "
                "do not say in which. Load them with their own trainer, and save the model there with ckpt."
            )
        if local.shape != local_shape and (places or local.nbytes):
            raise CorruptCheckpointError(
                f"{what} has a part of shape {local.shape} on rank {rank}, where its placements imply {local_shape}. "
                "Are the files all of one save?"
            )
        pieces += [(box, local if len(places) == 1 else local.narrow(at)) for box, at in places]
    return pieces


def _cuts(spec: dict[str, Any], mesh_shape: list[int], coordinate: Shape, what: str) -> tuple[Cut, ...]:
    if any(list(entry.args[1]) != sorted(entry.args[1]) for entry in spec.get("shard_order") or ()):
        raise CheckpointError(f"{what} is not sharded in the order of its mesh. Redistribute it, and save again.")
    cuts = []
    for placement, count, chunk in zip(spec["placements"], mesh_shape, coordinate, strict=True):
        kind = type(placement).__name__
        if kind in ("Shard", "_StridedShard"):
            fields = placement.fields
            cuts.append(Cut(fields["dim"], count, chunk, fields.get("split_factor", 1)))
        elif kind != "Replicate":
            raise CheckpointError(
                f"{what} has the placement {kind}, so no rank holds its true values. Redistribute it to Shard or "
                "Replicate, and save again."
            )
    return tuple(cuts)


def _plain(tensor: object, what: str) -> StoredTensor:
    if not isinstance(tensor, StoredTensor):
        raise CheckpointError(f"The shards of {what} are not plain tensors. Convert them, and save again.")
    return tensor
