"""What ranks would report to the planners, without starting any."""

import torch

import ckpt
from ckpt.strategies.base import describe_shards


def described(key, shape, box, replica_id=0):
    """A float32 shard without memory."""
    return ckpt.ShardedTensor(key, None, torch.float32, shape, box, replica_id)


def reports_of(shards_by_rank):
    return [describe_shards(shards).packed() for shards in shards_by_rank]
