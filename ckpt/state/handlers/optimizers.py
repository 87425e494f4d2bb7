"""Optimizers, by parameter name. State is allocated from the checkpoint, so no dummy step is ever taken."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.optim import LBFGS, Optimizer

from ckpt.core.compat.runtime import local_optimizer
from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.state.handler import Restore
from ckpt.state.handlers import own_layout
from ckpt.state.handlers.modules import Models
from ckpt.state.handlers.optimizer_state import StateLoader, export_state, settle_fields
from ckpt.state.handlers.parameters import ParamInfo, have_names
from ckpt.state.handlers.positions import NUMBERED_STATE, by_position, is_numbered, own_shards
from ckpt.state.handlers.stateful import stages_of
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.tree import Branch, Whole

_MEMBERSHIP = ("params", "param_names")
_PRUNED = "_orig"  # What torch.nn.utils.prune adds to the name of a parameter.
_SCHEDULER_SETTINGS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}
GroupOrigin = tuple[int, int, int]
"""The rank that saved a parameter group, at which position, among how many."""


class _SavedGroup(NamedTuple):
    group: dict[str, Any]
    origin: GroupOrigin


@dataclass(frozen=True, slots=True)
class OptimizerRestore:
    """Restores optimizers, and tells their schedulers which saved group each of their groups has become."""

    restore: Restore
    origins: Mapping[Optimizer, Sequence[GroupOrigin]]

    def __call__(self) -> None:
        self.restore()


class OptimizerHandler:
    """Stores `state.<parameter>.<field>`, and `param_groups`, a list whose `params` are names."""

    def matches(self, obj: Any, context: StateContext) -> bool:
        return bool(stages_of(obj, context, "optimizer", Optimizer))

    def export(self, obj: Any, context: StateContext) -> object:
        optimizers, natives = _with_state_dicts(obj, context)
        if not any(map(own_layout.has_own_layout, optimizers, natives)):
            return _Optimizers(obj, optimizers, context).export(natives, context)
        return own_layout.export(optimizers, natives, context)

    def prepare(self, obj: Any, context: LoadContext) -> Restore | None:
        optimizers, natives = _with_state_dicts(obj, context)
        if not any(map(own_layout.has_own_layout, optimizers, natives)):
            return _Optimizers(obj, optimizers, context).prepare(natives, context)
        return own_layout.prepare(optimizers, natives, context)


def _with_state_dicts(obj: Any, context: StateContext) -> tuple[list[Any], list[Any]]:
    """The optimizers that hold the state, and their state dicts. A ZeroRedundancyOptimizer gives this rank's own."""
    optimizers = [local_optimizer(part) for part in stages_of(obj, context, "optimizer", Optimizer)]
    return optimizers, [optimizer.state_dict() for optimizer in optimizers]


