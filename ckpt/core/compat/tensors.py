"""The insides of tensors, DTensors and modules."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Shard

from ckpt.core.compat import gone, optional_class, private

TorchShardedTensor = optional_class("torch.distributed._shard.sharded_tensor:ShardedTensor")
StridedShard = optional_class("torch.distributed.tensor.placement_types:_StridedShard")
HAS_TWO_STRIDED_RULES = issubclass(StridedShard, Shard)
"""True before torch 2.10, where FSDP2 cuts an uneven strided shard in one way and `distribute_tensor` in another."""

WRAPPER_ATTRIBUTES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_trainable_module"})
"""Where torch.compile, activation checkpointing, FSDP1 and `ckpt.Trainable` keep the module that they wrap."""


def without_wrappers(name: str) -> str:
    """The name without the attributes in which torch's wrappers, but for the data-parallel ones, keep a module."""
    if "_mod" not in name:
        return name
    return ".".join(part for part in name.split(".") if part not in WRAPPER_ATTRIBUTES)


Signature = tuple[int, "weakref.ref[Any]", tuple[Any, ...], Any, torch.Size]
"""Equal for DTensors that are laid out alike: the mesh's id, the mesh, the placements, their order, and the shape."""


def local_part(tensor: DTensor) -> tuple[torch.Tensor, Signature]:
    """The local tensor, and a signature that does not keep the mesh alive.

    `to_local()` and the public properties cost more than copying a small tensor, and so would `private` here.
    """
    try:
        spec: Any = tensor._spec
        mesh, order = spec.mesh, getattr(spec, "shard_order", None)  # New in torch 2.10.
        return tensor._local_tensor, (id(mesh), weakref.ref(mesh), spec.placements, order, spec.tensor_meta.shape)
    except AttributeError as error:
        raise gone("A DTensor", error) from error


def local_tensor(tensor: DTensor) -> torch.Tensor:
    try:
        return tensor._local_tensor
    except AttributeError as error:
        raise gone("A DTensor", error) from error


def split_factor(placement: object) -> int | None:
    """The number of groups in a strided shard, 1 for a plain shard, and None for a placement of any other rule."""
    if isinstance(placement, StridedShard):
        return int(placement.split_factor)
    return 1 if isinstance(placement, Shard) and not hasattr(placement, "split_factor") else None


def is_mesh_order(order: Any) -> bool:
    """Whether the order in a signature cuts each dimension in the order of the mesh."""
    return all(list(mesh_dims) == sorted(mesh_dims) for _, mesh_dims in order or ())


def foreach_copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], non_blocking: bool) -> None:
    """Raises NotImplementedError if torch cannot copy these tensors in one call."""
    if not hasattr(torch, "_foreach_copy_"):
        raise NotImplementedError
    if targets:
        torch._foreach_copy_(list(targets), list(sources), non_blocking)


@private("overlap=True")
def versions(tensors: Iterable[torch.Tensor]) -> list[int]:
    """How often each has been changed in place."""
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


@private("overlap=True")
def own_tensors(module: torch.nn.Module) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """`parameters(recurse=False)` and `buffers(recurse=False)`, at a tenth of the cost."""
    parameters: list[torch.Tensor] = [parameter for parameter in module._parameters.values() if parameter is not None]
    return parameters, [buffer for buffer in module._buffers.values() if buffer is not None]


def parameters_by_name(module: torch.nn.Module) -> dict[str, Any]:
    """A module's own parameters, some of which may be None. `named_parameters` costs several times as much."""
    try:
        return module._parameters
    except AttributeError as error:
        raise gone("A module", error) from error


def has_own_storage_format(tensor: torch.Tensor) -> bool:
    """Whether this is a subclass that intercepts operations, so that its memory need not be its values."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def inner_tensors(tensor: Any) -> tuple[dict[str, torch.Tensor], Any]:
    """The tensors that a subclass is made of, by name, and what else it needs to be made again."""
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def is_placeholder(tensor: torch.Tensor) -> bool:
    """Whether this empty tensor stands for a parameter that DeepSpeed's ZeRO-3 or FSDP1 keeps elsewhere."""
    return bool(getattr(tensor, "ds_numel", 0) or getattr(tensor, "_fsdp_flattened", False))


@private("A module")
def unsaved_buffers(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """A module's own buffers that are not persistent."""
    names = module._non_persistent_buffers_set
    return [(name, item) for name, item in module._buffers.items() if name in names and item is not None]


@private("A module")
def resizes_on_load(module: torch.nn.Module) -> bool:
    """Whether a module has a say in how it is loaded, as an observer does that takes buffers of any size."""
    loading = type(module)._load_from_state_dict
    is_usual = loading.__module__.startswith("torch.nn.")  # The norm layers' own only reads older versions.
    return not is_usual or bool(module._load_state_dict_pre_hooks)


@private("A quantized tensor")
def quantized(scheme: str, *arguments: Any) -> torch.Tensor:
    """A tensor that is quantized "per_tensor" or "per_channel", from its codes and its parameters."""
    tensor: torch.Tensor = getattr(torch, f"_make_{scheme}_quantized_tensor")(*arguments)
    return tensor
