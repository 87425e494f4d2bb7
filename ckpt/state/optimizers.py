"""Optimizers, by parameter name. State is allocated from the checkpoint, so no dummy step is ever taken."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ckpt.core.errors import CheckpointError, enumerate_some
from ckpt.core.manifest import Path, TensorEntry
from ckpt.core.memory import TORCH_DTYPE
from ckpt.state.adapters import Adapter, Restore
from ckpt.state.tree import Branch, Whole

if TYPE_CHECKING:
    from ckpt.state.target import Place, Target

_MEMBERSHIP = ("params", "param_names")
_SCHEDULER_SETTINGS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}


class OptimizerAdapter(Adapter):
    """Stored as `state.<parameter>.<field>`, and `param_groups`, a list whose `params` are names."""

    def __init__(self, optimizers: Sequence[Optimizer], names_of: Callable[[torch.Tensor], dict[str, str]]) -> None:
        self._optimizers, self._names_of = optimizers, names_of

    def export(self, path: Path) -> Branch:
        self._check_names()
        state, groups, rest = Branch(), [], []
        for optimizer in self._optimizers:
            native = optimizer.state_dict()
            for group, packed in zip(optimizer.param_groups, native["param_groups"], strict=True):
                names = [next(iter(self._names_of(parameter))) for parameter in group["params"]]
                groups.append({**_settings(packed), "params": names})
                for name, index in zip(names, packed["params"], strict=True):
                    if fields := native["state"].get(index):
                        state[name] = Branch(fields)
            rest.append({field: item for field, item in native.items() if field not in ("state", "param_groups")})
        return Branch(state=state, param_groups=Whole(groups), **({"rest": rest} if any(rest) else {}))

    def prepare(self, target: Target, place: Place) -> Restore:
        self._check_names()
        groups_at, state_at = target.child(place, "param_groups"), target.child(place, "state")
        if not target.has_value(groups_at):
            target.missing.append(place.key)
            return lambda: None
        target.claim_all_under(place)
        saved_groups = self._saved_groups(target, groups_at)
        natives = [optimizer.state_dict() for optimizer in self._optimizers]
        rest_at = target.child(place, "rest")
        rests = [{k: v for k, v in native.items() if k not in ("state", "param_groups")} for native in natives]
        restore_rest = target.visit(rests, rest_at.inside("object")) if any(rests) else lambda: rests

        states: dict[torch.Tensor, Any] = {}
        settings: dict[int, dict[str, Any]] = {}
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                if groups_at.chosen:
                    settings[id(group)] = self._settings_for(group, saved_groups, groups_at.key)
                    _check_kind(optimizer, settings[id(group)], place.key)
                for parameter in group["params"]:
                    known = [name for name in self._names_of(parameter) if name in saved_groups]
                    if known and (at := target.child(state_at, known[0])).chosen:
                        key, existing = self._names_of(parameter)[known[0]], optimizer.state.get(parameter, {})
                        states[parameter] = _allocate(target, at, parameter, key, existing)

        def restore() -> None:
            for optimizer, native, rest in zip(self._optimizers, natives, restore_rest(), strict=True):
                _apply(optimizer, {**native, **rest}, states, settings)

        return restore

    def _parameters(self) -> Iterator[torch.Tensor]:
        return (p for optimizer in self._optimizers for group in optimizer.param_groups for p in group["params"])

    def _check_names(self) -> None:
        seen: dict[str, torch.Tensor] = {}
        for parameter in self._parameters():
            if not (names := list(self._names_of(parameter))):
                raise CheckpointError(
                    f"The optimizer has a parameter of shape {tuple(parameter.shape)} that no module in the state "
                    "holds, so it has no name. Put the model in the same state, and build the optimizer after "
                    "wrapping or moving the model."
                )
            if names[0] in seen:
                raise CheckpointError(
                    f"The optimizer has two parameters named {names[0]!r}, or one twice. Give the modules "
                    "different names in the state, and each optimizer its own."
                )
            seen[names[0]] = parameter

    def _saved_groups(self, target: Target, at: Place) -> dict[str, dict[str, Any]]:
        """The saved group of each parameter name. Pipeline stages saved different ones, on different ranks."""
        found: dict[str, dict[str, Any]] = {}
        unknown = [list(self._names_of(parameter)) for parameter in self._parameters()]
        total = len(unknown)
        for groups in target.values_of_all_ranks(at):
            found = {name: group for group in groups for name in group["params"]} | found
            if not (unknown := [names for names in unknown if found.keys().isdisjoint(names)]):
                return found
        listed = enumerate_some(names[0] for names in unknown)
        if len(unknown) == total:
            raise CheckpointError(
                f"The saved optimizer knows none of this one's parameters: it has {enumerate_some(found, 3)}, and "
                f"this one {listed}. Keep the model under the same name, or leave the optimizer out with select=."
            )
        target.warnings.append(f"The saved optimizer did not train {listed}, so no state was loaded for them.")
        return found

    def _settings_for(self, group: dict[str, Any], saved: dict[str, dict[str, Any]], key: str) -> dict[str, Any]:
        names = [name for parameter in group["params"] for name in self._names_of(parameter) if name in saved]
        candidates = {id(saved[name]): (name, _settings(saved[name])) for name in names}
        if not candidates:
            return {}
        (first_name, first), *others = candidates.values()
        for name, other in others:
            if repr(other) != repr(first):
                raise CheckpointError(
                    f"{first_name!r} and {name!r} share a parameter group here, but had different settings in {key!r}. "
                    "Group them as they were saved, or keep your own settings by selecting only the optimizer's state."
                )
        return first


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {name: item for name, item in group.items() if name not in _MEMBERSHIP}


def _check_kind(optimizer: Optimizer, saved: dict[str, Any], key: str) -> None:
    """Settings come and go with torch's versions, but each side having some that the other lacks is another class."""
    lacking = optimizer.defaults.keys() - saved.keys()
    foreign = saved.keys() - optimizer.defaults.keys() - optimizer.param_groups[0].keys() - _SCHEDULER_SETTINGS
    if lacking and foreign:
        raise CheckpointError(
            f"{key!r} was saved by another kind of optimizer than {type(optimizer).__name__}: it has the settings "
            f"{enumerate_some(sorted(foreign))}, and lacks {enumerate_some(sorted(lacking))}. Use the same kind, or "
            "leave it out with select=."
        )


