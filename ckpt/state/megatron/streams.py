"""Megatron's tracker of random streams, and the parallel layout to which those streams belong."""

from __future__ import annotations

import sys
from typing import Any

import torch


def global_tracker() -> Any:
    """The tracker if it is in use. Asking Megatron for it would make one, and so fix its kind."""
    tracker = getattr(sys.modules.get("megatron.core.tensor_parallel.random"), "_CUDA_RNG_STATE_TRACKER", None)
    return tracker if tracker is not None and tracker.get_states() else None


def get_streams(tracker: Any) -> dict[str, torch.Tensor]:
    states = tracker.get_states().items()
    return {name: state.get_state() if isinstance(state, torch.Generator) else state for name, state in states}


def set_streams(tracker: Any, saved: dict[str, torch.Tensor]) -> None:
    states = dict(tracker.get_states())
    for name, state in saved.items():
        if isinstance(states.get(name), torch.Generator):  # A captured graph holds on to it.
            states[name].set_state(state)
        else:
            states[name] = state
    tracker.set_states(states)


def layout() -> list[int] | None:
    """This rank's place among Megatron's groups, if there are any."""
    groups = sys.modules.get("megatron.core.parallel_state")
    if groups is None or not groups.model_parallel_is_initialized():
        return None
    kinds = ("tensor_model_parallel", "pipeline_model_parallel", "context_parallel", "expert_model_parallel")
    return [getattr(groups, f"get_{kind}_{what}")() for kind in kinds for what in ("rank", "world_size")]
