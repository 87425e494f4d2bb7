"""The vocabulary of a state tree: its markers, its containers, and the paths and keys of their items."""

from __future__ import annotations

import json
import random
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from ckpt.core.errors import CorruptCheckpointError
from ckpt.core.manifest import Name, Path
from ckpt.core.values import MAX_DEPTH, Encoded, decode_value, encode_value, has_codec

T = TypeVar("T")

CONTAINERS = frozenset({dict, list, tuple})
_GENERATORS = frozenset({random.Random, np.random.RandomState, np.random.Generator})
SCALARS = frozenset({type(None), bool, int, float, str, bytes})


@dataclass
class PerRank(Generic[T]):
    """Marks a value in a state as each rank's own, so that it is stored once for every rank.

    A load on the same number of ranks gives each rank its own back. On another number, and in `read`, every rank gets
    rank 0's, with a `CheckpointWarning`. The value is copied whole, so keep large shared tensors outside it.

    A module cannot hold a `PerRank`. To mark one of its tensors, put `PerRank(tensor)` elsewhere in the same state.

    Attributes:
        value: A plain value, a tensor, or an object with `state_dict` and `load_state_dict`. A load fills it in place
            where it can, and otherwise replaces it, so read it from here afterwards.
    """

    value: T


@dataclass(frozen=True, slots=True)
class Whole:
    """Marks what is to be stored as one plain value, although there may be tensors inside."""

    value: object


@dataclass(frozen=True, slots=True)
class OwnSize:
    """Marks, for a load, an item of a module's state that may have been saved in another size."""

    value: Any


@dataclass(frozen=True, slots=True)
class Placed:
    """Leaves that say where they are stored, wherever they lie in the state. Tensors at one path are its parts."""

    items: list[tuple[Path, object]]


class Branch(dict[Any, Any]):
    """A dict whose items are stored one by one, even if they are all plain values."""


def is_stateful(value: object) -> bool:
    """Whether an object has a state to get and set: a `state_dict`, or that of a random generator."""
    owner = type(value) if isinstance(value, dict) else value  # Some dicts take any attribute for a key.
    has_methods = callable(getattr(owner, "state_dict", None)) and callable(getattr(owner, "load_state_dict", None))
    return (has_methods or isinstance(value, torch.Generator) or type(value) in _GENERATORS) and not has_codec(
        type(value)
    )


def is_container(value: object) -> bool:
    return isinstance(value, (dict, list, tuple)) and (type(value) in CONTAINERS or not is_stateful(value))


def accessors(owner: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    """The two functions that get and set the state of an object that `is_stateful`."""
    if isinstance(owner, torch.Generator) or type(owner) is np.random.RandomState:
        return owner.get_state, owner.set_state
    if type(owner) is random.Random:
        return owner.getstate, owner.setstate
    if type(owner) is np.random.Generator:
        return partial(getattr, owner.bit_generator, "state"), partial(setattr, owner.bit_generator, "state")
    return owner.state_dict, owner.load_state_dict


def is_module_state(value: object) -> bool:
    """Whether this is what `Module.state_dict` returns."""
    return type(value) is OrderedDict and hasattr(value, "_metadata")


def parts_of(parts: Any) -> list[Any]:
    """The models, optimizers or schedulers in an argument that may be one, a list or a dict."""
    return [item for _, item in items_of(parts)] if isinstance(parts, dict | list | tuple) else [parts]


def leaves_of(
    value: Any, stop: Callable[[Any, Path], object] | None = None, path: Path = (), key: str = ""
) -> Iterator[tuple[Path, str, Any]]:
    """The path, key and value of all that is neither a scalar nor a container, and of containers that `stop` picks."""
    if not is_container(value) or len(path) >= MAX_DEPTH or (stop is not None and stop(value, path)):
        yield path, key, value
        return
    for index, item in items_of(value):
        if type(item) not in SCALARS:
            yield from leaves_of(item, stop, *step_into(value, index, path, key))


def items_of(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, dict) else enumerate(container)


def step_into(container: object, index: Any, path: Path, key: str) -> tuple[Path, str]:
    """The path and key of an item. A key is the path joined by dots, and so is not always unique."""
    name: Name = index
    if isinstance(container, dict) and type(index) is not str:
        encoded = encode_value(index, f"a key of {key}" if path else "a key")
        name = (json.dumps([encoded.tree, encoded.raw.hex()]),)
    return (*path, name), f"{key}.{index}" if path else str(index)


def index_of(name: Name) -> Any:
    """The dict key or sequence index that a name stands for."""
    if not isinstance(name, tuple):
        return name
    try:
        tree, raw = json.loads(name[0])
        hash(index := decode_value(Encoded(tree, bytes.fromhex(raw)), "a key"))
    except (ValueError, TypeError, RecursionError) as error:
        raise CorruptCheckpointError(f"The key {name[0]:.80} is malformed ({error}).") from None
    return index


def key_of_path(path: Path) -> str:
    return ".".join(str(index_of(name)) for name in path)
