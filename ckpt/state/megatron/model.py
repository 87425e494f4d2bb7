"""The chunks of a Megatron model that a rank holds, stored under the keys of their sharded state dicts."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from ckpt.core.agreement import Ranks
from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Path
from ckpt.state.adapters import Adapter, Restore
from ckpt.state.megatron.classes import PARALLEL_LAYERS, is_a, is_leaf, wrappers_of
from ckpt.state.megatron.leaves import export_leaf, is_blank_extra_state, plain_state_dict, prepare_leaf
from ckpt.state.megatron.masters import Masters
from ckpt.state.megatron.meaning import MEANING, check_meaning, meaning_of
from ckpt.state.tree import Placed

if TYPE_CHECKING:
    from ckpt.state.target import Place, Target

_KEY_SETTINGS = ("singleton_local_shards", "non_homogeneous_layers")


class ModelAdapter(Adapter):
    def __init__(self, chunks: Sequence[nn.Module], masters: Masters) -> None:
        self.chunks, self._masters = chunks, masters
        self._states: list[dict[str, Any]] | None = None

    def states(self, target: Target | None = None) -> list[dict[str, Any]]:
        """Each chunk's sharded state dict, with the keys that the checkpoint being loaded has."""
        if self._states is None:
            saved: dict[str, Any] = {}
            if target is not None and "content_metadata" in target.saved.manifest.values:
                saved = target.checkpoint.value("content_metadata") or {}
            settings = {name: saved[name] for name in _KEY_SETTINGS if name in saved}
            self._states = [_sharded_state(wrappers_of(chunk)[-1], dict(settings)) for chunk in self.chunks]
        return self._states

    def export(self, path: Path) -> Placed:
        leaves = (leaf for state in self.states() for leaf in state.values() if not is_blank_extra_state(leaf))
        items = [item for leaf in leaves for item in export_leaf(leaf, path)]
        if meaning := meaning_of(wrappers_of(self.chunks[0])[-1]):
            items.append(((*path, MEANING), meaning))
        return Placed(items)

    def prepare(self, target: Target, place: Place) -> Restore:
        loads = []
        if target.has_value(at := target.child(place, MEANING)):
            check_meaning(target.value_of(at), meaning_of(wrappers_of(self.chunks[0])[-1]), "checkpoint", "model")
        for state in self.states(target):
            restorers = {name: prepare_leaf(leaf, target, place.path, place.chosen) for name, leaf in state.items()}
            loads.append({name: (state[name], restore) for name, restore in restorers.items() if restore})
        # A leaf may be a view or a copy of its parameter, so if all are loaded, every parameter counts.
        leaves = {id(leaf.data) for load in loads for leaf, _ in load.values()}
        named = (item for chunk in self.chunks for item in chunk.named_parameters())
        parameters = [(name, parameter) for name, parameter in named if place.chosen or id(parameter) in leaves]
        for name, parameter in parameters:
            self._masters.check(name, parameter, target)

        def restore() -> None:
            for chunk, load in zip(self.chunks, loads, strict=True):
                for _, complete in load.values():
                    complete()
                # The tensors are already filled. This is for hooks, extra state, and entries that are computed copies.
                loaded = {name: plain_state_dict(leaf) for name, (leaf, _) in load.items()}
                wrappers_of(chunk)[-1].load_state_dict(loaded, strict=False)
            for _, parameter in parameters:
                self._masters.follow(parameter)

        return restore


def finish_gathering(chunks: Sequence[nn.Module], ranks: Ranks) -> None:
    """With `overlap_param_gather`, the other ranks' share of a step only arrives during the next forward pass."""
    wrappers = [wrapper for chunk in chunks for wrapper in wrappers_of(chunk) if is_a(wrapper, "_BaseDataParallel")]
    if any(getattr(getattr(ddp, "ddp_config", None), "use_megatron_fsdp", False) for ddp in wrappers):
        raise CheckpointError("Megatron-FSDP is not supported. Use Megatron's DDP with the DistributedOptimizer.")
    if lagging := [ddp for ddp in wrappers if getattr(getattr(ddp, "ddp_config", None), "overlap_param_gather", False)]:
        ranks.barrier("gathering parameters")  # A collective cannot say which rank is missing.
        for ddp in lagging:
            # Between a backward pass and its step, a gather on record would pass for that of the step's result.
            groups = (*ddp.bucket_groups, *ddp.expert_parallel_bucket_groups)
            dispatched = [group.param_gather_dispatched for group in groups]
            ddp.start_param_sync(force_sync=True)
            for group, before in zip(groups, dispatched, strict=True):
                group.param_gather_dispatched = before


def _sharded_state(module: nn.Module, metadata: dict[str, Any]) -> dict[str, Any]:
    if not hasattr(module, "sharded_state_dict") and any(is_a(child, *PARALLEL_LAYERS) for child in module.modules()):
        raise CheckpointError(
            f"{type(module).__name__} has Megatron's parallel layers but no sharded_state_dict() to say how they are "
            "split. Give it one, or save the weights that ckpt.interop.megatron.stream_weights yields."
        )
    transformer = importlib.import_module("megatron.core.transformer.utils")
    metadata = transformer.ensure_metadata_has_dp_cp_group(metadata)
    state: dict[str, Any] = transformer.sharded_state_dict_default(module, metadata=metadata)
    for name, leaf in state.items():
        if not is_leaf(leaf):
            raise CheckpointError(
                f"{type(module).__name__}.sharded_state_dict() gives a {type(leaf).__name__} for {name!r}, which says "
                "nothing of its place. Make it a ShardedTensor or a ShardedObject there."
            )
    return state
