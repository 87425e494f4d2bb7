"""Megatron's tracker of random streams, and the parallel layout to which those streams belong."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from ckpt.core.errors import CheckpointError
from ckpt.interop.megatron.state.classes import is_a
from ckpt.state.handler import Restore
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.tree import PerRank

_RANDOM = "megatron.core.tensor_parallel.random"
_NAMES = {
    "cpu": "torch_rng_state",
    "numpy": "np_rng_state",
    "random": "random_rng_state",
    "cuda": "cuda_rng_state",
    "megatron": "rng_tracker_states",
}


class TrackerHandler:
    """Handles a tracker that is in the state itself."""

    def matches(self, obj: Any, context: StateContext) -> bool:
        return is_a(obj, "CudaRNGStatesTracker", "TECudaRNGStatesTracker")

    def export(self, obj: Any, context: StateContext) -> PerRank[dict[str, Any]]:
        return PerRank({"megatron": get_streams(obj), "layout": layout()})

    def prepare(self, obj: Any, context: LoadContext) -> Restore | None:
        if not context.has_value():
            context.report_missing()
        elif _same_layout(state := context.value_of(), context):
            return lambda: set_streams(obj, state["megatron"])
        return None


class GlobalStreams:
    """Adds the global tracker's streams to the random state as "megatron", and the rank's place as "layout"."""

    def get(self) -> dict[str, Any]:
        # Asking Megatron for its tracker would make one, and so fix its kind.
        tracker = getattr(sys.modules.get(_RANDOM), "_CUDA_RNG_STATE_TRACKER", None)
        state = {"megatron": tracker and get_streams(tracker), "layout": layout()}
        return {name: item for name, item in state.items() if item}

    def set(self, state: dict[str, Any]) -> None:
        if "megatron" in state:
            set_streams(sys.modules[_RANDOM].get_cuda_rng_tracker(), state["megatron"])

    def objects_to(self, state: dict[str, Any], context: LoadContext) -> bool:
        return layout() is not None and not _same_layout(state, context)


def _same_layout(state: dict[str, Any], context: LoadContext) -> bool:
    """Whether saved streams fit this job. Some must be equal within a group, which only Megatron's seeding ensures."""
    if not (same := context.same_ranks and state.get("layout") == layout()):
        context.warn(
            "The checkpoint was saved in another parallel layout, so the random streams cannot go on. "
            "They stay as this job seeded them."
        )
    return same


def from_megatron(read: Callable[[str], Any], shape: str) -> dict[str, Any]:
    """This rank's random state from Megatron-LM's `rng_state`, whose shards make up this shape, as in "2.4".

    They are by pipeline and tensor-parallel rank, and in newer releases by data-parallel rank too. Each is a list, of
    one state or of one for each data-parallel rank. A state that does not fit this job has no layout.
    """
    groups = sys.modules["megatron.core.parallel_state"]
    if layout() is None:
        raise CheckpointError("Megatron's groups do not exist. Call parallel_state.initialize_model_parallel().")
    replicas = groups.get_data_parallel_group(with_context_parallel=True)
    own = [groups.get_pipeline_model_parallel_group(), groups.get_tensor_model_parallel_group(), replicas]
    own = own[: shape.count(".") + 1]
    if shape != ".".join(str(group.size()) for group in own):
        return {}
    states = read(f"rng_state/shard_{'.'.join(str(group.rank()) for group in own)}_{shape}")
    if len(states) not in (1, groups.get_data_parallel_world_size()):
        return {}
    state = states[groups.get_data_parallel_rank() % len(states)]
    return {ours: state[theirs] for ours, theirs in _NAMES.items()} | {"layout": layout()}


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


def has_stages() -> bool:
    groups = sys.modules["megatron.core.parallel_state"]
    return layout() is not None and bool(groups.get_pipeline_model_parallel_world_size() > 1)