class _Optimizers:
    """One optimizer, or those of a rank's stages. Building it checks that all their parameters have names."""

    def __init__(self, obj: Any, optimizers: list[Any], context: StateContext) -> None:
        self._optimizers, self._models = optimizers, context.shared(Models)
        self._outer = dict(zip(optimizers, stages_of(obj, context, "optimizer", Optimizer), strict=True))
        """For each optimizer, the one whose groups the program sees: itself, or its ZeroRedundancyOptimizer."""
        self._params_in: Callable[[torch.Tensor], list[ParamInfo]] = self._models.params_in
        self._check_names()

    def export(self, natives: list[Any], context: StateContext) -> Branch:
        tree, groups, rests = Branch(state=Branch()), [], []
        for optimizer, native in zip(self._optimizers, natives, strict=True):
            outer = self._outer[optimizer]
            for group, packed, seen in zip(
                optimizer.param_groups, native["param_groups"], outer.param_groups, strict=True
            ):
                packed = packed if outer is optimizer else packed | _settings(seen)
                groups.append({**_settings(packed), "params": [param.name for param in self._params(group)]})
                for parameter, index in zip(group["params"], packed["params"], strict=True):
                    if not (fields := native["state"].get(index)):
                        continue
                    params = self._params_in(parameter)
                    if params[0].range is None and _is_usual(fields, parameter):
                        tree["state"][params[0].name] = Branch(fields)
                    else:
                        export_state(parameter, params, fields, tree)
            rests.append(_rest(native))
        if any(rests):
            tree["rest"] = rests
            place = context.below("rest")
            own_layout.note_sharding(rests, place, self._models.by_name)
        return Branch(tree, param_groups=Whole(groups))

    def prepare(self, natives: list[Any], context: LoadContext) -> Restore | None:
        groups_at = context.child("param_groups")
        if not groups_at.has_value():
            context.report_missing()
            return None
        context.ignore(context.saved.keys_under(context.path))
        if is_numbered(groups_at.value_of()):
            self._params_in = by_position(list(self._outer.values()), self._models, groups_at)
        saved = self._saved_groups(groups_at)
        self._check_dropped(saved, context)
        rests, rest_at = [_rest(native) for native in natives], context.child("rest")
        if rest_at.is_selected and context.saved.has(rest_at.path):
            rests = own_layout.allocate(rest_at, self._models.by_name, rests)
            if len(rests) != len(natives):
                raise CheckpointError(
                    f"{rest_at.key!r} cannot be resharded: it was saved for {len(rests)} optimizers on a rank. Load it "
                    f"with the set-up that saved it, or leave {context.key!r} out with select=."
                )
        elif rest_at.is_selected and any(rest.keys() - {"state"} for rest in rests):
            rest_at.report_missing()

        loader, own_at = StateLoader(context), context.child(NUMBERED_STATE)
        numbered = own_at.value_of() if own_at.has_value() and context.child("state").is_selected else None
        states: dict[torch.Tensor, Any] = {}
        settings: dict[int, dict[str, Any]] = {}
        origins = {}
        for optimizer in self._optimizers:
            sources = [self._source_of(group, saved, groups_at) for group in self._outer[optimizer].param_groups]
            for position, group in enumerate(optimizer.param_groups if len(self._optimizers) == 1 else ()):
                if not group["params"] and not sources[position]:  # It has no name to go by.
                    own, rank = groups_at.value_of(), groups_at.savers()[0]
                    if position < len(own) and not own[position]["params"]:
                        sources[position] = _SavedGroup(own[position], (rank, position, len(own)))
            # An empty group's rate does not matter, and DeepSpeed saves none.
            groups, anyone = self._outer[optimizer].param_groups, next(filter(None, sources), None)
            scheduled = [
                own or (None if group["params"] else anyone) for own, group in zip(sources, groups, strict=True)
            ]
            if all(scheduled):
                origins[self._outer[optimizer]] = [source.origin for source in scheduled if source]
            for group, source in zip(optimizer.param_groups, sources, strict=True):
                if source and groups_at.is_selected:
                    settings[id(group)] = _settings(source.group)
                    _check_kind(optimizer, settings[id(group)], context.key)
                params = self._params(group)
                if isinstance(optimizer, LBFGS) and source and not have_names(params, source.group["params"]):
                    raise CheckpointError(
                        f"{context.key!r} cannot be resharded: LBFGS keeps its history over all its parameters in a "
                        "row, and they differ here, or are in another order. Leave it out with select=."
                    )
                for parameter in group["params"]:
                    params = self._params_in(parameter)
                    if numbered is not None:
                        states[parameter] = own_shards(parameter, params[0], numbered, context.key)
                    elif any(name in saved for param in params for name in param.keys):
                        fields = loader.allocate(parameter, params, optimizer.state.get(parameter, {}))
                        states |= {} if fields is None else {parameter: fields}
        loader.check_not_resized(rest_at)

        def restore() -> None:
            for optimizer, native, rest in zip(self._optimizers, natives, rests, strict=True):
                _apply(
                    optimizer, {**native, **rest, "state": native["state"] | rest.get("state", {})}, states, settings
                )
                if (outer := self._outer[optimizer]) is not optimizer:
                    for seen, group in zip(outer.param_groups, optimizer.param_groups, strict=True):
                        seen.update(_settings(group) if groups_at.is_selected else {})

        return OptimizerRestore(restore, origins)

    def _groups(self) -> Iterator[dict[str, Any]]:
        return (group for optimizer in self._optimizers for group in optimizer.param_groups)

    def _params(self, group: dict[str, Any]) -> list[ParamInfo]:
        return [param for parameter in group["params"] for param in self._params_in(parameter)]

    def _check_names(self) -> None:
        seen = set()
        for parameter in (parameter for group in self._groups() for parameter in group["params"]):
            if not (params := self._params_in(parameter)):
                raise CheckpointError(
                    f"The optimizer has a parameter of shape {tuple(parameter.shape)} that no module in the state "
                    "holds, so it has no name. Put the model in the same state, and build the optimizer after "
                    "wrapping or moving the model. For a manager or a trainer, put a loose parameter in extra."
                )
            if (name := params[0].name) in seen:
                raise CheckpointError(
                    f"The optimizer has two parameters named {name!r}, or one twice. Give the modules "
                    "different names in the state, and each optimizer its own, such as a name in a manager's extra."
                )
            seen.add(name)

    def _saved_groups(self, at: LoadContext) -> dict[str, _SavedGroup]:
        """The saved group of each parameter name. Pipeline stages saved different ones, on different ranks."""
        found: dict[str, _SavedGroup] = {}
        groups = [group for outer in self._outer.values() for group in outer.param_groups]
        unknown = [param for group in groups for param in self._params(group)]
        total = len(unknown)
        for rank in at.savers():
            groups = at.value_of(rank)
            for position, group in enumerate(groups):
                found = dict.fromkeys(group["params"], _SavedGroup(group, (rank, position, len(groups)))) | found
            if not (unknown := [param for param in unknown if found.keys().isdisjoint(param.keys)]):
                return found
        gone = found.keys() - self._models.by_name().keys()
        for param in unknown:  # It may have been pruned then, and made plain again since.
            param.keys.update({name + _PRUNED: key for name, key in param.keys.items() if name + _PRUNED in gone})
        if not (unknown := [param for param in unknown if found.keys().isdisjoint(param.keys)]):
            return found
        listed = enumerate_some(param.name for param in unknown)
        if len(unknown) == total:
            raise CheckpointError(
                f"The saved optimizer knows none of this one's parameters: it has {enumerate_some(found, 3)}, and "
                f"this one {listed}. Keep the model under the same name, or leave the optimizer out with select=."
            )
        at.warn(f"The saved optimizer did not train {listed}, so no state was loaded for them.")
        return found

    def _check_dropped(self, saved: dict[str, _SavedGroup], context: LoadContext) -> None:
        """Warn of the parameters that the saved optimizer trained, that are here, and that this one does not train."""
        groups = (group for outer in self._outer.values() for group in outer.param_groups)
        trained = {name for group in groups for param in self._params(group) for name in param.keys}
        if others := [name for name in saved if name not in trained]:
            present = self._models.by_name()
            if dropped := [name for name in others if name in present]:
                context.warn(
                    f"The saved optimizer also trained {enumerate_some(dropped)}, and this one does not, so their "
                    "state and settings were not loaded. If their group is added in mid-run, add it before loading."
                )

    def _source_of(self, group: dict[str, Any], saved: dict[str, _SavedGroup], at: LoadContext) -> _SavedGroup | None:
        names = [name for param in self._params(group) for name in param.keys if name in saved]
        candidates = list({saved[name].origin: name for name in names}.values())
        for name in candidates[1:] if at.is_selected else ():
            if repr(_settings(saved[name].group)) != repr(_settings(saved[candidates[0]].group)):
                raise CheckpointError(
                    f"{candidates[0]!r} and {name!r} share a parameter group here, but had different settings in "
                    f"{at.key!r}. Group them as they were saved, or keep your own settings by selecting only the "
                    "optimizer's state."
                )
        return saved[candidates[0]] if candidates else None


