"""Tells which shards are parameters that no optimizer will change."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from ckpt.core.memory import storage_address
from ckpt.core.shard import ShardedTensor
from ckpt.state.tree import is_container, items_of


def frozen_keys(state: object, shards: Sequence[ShardedTensor]) -> set[str]:
    """A guess, by the memory that the shards lie in. They must still be on the live state."""
    frozen = {storage_address(parameter) for parameter in _parameters(state) if not parameter.requires_grad} - {0}
    return {
        shard.key for shard in shards if frozen and shard.data is not None and storage_address(shard.data) in frozen
    }


def _parameters(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, nn.Parameter):
        yield value
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif is_container(value):
        for _, item in items_of(value):
            yield from _parameters(item)
