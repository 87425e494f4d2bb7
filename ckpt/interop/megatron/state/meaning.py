"""The settings that give a Megatron model's weights another meaning without giving them another shape."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpt.core.errors import CheckpointError

MEANING = "_settings"
"""Where they are stored, beside the weights."""
SWITCHES = ("layernorm_zero_centered_gamma", "rotary_interleaved", "attention_output_gate")
_SIZES = ("num_attention_heads", "num_query_groups", "kv_channels", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim")


def meaning_of(model: object) -> dict[str, Any]:
    config = getattr(model, "config", None)
    return {name: getattr(config, name) for name in (*_SIZES, *SWITCHES) if hasattr(config, name)}


def meaning_in(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The same, from the `args` that Megatron-LM saves. Some of them count only if a switch is on."""
    meaning = {name: arguments[name] for name in (*_SIZES, *SWITCHES) if arguments.get(name) is not None}
    if "apply_layernorm_1p" in arguments:
        meaning["layernorm_zero_centered_gamma"] = arguments["apply_layernorm_1p"]
    if arguments.get("multi_latent_attention"):
        return {name: item for name, item in meaning.items() if name not in ("num_query_groups", "kv_channels")}
    if not arguments.get("group_query_attention", True) and "num_attention_heads" in meaning:
        meaning["num_query_groups"] = meaning["num_attention_heads"]
    return meaning


def check_meaning(first: Mapping[str, Any], second: Mapping[str, Any], first_is: str, second_is: str) -> None:
    for name in first:
        if second.get(name, first[name]) != first[name]:
            raise CheckpointError(
                f"The {first_is} has {name}={first[name]} and the {second_is} has {name}={second[name]}, so the same "
                "weights would mean something else. Make the two agree."
            )
