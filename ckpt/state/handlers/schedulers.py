"""Learning-rate schedulers, whose per-group lists follow the optimizer's groups from one set-up to another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.state.handler import Restore
from ckpt.state.handlers.optimizers import GroupOrigin, OptimizerRestore
from ckpt.state.handlers.stateful import stages_of
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.tree import Whole, parts_of

_PER_GROUP = frozenset({"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"})
_NESTED, _HELD = "_schedulers", "#scheduler"

State = dict[str, Any]


class SchedulerHandler:
    """Stores a scheduler as one value. Those of a rank's stages become one if only their per-group lists differ."""

    def matches(self, obj: Any, context: StateContext) -> bool:
        return bool(context.path and stages_of(obj, context, "lr_scheduler", LRScheduler))

    def export(self, obj: Any, context: StateContext) -> Whole:
        states = [_state_of(scheduler) for scheduler in parts_of(obj)]
        return Whole(_joined(states) or states)

    def prepare(self, obj: Any, context: LoadContext) -> Restore | None:
        if not context.is_selected:
            return None
        if not context.has_value():
            context.report_missing()
            return None
        own, schedulers = context.value_of(), parts_of(obj)
        states = own if isinstance(own, list) else [own] * len(schedulers)
        if len(states) != len(schedulers):
            raise CheckpointError(
                f"{context.key!r} holds {len(states)} different schedulers, and there are {len(schedulers)} here. "
                "Build as many, or leave them out with select=."
            )
        for scheduler, state in zip(schedulers, states, strict=True):
            _check_kind(scheduler, state, context.key)

        def restore() -> None:
            taken = 0
            for scheduler, state in zip(schedulers, states, strict=True):
                count = len(scheduler.optimizer.param_groups)
                origins = _origins(scheduler.optimizer, context)
                sources = [(context.value_of(rank), position, total) for rank, position, total in origins]
                if sources and all(isinstance(s, dict) and _group_count(s) == total for s, _, total in sources):
                    state = _regrouped([(source, position) for source, position, _ in sources])
                elif isinstance(own, dict) and _group_count(own) is not None:
                    if _group_count(own) != sum(len(s.optimizer.param_groups) for s in schedulers):
                        raise CheckpointError(
                            f"{context.key!r} was saved for {_group_count(own)} parameter groups, which do not match "
                            "the groups here. Build the same groups, or leave it out with select=."
                        )
                    state = _regrouped([(own, position) for position in range(taken, taken + count)])
                _load(scheduler, state)
                taken += count

        return restore


def _origins(optimizer: Any, context: LoadContext) -> Sequence[GroupOrigin]:
    """The saved group that each of its groups has become. The state may hold what is inside a trainer's wrapper."""
    for one in (optimizer, getattr(optimizer, "optimizer", optimizer)):
        if isinstance(matched := context.restorer_of(one), OptimizerRestore):
            return matched.origins.get(one, ())
    return ()


def _state_of(scheduler: LRScheduler) -> State:
    """Its state dict, with a state dict in place of each scheduler that it holds."""

    def plain(item: Any) -> Any:
        if isinstance(item, LRScheduler):
            return {_HELD: _state_of(item)}
        return type(item)(map(plain, item)) if type(item) in (list, tuple) else item

    return {name: plain(item) for name, item in scheduler.state_dict().items()}


def _load(scheduler: LRScheduler, state: State) -> None:
    def refilled(own: Any, item: Any) -> Any:
        if isinstance(own, LRScheduler) and isinstance(item, dict) and _HELD in item:
            _load(own, item[_HELD])
            return own
        is_alike = type(own) is type(item) and type(item) in (list, tuple) and len(own) == len(item)
        return type(item)(map(refilled, own, item)) if is_alike else item

    own = scheduler.state_dict()
    scheduler.load_state_dict({name: refilled(own.get(name), item) for name, item in state.items()})


def _check_kind(scheduler: LRScheduler, saved: object, key: str) -> None:
    def public(state: State) -> set[str]:
        return {name for name in state if not name.startswith("_")}

    here, there = public(scheduler.state_dict()), public(saved) if isinstance(saved, dict) else {"a value"}
    if here - there and there - here:
        raise CheckpointError(
            f"{key!r} was saved by another kind of scheduler than {type(scheduler).__name__}: it has "
            f"{enumerate_some(sorted(there - here))}, and lacks {enumerate_some(sorted(here - there))}. Use the same "
            "kind, or leave it out with select=."
        )


def _group_count(state: State) -> int | None:
    return next((len(state[name]) for name in sorted(_PER_GROUP) if isinstance(state.get(name), list)), None)


def _joined(states: Sequence[State]) -> State | None:
    if len(states) == 1:
        return states[0]
    if any(state.keys() != states[0].keys() for state in states):
        return None
    joined: State = {}
    for name, first in states[0].items():
        items = [state[name] for state in states]
        if name in _PER_GROUP and isinstance(first, list):
            joined[name] = [value for item in items for value in item]
        elif name == _NESTED and len({len(item) for item in items}) == 1:
            joined[name] = [_joined(inner) for inner in zip(*items, strict=True)]
            if None in joined[name]:
                return None
        elif any(repr(item) != repr(first) for item in items):
            return None
        else:
            joined[name] = first
    return joined


def _regrouped(sources: Sequence[tuple[State, int]]) -> State:
    """A state whose groups are the given positions of the given states."""
    state = dict(sources[0][0])
    for name, item in state.items():
        if name in _PER_GROUP and isinstance(item, list):
            state[name] = [source[name][position] for source, position in sources]
        elif name == _NESTED:
            state[name] = [_regrouped([(s[name][i], position) for s, position in sources]) for i in range(len(item))]
    return state