def _is_usual(fields: dict[str, Any], parameter: torch.Tensor) -> bool:
    """Whether a parameter's state is only tensors that are stored as they are, which is quickly seen."""
    is_sharded = isinstance(parameter, DTensor)
    for item in fields.values():
        if type(item) is not DTensor and (type(item) is not torch.Tensor or (is_sharded and item.ndim)):
            return False
    return True


def _rest(native: dict[str, Any]) -> dict[str, Any]:
    """What a subclass adds to the usual two entries, and under "state" what belongs to no parameter."""
    rest = {name: item for name, item in native.items() if name not in ("state", "param_groups")}
    loose = native["state"].keys() - {index for group in native["param_groups"] for index in group["params"]}
    return rest | {"state": {name: item for name, item in native["state"].items() if name in loose}} if loose else rest


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {name: item for name, item in group.items() if name not in _MEMBERSHIP}


def _check_kind(optimizer: Optimizer, saved: dict[str, Any], key: str) -> None:
    """Refuse another class's state: each side has settings that the other lacks. Single ones come and go with torch."""
    lacking = optimizer.defaults.keys() - saved.keys()
    foreign = saved.keys() - optimizer.defaults.keys() - optimizer.param_groups[0].keys() - _SCHEDULER_SETTINGS
    if lacking and foreign:
        raise CheckpointError(
            f"{key!r} was saved by another kind of optimizer than {type(optimizer).__name__}: it has the settings "
            f"{enumerate_some(sorted(foreign))}, and lacks {enumerate_some(sorted(lacking))}. Use the same kind, or "
            "leave it out with select=."
        )


