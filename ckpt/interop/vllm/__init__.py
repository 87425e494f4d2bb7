"""Gets a trainer's current weights, or a checkpoint's, into a running vLLM. Nothing here imports vLLM."""

from ckpt.interop.vllm.manager import FSDPVLLMShardingManager
from ckpt.interop.vllm.sync import sync_model_weights
from ckpt.interop.weights import stream_weights

__all__ = ["FSDPVLLMShardingManager", "stream_weights", "sync_model_weights"]
