"""Fully parallel, verified and atomic checkpoints for distributed PyTorch training."""

import importlib
from typing import TYPE_CHECKING

from ckpt.core.errors import CheckpointError, CheckpointWarning, CorruptCheckpointError, Preempted

if TYPE_CHECKING:
    from ckpt.api import async_save, load, read, save
    from ckpt.core.context import release
    from ckpt.core.shard import ShardedTensor
    from ckpt.core.values import register_codec
    from ckpt.manager.manager import CheckpointManager, FSDPCheckpointManager
    from ckpt.manager.sampler import ElasticSampler
    from ckpt.pipeline.event import Event
    from ckpt.pipeline.matching import LoadReport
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
    "PerRank",
    "Preempted",
    "ShardedTensor",
    "async_save",
    "load",
    "read",
    "register_codec",
    "release",
    "save",
]

# Imported on first use, so that looking at a manifest does not cost an import of torch.
_HOMES = {
    "api": ("async_save", "load", "read", "save"),
    "core.context": ("release",),
    "core.shard": ("ShardedTensor",),
    "core.values": ("register_codec",),
    "manager.manager": ("CheckpointManager", "FSDPCheckpointManager"),
    "manager.sampler": ("ElasticSampler",),
    "pipeline.event": ("Event",),
    "pipeline.matching": ("LoadReport",),
    "state.tree": ("PerRank",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"ckpt.{home}"), name)
                return globals()[name]
        if name in ("storage", "strategies"):
            return importlib.import_module(f"ckpt.{name}")
        raise AttributeError(f"module 'ckpt' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
