"""Gets a trainer's current weights, or a checkpoint's, into a running vLLM. Importing this does not import vLLM."""

from ckpt.interop.vllm.manager import FSDPVLLMShardingManager
from ckpt.interop.vllm.server import update_async_llm, update_server
from ckpt.interop.vllm.source import weight_source
from ckpt.interop.vllm.sync import sync_model_weights
from ckpt.interop.weights import stream_weights

__all__ = [
    "FSDPVLLMShardingManager",
    "stream_weights",
    "sync_model_weights",
    "update_async_llm",
    "update_server",
    "weight_source",
]
