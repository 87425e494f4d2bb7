"""State that has another size or form than it was saved with: what a load allocates, drops, or leaves as it is."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ckpt.core.box import Shape
from ckpt.core.errors import enumerate_some
from ckpt.core.manifest import TensorEntry
from ckpt.core.memory import TORCH_DTYPE
from ckpt.core.shard import ShardedTensor
from ckpt.state.live import LiveState, StateContext
from ckpt.state.load_context import NOTHING, LoadContext
from ckpt.state.subclasses import build
from ckpt.state.tensors import plain_like
from ckpt.state.tree import index_of, is_container, is_stateful, leaves_of


def can_allocate(place: LoadContext) -> bool:
    """Whether something was saved at this place for which the load can make tensors.

    It can make sharded ones only for an object, and only if the state's parameters of their shape are sharded alike.
    """
    tensors = place.saved.manifest.tensors
    shapes = {
        tensors[key].shape for key in place.saved.keys_under(place.path) if key in tensors and tensors[key].sharded
    }
    if shapes and (place.owner != "object" or not shapes <= place.shared(_parameters_by_shape).keys()):
        return False
    return place.saved.has(place.path)


def allocate(place: LoadContext) -> Any:
    """What was saved at this place, in new tensors that the load will fill, or NOTHING."""

    def tensor(key: str, entry: TensorEntry) -> torch.Tensor:
        if entry.sharded:
            data = plain_like(place.shared(_parameters_by_shape)[entry.shape], TORCH_DTYPE[entry.dtype])
        else:
            data = place.saved.empty(key, torch.device("cpu"))
        place.want(data, key)
        return data

    return build(place, tensor, place.read_value, torch.empty(0, device="cpu")) if can_allocate(place) else NOTHING


def is_placeholder(value: Any, place: LoadContext) -> bool:
    """Whether a value may stand for tensors. An empty "state" is a new optimizer's, which filling would not reach."""
    return not is_container(value) or (not value and place.path[-1] != "state")


def was_other(value: Any, place: LoadContext) -> bool:
    """Whether an object's container of tensors was saved as another kind of thing, which then replaces it."""
    if place.owner != "object" or not is_container(value) or hasattr(type(value), "_fields"):
        return False
    names = place.saved.names_in(place.path)
    if names and isinstance(names[0], int):
        is_alike = isinstance(value, tuple if place.path in place.saved.manifest.tuples else list)
    else:
        is_alike = isinstance(value, dict) if names else not (place.saved.has(place.path) or place.has_value())
    return not is_alike and all(isinstance(leaf, torch.Tensor) for _, _, leaf in leaves_of(value))


def without_stale(container: dict[Any, Any], place: LoadContext) -> list[Any]:
    """The items of a dict inside an object's state, but for the tensors that it did not have at the save."""
    if not place.saved.names_in(place.path):
        return list(container.items())
    tensors = (index for index, item in container.items() if isinstance(item, torch.Tensor))
    stale = {index for index in tensors if not place.saved.has(place.child(index).path)}
    return [(index, item) for index, item in container.items() if index not in stale]


def gained(container: dict[Any, Any], place: LoadContext) -> dict[str, LoadContext]:
    """The saved keys under items that this dict lacks, each with that item's place.

    A dict that the caller's own dict lacks may have been an object, and is not among them.
    """
    found: dict[str, LoadContext] = {}
    for name in place.saved.names_in(place.path):
        if index_of(name) not in container and can_allocate(at := place.at((*place.path, name))):
            is_tensor = place.saved.key_at.get(at.path) in place.saved.manifest.tensors
            if place.owner == "object" or is_tensor or 0 in place.saved.names_in(at.path):
                found |= dict.fromkeys(place.saved.keys_under(at.path), at)
    return found


def saved_length(container: Any, place: LoadContext) -> int | None:
    """The saved length, if the sequence is to take it. None if it keeps its own, as a list of objects does."""
    if isinstance(container, dict) or place.owner == "module" or not (place.path and place.is_selected):
        return None
    if hasattr(container, "_fields") or any(is_stateful(leaf) for _, _, leaf in leaves_of(container)):
        return None
    names = set(place.saved.names_in(place.path))
    return len(names) if place.saved.has(place.path) and names == set(range(len(names))) else None


def without_new(container: dict[Any, Any], place: LoadContext, given: Container[Any], live: LiveState) -> list[Any]:
    """The items of a dict that may have gained keys, but for those of which nothing was saved. These are warned of."""

    def is_new(item: Any, at: LoadContext) -> bool:
        leaves = leaves_of(item, None, at.path, at.key)
        if any(isinstance(leaf, ShardedTensor) or live.has_own_keys(leaf, path, key) for path, key, leaf in leaves):
            return False
        return at.is_selected and not any(f"{key}.".startswith(f"{at.key}.") for key in place.saved.key_at.values())

    places = {index: place.child(index) for index in container if index not in given}
    unsaved = {index: at for index, at in places.items() if not place.saved.has(at.path)}
    if new := {index: at.key for index, at in unsaved.items() if is_new(container[index], at)}:
        place.warn(kept_as_it_is(new.values()))
    return [(index, item) for index, item in container.items() if index not in new]


def kept_as_it_is(keys: Iterable[str]) -> str:
    return f"The checkpoint has no {enumerate_some(keys)}, so what was there stays as it is."


def _parameters_by_shape(context: StateContext) -> dict[Shape, torch.Tensor]:
    forms: dict[Shape, dict[object, torch.Tensor]] = {}
    for parameter in (parameter for module in context.modules() for parameter in module.parameters()):
        if not torch.nn.parameter.is_lazy(parameter) and parameter.ndim:
            form = (parameter.device_mesh, parameter.placements) if isinstance(parameter, DTensor) else None
            forms.setdefault(tuple(parameter.shape), {})[form] = parameter
    return {shape: next(iter(each.values())) for shape, each in forms.items() if len(each) == 1}
