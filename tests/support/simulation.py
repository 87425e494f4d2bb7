"""What ranks would report to the planners, without starting any."""

import torch

import ckpt
from ckpt.strategies.inventory import Inventory


def described(key, shape, box, replica_id=0):
    """A float32 shard without memory."""
    return ckpt.ShardedTensor(key, None, torch.float32, shape, box, replica_id)


def reports_of(shards_by_rank):
    return [Inventory.of_shards(shards).report() for shards in shards_by_rank]
