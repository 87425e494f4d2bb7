"""Moves a sharded model's parameters between the host and the device. FSDP1 has no public call for that."""

from __future__ import annotations

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel


@torch.no_grad()
def move_parameters(model: nn.Module, device: str) -> None:
    """Parameters that FSDP1's own `cpu_offload` looks after stay where they are."""
    wrappers = FullyShardedDataParallel.fsdp_modules(model)
    if not wrappers:
        model.to(device)
    for handle in (wrapper._handle for wrapper in wrappers):
        if handle is not None and not handle._offload_params:
            handle.flat_param_to(torch.device(device))
            handle.flat_param._local_shard = handle.flat_param.data
