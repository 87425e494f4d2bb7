"""Strategies as a user would write them, and a tap on what ranks send each other."""

import contextlib
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist

from ckpt.strategies import LoadShardedStrategy, SaveShardedStrategy, is_main_replica


class RecordingSave(SaveShardedStrategy):
    """Writes nothing, and remembers the `replica_id` it saw for each stored key."""

    def __init__(self):
        super().__init__("recording", 1)
        self.replica_ids = {}

    def save(self, sharded_state_dict, checkpoint_dir):
        self.checkpoint_dir = checkpoint_dir
        self.replica_ids = {shard.key: shard.replica_id for shard in sharded_state_dict.values()}

    @property
    def keys(self):
        return {key for key, replica_id in self.replica_ids.items() if is_main_replica(replica_id)}


class RecordingLoad(LoadShardedStrategy):
    """Fills each shard it is asked for with the global rank of the reader, and remembers the keys."""

    def __init__(self):
        super().__init__()
        self.keys = set()
        self.checks = []

    def load(self, sharded_state_dict, checkpoint_dir):
        self.keys |= {shard.key for shard in sharded_state_dict.values()}
        for shard in sharded_state_dict.values():
            shard.init_data("cpu")
        # New tensors, so that only a wrapper that exchanges what is returned can pass.
        return {name: torch.full_like(shard.data, dist.get_rank()) for name, shard in sharded_state_dict.items()}

    def load_tensors_metadata(self, checkpoint_dir):
        return {"asked about": checkpoint_dir}

    def check_backend_compatibility(self, loaded_backend):
        self.checks.append(loaded_backend)

    def check_version_compatibility(self, loaded_version):
        self.checks.append(loaded_version)


@dataclass
class Traffic:
    broadcasts: list
    sent: list
    received: list
    peers: set


def on_hosts_of(size):
    """Make the ranks take each `size` of them for a host of their own."""
    return mock.patch("socket.gethostname", return_value=f"node{dist.get_rank() // size}")


@contextlib.contextmanager
def tapping():
    """Record the size in bytes of each tensor that this rank broadcasts, sends or receives, and its peers."""
    traffic = Traffic([], [], [], set())

    def tap(method, sizes):
        original = getattr(dist.ProcessGroupGloo, method)

        def tapped(group, tensors, *args, **kwargs):
            sizes.append(sum(tensor.nbytes for tensor in tensors))
            if method != "broadcast":
                traffic.peers.add(args[0])
            return original(group, tensors, *args, **kwargs)

        return mock.patch.object(dist.ProcessGroupGloo, method, tapped)

    with tap("broadcast", traffic.broadcasts), tap("send", traffic.sent), tap("recv", traffic.received):
        yield traffic
