"""How shards reach storage and come back: strategies, the planners, the exchange and the backends."""

from typing import TYPE_CHECKING

from ckpt.core.manifest import StoredFile
from ckpt.core.shard import is_main_replica
from ckpt.strategies.backends import CheckpointLoadStrategy, register_backend
from ckpt.strategies.base import Destination, LoadShardedStrategy, SaveShardedStrategy
from ckpt.strategies.checkpoint import Checkpoint
from ckpt.strategies.commit import CommittingSaveStrategy
from ckpt.strategies.fully_parallel import FullyParallelLoadStrategyWrapper, FullyParallelSaveStrategyWrapper
from ckpt.strategies.safetensors.save import SafetensorsSaveStrategy

if TYPE_CHECKING:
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


def __getattr__(name: str) -> object:
    """The zarr backend is imported only on use."""
    if name != "ZarrSaveStrategy":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ckpt.strategies.zarr.save import ZarrSaveStrategy

    return ZarrSaveStrategy
