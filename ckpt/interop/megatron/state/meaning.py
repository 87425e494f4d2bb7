"""The settings that give a Megatron model's weights another meaning without giving them another shape."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpt.core.errors import CheckpointError

MEANING = "_settings"
"""Where they are stored, beside the weights."""
SWITCHES = ("layernorm_zero_centered_gamma", "rotary_interleaved", "attention_output_gate")
_SIZES = ("num_attention_heads", "num_query_groups", "kv_channels")


def meaning_of(model: object) -> dict[str, Any]:
    config = getattr(model, "config", None)
    return {name: getattr(config, name) for name in (*_SIZES, *SWITCHES) if hasattr(config, name)}


def check_meaning(first: Mapping[str, Any], second: Mapping[str, Any], first_is: str, second_is: str) -> None:
    for name in first:
        if second.get(name, first[name]) != first[name]:
            raise CheckpointError(
                f"The {first_is} has {name}={first[name]} and the {second_is} has {name}={second[name]}, so the same "
                "weights would mean something else. Make the two agree."
            )
