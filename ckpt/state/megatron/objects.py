"""Chooses the adapters for the Megatron objects of one state, which depend on each other."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from ckpt.core.manifest import Path
from ckpt.core.values import MAX_DEPTH
from ckpt.state.adapters import Adapter
from ckpt.state.megatron.classes import is_a, is_leaf, is_model
from ckpt.state.megatron.leaves import LeafAdapter
from ckpt.state.megatron.masters import Masters
from ckpt.state.megatron.model import ModelAdapter
from ckpt.state.megatron.optimizer import OptimizerAdapter
from ckpt.state.megatron.scheduler import SchedulerAdapter
from ckpt.state.rng import TrackerState
from ckpt.state.tree import is_container, items_of


class MegatronObjects:
    def __init__(self, state: object) -> None:
        self._state = state
        self._masters = Masters(partial(_wrapped_chunks, state))  # No cycle, which would keep the state alive.
        self._models: dict[int, ModelAdapter] = {}

    def adapter(self, value: Any) -> Adapter | None:
        if "megatron.core" not in sys.modules:
            return None
        if is_leaf(value):
            return LeafAdapter(value, self._masters)
        if is_a(value, "OptimizerParamScheduler"):
            return SchedulerAdapter(value)
        if is_a(value, "CudaRNGStatesTracker", "TECudaRNGStatesTracker"):
            return TrackerState(value)
        if model := self._model(value):
            return model
        optimizers = _listed(value)
        if optimizers and all(is_a(item, "MegatronOptimizer") or self._steps_a_model(item) for item in optimizers):
            return OptimizerAdapter(optimizers, lambda: self._models_at, self._masters)
        return None

    @property
    def models(self) -> list[ModelAdapter]:
        return list(self._models_at.values())

    @cached_property
    def _models_at(self) -> dict[Path, ModelAdapter]:
        if "megatron.core" not in sys.modules:
            return {}
        return {path: model for path, value in _walk(self._state, ()) if (model := self._model(value))}

    def _model(self, value: Any) -> ModelAdapter | None:
        chunks = _chunks(value)
        return self._models.setdefault(id(value), ModelAdapter(chunks, self._masters)) if chunks else None

    def _steps_a_model(self, value: object) -> bool:
        if not isinstance(value, torch.optim.Optimizer) or not self.models:
            return False
        own = {id(parameter) for group in value.param_groups for parameter in group["params"]}
        return any(id(p) in own for model in self.models for chunk in model.chunks for p in chunk.parameters())


def _wrapped_chunks(state: object) -> Iterator[nn.Module]:
    for _, value in _walk(state, ()):
        yield from getattr(value, "model_chunks", ()) if is_a(value, "MegatronOptimizer") else _chunks(value)


def _walk(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    yield path, value
    if is_container(value) and len(path) < MAX_DEPTH and not _chunks(value):
        for name, item in items_of(value):
            yield from _walk(item, (*path, name))


def _chunks(value: Any) -> list[nn.Module]:
    """Empty unless it is a Megatron model, or a list of its chunks."""
    chunks = _listed(value)
    return chunks if all(map(is_model, chunks)) else []


def _listed(value: Any) -> list[Any]:
    return list(value) if type(value) in (list, tuple, nn.ModuleList) else [value]
