"""Megatron: its `sharded_strategy=` argument, and weights to and from Hugging Face's names."""

from typing import TYPE_CHECKING

from ckpt.interop.megatron.loader import load_state_dict_to_megatron_qwen2
from ckpt.state.megatron.leaves import plain_state_dict

if TYPE_CHECKING:
    from ckpt.interop.megatron.strategies import LoadStrategy, SaveStrategy
    from ckpt.interop.weights import stream_weights

__all__ = ["LoadStrategy", "SaveStrategy", "load_state_dict_to_megatron_qwen2", "plain_state_dict", "stream_weights"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # The strategies subclass Megatron's, and an export must work without it. The stream imports this package.
        if name in ("LoadStrategy", "SaveStrategy"):
            from ckpt.interop.megatron import strategies as home
        elif name == "stream_weights":
            from ckpt.interop import weights as home
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(home, name)
