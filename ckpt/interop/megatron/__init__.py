"""Megatron: its objects in a state, its `sharded_strategy=` argument, and weights to and from Hugging Face's names."""

from typing import TYPE_CHECKING

from ckpt.core.extras import lazy_names

if TYPE_CHECKING:
    from ckpt.interop.megatron.loader import load_state_dict_to_megatron_qwen2, load_weights
    from ckpt.interop.megatron.state.leaves import plain_state_dict
    from ckpt.interop.megatron.strategies import LoadStrategy, SaveStrategy
    from ckpt.interop.weights import stream_weights

__all__ = [
    "LoadStrategy",
    "SaveStrategy",
    "load_state_dict_to_megatron_qwen2",
    "load_weights",
    "plain_state_dict",
    "stream_weights",
]

if not TYPE_CHECKING:
    __getattr__ = lazy_names(
        __name__,
        {
            "ckpt.interop.megatron.loader": "load_state_dict_to_megatron_qwen2 load_weights",
            "ckpt.interop.megatron.state.leaves": "plain_state_dict",
            "ckpt.interop.megatron.strategies": "LoadStrategy SaveStrategy",
            "ckpt.interop.weights": "stream_weights",
        },
    )