def _apply(
    optimizer: Optimizer, native: dict[str, Any], states: dict[torch.Tensor, Any], settings: dict[int, dict[str, Any]]
) -> None:
    """Go through `load_state_dict`, for its hooks and its choice of devices, and then undo its casts."""
    packed_state, packed_groups, exact = dict(native["state"]), [], {}
    for group, packed in zip(optimizer.param_groups, native["param_groups"], strict=True):
        loaded = dict(settings.get(id(group), {}))
        for name, item in loaded.items():
            if isinstance(item, torch.Tensor) and isinstance(group.get(name), torch.Tensor):
                loaded[name] = item.to(group[name].device)
        packed_groups.append({**packed, **loaded})
        for parameter, index in zip(group["params"], packed["params"], strict=True):
            if fields := states.get(parameter, packed_state.get(index)):
                packed_state[index] = exact[parameter] = fields
            else:
                packed_state.pop(index, None)
    groups, before = list(optimizer.param_groups), {p: dict(optimizer.state.get(p, {})) for p in exact}
    optimizer.load_state_dict({**native, "state": packed_state, "param_groups": packed_groups})

    # Callers and captured graphs hold on to the group dicts and to tensor learning rates, so those objects stay.
    for position, (group, replacement) in enumerate(zip(groups, optimizer.param_groups, strict=True)):
        for name, item in list(replacement.items()):
            old = group.get(name)
            if name == "lr" and isinstance(old, torch.Tensor) and getattr(item, "dtype", old.dtype) == old.dtype:
                item = old.copy_(item.reshape(old.shape)) if isinstance(item, torch.Tensor) else old.fill_(item)
            group[name] = item
        optimizer.param_groups[position] = group
    refilled: set[int] = set()
    for parameter, fields in exact.items():
        settle_fields(optimizer.state[parameter], fields, before[parameter], refilled)
