"""The caller's state for the length of one save or load, and the view of it that a handler gets."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from ckpt.core.compat.ddp import replicated_parameters
from ckpt.core.errors import CheckpointError
from ckpt.core.hints import Hints
from ckpt.core.manifest import Path
from ckpt.core.memory import storage_address
from ckpt.core.shard import ShardedTensor
from ckpt.core.values import MAX_DEPTH
from ckpt.distributed.coordinator import Coordinator
from ckpt.state.handler import HANDLERS, Handled, Handling
from ckpt.state.tensors import PLAIN_TENSORS, has_inner_tensors, is_tensor
from ckpt.state.tree import (
    CONTAINERS,
    SCALARS,
    Branch,
    OwnSize,
    PerRank,
    Placed,
    Whole,
    is_container,
    leaves_of,
    step_into,
)

T = TypeVar("T")
R = TypeVar("R")

_NEVER_HANDLED = SCALARS | PLAIN_TENSORS | {Branch, PerRank, OwnSize, Placed, Whole, ShardedTensor}


class StateContext:
    """One place in a state, and what a handler may ask about the rest."""

    __slots__ = ("_live", "key", "path")

    def __init__(self, live: LiveState, path: Path, key: str) -> None:
        self._live, self.path, self.key = live, path, key

    @property
    def rank(self) -> int:
        return self._live.ranks.rank

    @property
    def prefix(self) -> str:
        """What the keys below this place begin with."""
        return f"{self.key}." if self.path else ""

    @property
    def hints(self) -> Hints:
        """The hints that this save stores in its manifest. ckpt's own handlers add to them."""
        return self._live.hints

    @property
    def is_trial(self) -> bool:
        """Whether the state is only being looked at, and nothing will be saved."""
        return self._live.is_trial

    def below(self, name: str) -> StateContext:
        return StateContext(self._live, *step_into({}, name, self.path, self.key))

    def leaves(self, stop: Callable[[Any, Path], object] | None = None) -> Iterator[tuple[Path, str, Any]]:
        """The path, key and value of everything in the whole state but its containers, unless `stop` picks one."""
        return leaves_of(self._live.root, stop)

    def handler_for(self, obj: object, path: Path) -> Handling | None:
        return None if (handled := self._live.handled(obj, path, "")) is None else handled.handler

    def shared(self, make: Callable[[StateContext], T]) -> T:
        """The result of `make`, which is called once in a save or load. It suits objects that depend on each other."""
        return self._live.shared(make)

    def modules(self) -> list[nn.Module]:
        return self._live.modules()

    def decide(self, phase: str, report: T, judge: Callable[[list[T]], R]) -> R:
        """Send a report to rank 0, and return what `judge` there makes of all ranks' reports. Every rank calls it."""
        return self._live.ranks.decide(phase, report, judge)

    def barrier(self, phase: str) -> None:
        """Wait for all ranks, or raise the failure of one. A collective cannot say which rank is missing."""
        self._live.ranks.barrier(phase)


class LiveState:
    """The caller's state during one save or load. It finds the handler of each object.

    Leaving its `with` block lets go of what the handlers have shared.
    """

    def __init__(self, root: object, ranks: Coordinator, is_trial: bool = False) -> None:
        self.root, self.ranks, self.is_trial = root, ranks, is_trial
        self.hints = Hints()
        self._handlers = HANDLERS.parts()
        self._with_own_keys = [handler for handler in self._handlers if getattr(handler, "has_own_keys", False)]
        self._shared: dict[object, Any] = {}
        if not is_container(root) and self.handled(root, (), "") is None:
            raise CheckpointError(
                f"state must be a dict, a list or an object with state_dict(), not a {type(root).__name__}. "
                "Pass {'name': value}."
            )

    def __enter__(self) -> Self:
        for handler in self._handlers:
            if before_walk := getattr(handler, "before_walk", None):
                before_walk(StateContext(self, (), ""))
        return self

    def __exit__(self, *exception: object) -> None:
        self._shared.clear()

    def handled(self, value: object, path: Path, key: str) -> Handled | None:
        if type(value) in _NEVER_HANDLED and not (type(value) is DTensor and has_inner_tensors(value)):
            return None
        if isinstance(value, Handled):
            return value
        context = StateContext(self, path, key)
        return next((Handled(value, handler) for handler in self._handlers if handler.matches(value, context)), None)

    def has_own_keys(self, value: object, path: Path, key: str) -> bool:
        return any(handler.matches(value, StateContext(self, path, key)) for handler in self._with_own_keys)

    def is_plain(self, value: Any, path: Path, key: str, depth: int = 0) -> bool:
        """Whether a value is stored in one piece: it holds no tensor, no marker and no object that has a handler."""
        if type(value) in SCALARS or depth > MAX_DEPTH:
            return True
        if type(value) not in CONTAINERS and (
            is_tensor(value) or isinstance(value, PerRank | Whole | Branch) or self.handled(value, path, key)
        ):
            return False
        if isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                if type(item) not in SCALARS and not self.is_plain(item, path, key, depth + 1):
                    return False
        return True

    def shared(self, make: Callable[[StateContext], T]) -> T:
        if make not in self._shared:
            self._shared[make] = make(StateContext(self, (), ""))
        result: T = self._shared[make]
        return result

    def modules(self) -> list[nn.Module]:
        return [value for _, _, value in leaves_of(self.root) if isinstance(value, nn.Module)]

    def data_parallel_memory(self) -> dict[int, tuple[int, bool]]:
        """The tensors that DDP keeps in step: its parameters, and their optimizers' state.

        Each address maps to the lowest rank of the DDP group, and to whether the tensor is optimizer state.
        """
        groups = dict(pair for module in self.modules() for pair in replicated_parameters(module))
        lowest = {group: min(dist.get_process_group_ranks(group)) for group in set(groups.values())}
        states = [value.state for _, _, value in leaves_of(self.root) if isinstance(value, torch.optim.Optimizer)]
        return {
            tensor.data_ptr(): (lowest[group], tensor is not parameter)
            for parameter, group in groups.items()
            for _, _, tensor in leaves_of([parameter, *(state.get(parameter) for state in states)])
            if isinstance(tensor, torch.Tensor) and storage_address(tensor) and not isinstance(tensor, DTensor)
        }

    def frozen_keys(self, shards: Sequence[ShardedTensor]) -> set[str]:
        """The keys of the shards that lie in the memory of a parameter which does not train."""
        parameters: list[torch.Tensor] = [p for _, _, p in leaves_of(self.root) if isinstance(p, nn.Parameter)]
        parameters += [parameter for module in self.modules() for parameter in module.parameters()]
        frozen = {storage_address(parameter) for parameter in parameters if not parameter.requires_grad} - {0}
        return {s.key for s in shards if frozen and s.data is not None and storage_address(s.data) in frozen}
