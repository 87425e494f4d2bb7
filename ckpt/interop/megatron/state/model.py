"""The chunks of a Megatron model that a rank holds, stored under the keys of their sharded state dicts."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, cast

from torch import nn

from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Path
from ckpt.interop.megatron.state.classes import PARALLEL_LAYERS, chunks_in, is_a, is_leaf, wrappers_of
from ckpt.interop.megatron.state.leaves import export_leaf, is_blank_extra_state, plain_state_dict, prepare_leaf
from ckpt.interop.megatron.state.masters import Masters
from ckpt.interop.megatron.state.meaning import MEANING, check_meaning, meaning_of
from ckpt.state.handler import Restore
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.tree import Placed

_KEY_SETTINGS = ("singleton_local_shards", "non_homogeneous_layers")


class ModelHandler:
    def matches(self, obj: Any, context: StateContext) -> bool:
        return context.shared(MegatronModels).of(obj) is not None

    def before_walk(self, context: StateContext) -> None:
        if context.is_trial:  # It reads no values, and must change none.
            return
        models = context.shared(MegatronModels).by_path.values()
        finish_gathering([chunk for model in models for chunk in model.chunks], context.barrier)

    def export(self, obj: Any, context: StateContext) -> Placed:
        return cast(Chunks, context.shared(MegatronModels).of(obj)).export(context.path)

    def prepare(self, obj: Any, context: LoadContext) -> Restore:
        return cast(Chunks, context.shared(MegatronModels).of(obj)).prepare(context, context.shared(Masters.of_state))


class MegatronModels:
    """The Megatron models of one state, in whose keys its optimizers' state is stored too."""

    def __init__(self, context: StateContext) -> None:
        self._context = context
        self._known: dict[int, tuple[object, Chunks | None]] = {}

    def of(self, obj: object) -> Chunks | None:
        if not isinstance(obj, nn.Module | list | tuple):
            return None
        if id(obj) not in self._known:  # Telling takes a walk over all its modules.
            self._known[id(obj)] = obj, Chunks(chunks) if (chunks := chunks_in(obj)) else None
        return self._known[id(obj)][1]

    @cached_property
    def by_path(self) -> dict[Path, Chunks]:
        found = self._context.leaves(stop=lambda value, _: self.of(value))
        return {path: model for path, _, value in found if (model := self.of(value))}


class Chunks:
    """The chunks that a rank holds of one model."""

    def __init__(self, chunks: Sequence[nn.Module]) -> None:
        self.chunks = chunks
        self._states: list[dict[str, Any]] | None = None

    def states(self, context: LoadContext | None = None) -> list[dict[str, Any]]:
        """Each chunk's sharded state dict, with the keys that the checkpoint being loaded has."""
        if self._states is None:
            saved: dict[str, Any] = {}
            if context is not None and "content_metadata" in context.saved.manifest.values:
                saved = context.peek("content_metadata") or {}
            settings = {name: saved[name] for name in _KEY_SETTINGS if name in saved}
            self._states = [_sharded_state(wrappers_of(chunk)[-1], dict(settings)) for chunk in self.chunks]
        return self._states

    def export(self, path: Path) -> Placed:
        leaves = (leaf for state in self.states() for leaf in state.values() if not is_blank_extra_state(leaf))
        items = [item for leaf in leaves for item in export_leaf(leaf, path)]
        if meaning := meaning_of(wrappers_of(self.chunks[0])[-1]):
            items.append(((*path, MEANING), meaning))
        return Placed(items)

    def prepare(self, context: LoadContext, masters: Masters) -> Restore:
        loads = []
        if (at := context.child(MEANING)).has_value():
            check_meaning(at.value_of(), meaning_of(wrappers_of(self.chunks[0])[-1]), "checkpoint", "model")
        for state in self.states(context):
            restorers = {name: prepare_leaf(leaf, context, context.path) for name, leaf in state.items()}
            loads.append({name: (state[name], restore) for name, restore in restorers.items() if restore})
        # A leaf may be a view or a copy of its parameter, so if all are loaded, every parameter counts.
        leaves = {id(leaf.data) for load in loads for leaf, _ in load.values()}
        named = (item for chunk in self.chunks for item in chunk.named_parameters())
        parameters = [(name, parameter) for name, parameter in named if context.is_selected or id(parameter) in leaves]
        for name, parameter in parameters:
            masters.check(name, parameter, context)

        def restore() -> None:
            for chunk, load in zip(self.chunks, loads, strict=True):
                for _, complete in load.values():
                    complete()
                # The tensors are already filled. This is for hooks, extra state, and entries that are computed copies.
                loaded = {name: plain_state_dict(leaf) for name, (leaf, _) in load.items()}
                wrappers_of(chunk)[-1].load_state_dict(loaded, strict=False)
            for _, parameter in parameters:
                masters.follow(parameter)

        return restore


def finish_gathering(chunks: Sequence[nn.Module], barrier: Callable[[str], None]) -> None:
    """Fetch the other ranks' share of the last step, which `overlap_param_gather` leaves to the next forward pass."""
    wrappers = [wrapper for chunk in chunks for wrapper in wrappers_of(chunk) if is_a(wrapper, "_BaseDataParallel")]
    if any(getattr(getattr(ddp, "ddp_config", None), "use_megatron_fsdp", False) for ddp in wrappers):
        raise CheckpointError("Megatron-FSDP is not supported. Use Megatron's DDP with the DistributedOptimizer.")
    if lagging := [ddp for ddp in wrappers if getattr(getattr(ddp, "ddp_config", None), "overlap_param_gather", False)]:
        barrier("gathering parameters")  # A collective cannot say which rank is missing.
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
