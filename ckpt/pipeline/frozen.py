"""Tells which shards are parameters that no optimizer will change."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ckpt.core import torch_private
from ckpt.core.shard import ShardedTensor
from ckpt.state.tree import is_container, items_of


def frozen_keys(state: object, shards: Sequence[ShardedTensor]) -> set[str]:
    """A guess, by the memory that the shards lie in. They must still be on the live state."""
    frozen = {_memory(parameter) for parameter in _parameters(state) if not parameter.requires_grad}
    return {shard.key for shard in shards if frozen and shard.data is not None and _memory(shard.data) in frozen}


def _parameters(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, nn.Parameter):
        yield value
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif is_container(value):
        for _, item in items_of(value):
            yield from _parameters(item)


def _memory(tensor: torch.Tensor) -> int | None:
    local = torch_private.local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
    try:
        return local.untyped_storage().data_ptr()
    except RuntimeError:  # Sparse tensors and some subclasses have no memory of their own.
        return None
