"""How shards reach storage and come back: the strategy interfaces, the wrappers, the commit and the formats."""

from typing import TYPE_CHECKING

from ckpt.core.extras import lazy_names

if TYPE_CHECKING:
    from ckpt.core.manifest import StoredFile
    from ckpt.core.shard import is_main_replica
    from ckpt.strategies.base import Destination, LoadShardedStrategy, SaveShardedStrategy
    from ckpt.strategies.checkpoint import Checkpoint
    from ckpt.strategies.commit import CommittingSaveStrategy
    from ckpt.strategies.fully_parallel import FullyParallelLoadStrategyWrapper, FullyParallelSaveStrategyWrapper
    from ckpt.strategies.registry import CheckpointLoadStrategy, register_backend
    from ckpt.strategies.safetensors.save import SafetensorsSaveStrategy
    from ckpt.strategies.zarr.save import ZarrSaveStrategy

__all__ = [
    "Checkpoint",
    "CheckpointLoadStrategy",
    "CommittingSaveStrategy",
    "Destination",
    "FullyParallelLoadStrategyWrapper",
    "FullyParallelSaveStrategyWrapper",
    "LoadShardedStrategy",
    "SafetensorsSaveStrategy",
    "SaveShardedStrategy",
    "StoredFile",
    "ZarrSaveStrategy",
    "is_main_replica",
    "register_backend",
]

if not TYPE_CHECKING:
    __getattr__ = lazy_names(
        __name__,
        {
            "ckpt.core.manifest": "StoredFile",
            "ckpt.core.shard": "is_main_replica",
            "ckpt.strategies.base": "Destination LoadShardedStrategy SaveShardedStrategy",
            "ckpt.strategies.checkpoint": "Checkpoint",
            "ckpt.strategies.commit": "CommittingSaveStrategy",
            "ckpt.strategies.fully_parallel": "FullyParallelLoadStrategyWrapper FullyParallelSaveStrategyWrapper",
            "ckpt.strategies.registry": "CheckpointLoadStrategy register_backend",
            "ckpt.strategies.safetensors.save": "SafetensorsSaveStrategy",
            "ckpt.strategies.zarr.save": "ZarrSaveStrategy",
        },
    )
