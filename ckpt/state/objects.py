"""Chooses the adapter for each object of a state, and names the parameters for its optimizers."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from ckpt.core.agreement import Ranks
from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Path
from ckpt.core.values import MAX_DEPTH
from ckpt.state.adapters import Adapter, StatefulAdapter
from ckpt.state.megatron.model import finish_gathering
from ckpt.state.megatron.objects import MegatronObjects
from ckpt.state.modules import ModuleAdapter
from ckpt.state.optimizers import OptimizerAdapter
from ckpt.state.parameters import Member
from ckpt.state.schedulers import SchedulerAdapter
from ckpt.state.tree import Branch, is_container, is_plain, is_stateful, items_of, step_into


class Objects:
    def __init__(self, state: object) -> None:
        if not (is_container(state) or is_stateful(state)):
            raise CheckpointError(
                f"state must be a dict, a list or an object with state_dict(), not a {type(state).__name__}. "
                "Pass {'name': value}."
            )
        self._state = state
        self._modules: dict[int, tuple[object, ModuleAdapter]] = {}
        self._megatron = MegatronObjects(state)

    def settle(self, ranks: Ranks) -> None:
        """Finish what the objects have under way between ranks, so that their tensors hold their true values."""
        finish_gathering([chunk for model in self._megatron.models for chunk in model.chunks], ranks)

    def adapter(self, value: Any, path: Path) -> Adapter | None:
        """A list called "model", "optimizer" or "lr_scheduler" is a rank's pipeline stages, and is stored as one."""
        if type(value) is Branch:
            return None
        if isinstance(value, Adapter):
            return value
        if adapter := self._megatron.adapter(value):
            return adapter
        if isinstance(value, torch.nn.Module):
            if id(value) not in self._modules:  # Making one walks the whole model, and its optimizers ask again.
                self._modules[id(value)] = value, ModuleAdapter([value])
            return self._modules[id(value)][1]
        if isinstance(value, torch.optim.Optimizer):
            return OptimizerAdapter([value], self._members_of)
        if isinstance(value, LRScheduler) and path:
            return SchedulerAdapter([value])
        if type(value) in (list, tuple) and value and path:
            if path[-1] == "model" and all(isinstance(item, torch.nn.Module) for item in value):
                stages = ModuleAdapter(value)
                return stages if stages.names_are_distinct() else None
            if path[-1] == "optimizer" and all(isinstance(item, torch.optim.Optimizer) for item in value):
                return OptimizerAdapter(value, self._members_of)
            if path[-1] == "lr_scheduler" and all(isinstance(item, LRScheduler) for item in value):
                return SchedulerAdapter(value)
        return StatefulAdapter(value) if is_stateful(value) else None

    def _members_of(self, parameter: torch.Tensor) -> list[Member]:
        return self._members.get(id(parameter), [])

    @cached_property
    def _members(self) -> dict[int, list[Member]]:
        members: dict[int, list[Member]] = {}
        for tensor, member in self._named_parameters(self._state, (), ""):
            known = members.setdefault(id(tensor), [])
            if known and (member.range is None or known[-1].range is member.range):  # Another name for the same.
                known[-1].keys.update(member.keys)
            else:
                known.append(member)
        return members

    def _named_parameters(self, value: Any, path: Path, key: str) -> Iterator[tuple[torch.Tensor, Member]]:
        """The model's parameters go by their own names, and any others by their whole keys."""
        if isinstance(value, torch.Tensor):
            yield value, Member({key: key}, tuple(value.shape))
        elif isinstance(adapter := self.adapter(value, path), ModuleAdapter):
            for name, tensor, shape, flat_range in adapter.named_parameters():
                whole = f"{key}.{name}" if path else name
                yield tensor, Member({name if path[-1:] == ("model",) else whole: whole}, shape, flat_range)
        elif adapter is None and is_container(value) and len(path) < MAX_DEPTH and not is_plain(value):
            for index, item in items_of(value):
                yield from self._named_parameters(item, *step_into(value, index, path, key))
