"""How shards reach storage and come back: strategies, the planners, the exchange and the backends."""

from ckpt.core.shard import is_main_replica
from ckpt.strategies.backends import CheckpointLoadStrategy
from ckpt.strategies.base import LoadShardedStrategy, SaveShardedStrategy
from ckpt.strategies.fully_parallel import FullyParallelLoadStrategyWrapper, FullyParallelSaveStrategyWrapper
from ckpt.strategies.safetensors.save import SafetensorsSaveStrategy

__all__ = [
    "CheckpointLoadStrategy",
    "FullyParallelLoadStrategyWrapper",
    "FullyParallelSaveStrategyWrapper",
    "LoadShardedStrategy",
    "SafetensorsSaveStrategy",
    "SaveShardedStrategy",
    "is_main_replica",
]
