"""What verl and EasyR1 call, with their signatures. Importing this imports neither."""

from typing import TYPE_CHECKING

from ckpt.core.extras import lazy_names

if TYPE_CHECKING:
    from ckpt.interop.verl.fsdp import FSDPCheckpointManager
    from ckpt.interop.verl.megatron import MegatronCheckpointManager
    from ckpt.interop.vllm import FSDPVLLMShardingManager

__all__ = ["FSDPCheckpointManager", "FSDPVLLMShardingManager", "MegatronCheckpointManager"]

if not TYPE_CHECKING:
    __getattr__ = lazy_names(
        __name__,
        {
            "ckpt.interop.verl.fsdp": "FSDPCheckpointManager",
            "ckpt.interop.verl.megatron": "MegatronCheckpointManager",
            "ckpt.interop.vllm": "FSDPVLLMShardingManager",
        },
    )
