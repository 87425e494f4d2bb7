"""The only module that touches private torch names, so that a torch upgrade is checked in one place."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor as TorchShardedTensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard

__all__ = ["StridedShard", "TorchShardedTensor"]

WRAPPER_ATTRIBUTES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
"""Where torch.compile, activation checkpointing and FSDP1 keep the module that they wrap."""


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def device_types_of(group: dist.ProcessGroup) -> list[str]:
    """The kinds of device whose tensors the group can send."""
    return [device.type for device in group._device_types]


def local_tensor(tensor: DTensor) -> torch.Tensor:
    """`to_local()` without its autograd function, which costs more than copying a small tensor."""
    return tensor._local_tensor


def has_own_storage_format(tensor: torch.Tensor) -> bool:
    """Whether this is a subclass that intercepts operations, so that its memory need not be its values."""
    return type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def quantized_per_tensor(codes: torch.Tensor, scale: float, zero_point: int) -> torch.Tensor:
    return torch._make_per_tensor_quantized_tensor(codes, scale, zero_point)


def quantized_per_channel(codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, axis: int) -> torch.Tensor:
    return torch._make_per_channel_quantized_tensor(codes, scales, zeros, axis)