def _allocate(
    target: Target, at: Place, parameter: torch.Tensor, parameter_key: str, existing: dict[str, Any]
) -> dict[str, Any]:
    """One parameter's saved state, with a tensor to be filled for each that was stored."""
    saved_parameter = target.saved.manifest.tensors.get(parameter_key)
    if saved_parameter is not None and saved_parameter.shape != parameter.shape:
        target.tensors.wrong_shapes[parameter_key] = saved_parameter.shape, tuple(parameter.shape)
        return {}

    def tensor(key: str, entry: TensorEntry) -> torch.Tensor:
        dtype, field = TORCH_DTYPE[entry.dtype], entry.path[-1]
        if entry.shape and saved_parameter is not None and entry.dtype == saved_parameter.dtype:
            dtype = parameter.dtype  # State that had its parameter's dtype follows the parameter through a cast.
        if not entry.shape and (field == "step" or parameter.ndim or not isinstance(parameter, DTensor)):
            result = torch.empty((), dtype=dtype, device="cpu" if field == "step" else parameter.device)
        elif entry.shape == parameter.shape:
            result = existing.get(field) if len(entry.path) == len(at.path) + 1 else None  # type: ignore[arg-type,assignment]
            if type(result) not in (torch.Tensor, DTensor) or (result.shape, result.dtype) != (entry.shape, dtype):
                result = torch.empty_like(parameter, dtype=dtype, requires_grad=False)
        else:
            result = parameter.new_empty(entry.shape, dtype=dtype)
        target.want(result, key)
        return result

    def value(key: str) -> object:
        if target.saved.manifest.values[key].per_rank and not target.same_ranks:
            raise CheckpointError(
                f"{key!r} differed between the {target.saved.manifest.world_size} ranks that saved it, and cannot be "
                "resharded. Load on as many ranks, or leave the optimizer out with select=."
            )
        return target.read_value(key)

    state: dict[str, Any] = target.saved.build(at.path, tensor, value) if target.saved.has(at.path) else {}
    return state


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
    groups = list(optimizer.param_groups)
    optimizer.load_state_dict({**native, "state": packed_state, "param_groups": packed_groups})

    # Callers and captured graphs hold on to the group dicts and to tensor learning rates, so those objects stay.
    for position, (group, replacement) in enumerate(zip(groups, optimizer.param_groups, strict=True)):
        for name, item in list(replacement.items()):
            old = group.get(name)
            if name == "lr" and isinstance(old, torch.Tensor) and isinstance(item, torch.Tensor):
                item = old.copy_(item.reshape(old.shape)) if old.dtype == item.dtype else item
            group[name] = item
        optimizer.param_groups[position] = group
    for parameter, fields in exact.items():
        cast = optimizer.state[parameter]
        for field, item in fields.items():
            if field in cast and field != "step":
                moved = isinstance(item, torch.Tensor) and isinstance(cast[field], torch.Tensor)
                cast[field] = item.to(cast[field].device) if moved and item.device != cast[field].device else item
