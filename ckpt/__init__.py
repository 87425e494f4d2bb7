"""Fully parallel, verified and atomic checkpoints for distributed PyTorch training."""

from typing import TYPE_CHECKING

# Thread pools cannot be imported once Python is exiting, as when an `atexit` handler saves, so they are imported now.
from ckpt import storage, strategies  # noqa: F401
from ckpt.core.compat import threads as _threads  # noqa: F401
from ckpt.core.errors import CheckpointError, CheckpointWarning, CorruptCheckpointError, Preempted, Superseded
from ckpt.core.extras import lazy_names

if TYPE_CHECKING:
    from ckpt.api import async_save, load, read, save
    from ckpt.core.shard import ShardedTensor
    from ckpt.core.values import register_codec
    from ckpt.distributed.context import release
    from ckpt.interop.verl.fsdp import FSDPCheckpointManager
    from ckpt.interop.weights.follower import WeightFollower
    from ckpt.interop.weights.publisher import WeightPublisher
    from ckpt.manager.manager import CheckpointManager
    from ckpt.manager.run import Run
    from ckpt.manager.tiers.local_tier import LocalTier
    from ckpt.pipeline.event import Event
    from ckpt.pipeline.matching import LoadReport
    from ckpt.state.handler import register_handler
    from ckpt.state.sampler import ElasticSampler
    from ckpt.state.trainable import Trainable
    from ckpt.state.tree import PerRank

__all__ = [
    "CheckpointError",
    "CheckpointManager",
    "CheckpointWarning",
    "CorruptCheckpointError",
    "ElasticSampler",
    "Event",
    "FSDPCheckpointManager",
    "LoadReport",
    "LocalTier",
    "PerRank",
    "Preempted",
    "Run",
    "ShardedTensor",
    "Superseded",
    "Trainable",
    "WeightFollower",
    "WeightPublisher",
    "async_save",
    "load",
    "read",
    "register_codec",
    "register_handler",
    "release",
    "save",
]

if not TYPE_CHECKING:
    # Imported on first use, so that looking at a manifest does not cost an import of torch.
    __getattr__ = lazy_names(
        __name__,
        {
            "ckpt.api": "async_save load read save",
            "ckpt.core.shard": "ShardedTensor",
            "ckpt.core.values": "register_codec",
            "ckpt.distributed.context": "release",
            "ckpt.interop.verl.fsdp": "FSDPCheckpointManager",
            "ckpt.interop.weights.follower": "WeightFollower",
            "ckpt.interop.weights.publisher": "WeightPublisher",
            "ckpt.manager.manager": "CheckpointManager",
            "ckpt.manager.run": "Run",
            "ckpt.manager.tiers.local_tier": "LocalTier",
            "ckpt.pipeline.event": "Event",
            "ckpt.pipeline.matching": "LoadReport",
            "ckpt.state.handler": "register_handler",
            "ckpt.state.sampler": "ElasticSampler",
            "ckpt.state.trainable": "Trainable",
            "ckpt.state.tree": "PerRank",
        },
    )

    def __dir__() -> list[str]:
        return __all__
