"""Puts a loaded value into the containers of the one that it replaces, so that other references see the change."""

from __future__ import annotations

import argparse
import dataclasses
import types
from collections import defaultdict, deque
from collections.abc import Callable, Container
from functools import cache
from typing import Any

import numpy as np
import torch

from ckpt.core.instances import attributes_of, set_attribute
from ckpt.core.memory import storage_address
from ckpt.state.tree import CONTAINERS, SCALARS

_TRAITS = ("maxlen", "shape", "dtype", "layout")


class Refiller:
    """Fills the caller's containers in place, during one load.

    A container that stands at two places in the state is filled at the first, and replaced at the second.
    """

    def __init__(self, targets: Callable[[], Container[int]]) -> None:
        """`targets` gives the storages that the load has read into, which nothing may overwrite."""
        self._targets = cache(targets)
        self._filled: dict[int, object] = {}

    def claim(self, container: object) -> bool:
        """Mark a container as filled, and return whether this is the first time."""
        is_first = id(container) not in self._filled
        self._filled[id(container)] = container  # It is kept, so that no other object gets its id.
        return is_first

    def fill(self, old: Any, new: Any, key: str = "", kept: list[str] | None = None) -> Any:
        """Return the value of `new`, held at every depth in `old`'s own containers where they are of the same kind.

        With `kept`, the names that only `old` has in a plain dict or a namespace stay, and are listed there by `key`.
        """
        if type(new) in SCALARS or old is new or not _are_alike(old, new) or not self.claim(old):
            return new
        if isinstance(old, dict):
            items = {n: self.fill(old[n], item, f"{key}.{n}", kept) if n in old else item for n, item in new.items()}
            if kept is not None and type(old) is dict:
                only = {name: item for name, item in old.items() if type(name) is str and name not in items}
                kept += [f"{key}.{name}" for name in only]
                items |= only
            old.clear()
            old.update(items)
        elif isinstance(old, set):
            old.clear()
            old.update(new)
        elif isinstance(old, list | deque):
            listed = self._fill_items(old, new)
            old.clear()
            old.extend(listed)
        elif type(old) is tuple:
            return tuple(self._fill_items(old, new))
        elif isinstance(old, tuple) and hasattr(old, "_make"):
            old = new._make(self._fill_items(old, new))
        elif isinstance(old, np.ndarray) and old.flags.writeable and old.flags.owndata:
            old[...] = new
        elif isinstance(old, torch.Tensor) and _owns_its_elements(old) and storage_address(old) not in self._targets():
            old.detach().copy_(new)
        elif isinstance(old, argparse.Namespace | types.SimpleNamespace):
            self.fill(vars(old), vars(new), key, kept)
        elif dataclasses.is_dataclass(old):
            return self._fill_dataclass(old, new)
        else:
            return new
        if type(old) not in CONTAINERS and isinstance(old, dict | set | list | deque | tuple):
            self._fill_attributes(old, new)
        return old

    def _fill_items(self, old: Any, new: Any) -> list[Any]:
        return [*map(self.fill, old, new), *list(new)[len(old) :]]

    def _fill_attributes(self, old: Any, new: Any) -> None:
        """Load the attributes that a subclass of a container has beside its items. One that was not saved stays."""
        before = own_attributes(old)
        for name, item in own_attributes(new).items():
            # Some dicts show each item as an attribute too. The two must stay one object.
            is_item = isinstance(old, dict) and name in old and name in before and before[name] is old[name]
            if type(item) in SCALARS or not is_item:
                set_attribute(old, name, self.fill(before.get(name), item))

    def _fill_dataclass(self, old: Any, new: Any) -> Any:
        """Load a dataclass's fields. One that was added to the class since the save keeps its value."""
        before, result = attributes_of(old), new if old.__dataclass_params__.frozen else old
        loaded = getattr(new, "__dict__", None) or attributes_of(new)
        for name, item in (before | {name: self.fill(before.get(name), new) for name, new in loaded.items()}).items():
            set_attribute(result, name, item)
        return result


def own_attributes(container: object) -> dict[str, Any]:
    """The attributes in a container's `__dict__` and slots."""
    state: Any = object.__getstate__(container)
    parts = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts if part for name, item in dict.items(part) if type(name) is str}


def _are_alike(old: Any, new: Any) -> bool:
    if type(old) is not type(new) and not (type(old) is torch.nn.Parameter and type(new) is torch.Tensor):
        return False
    if dataclasses.is_dataclass(old) or isinstance(old, argparse.Namespace | types.SimpleNamespace):
        return True
    if isinstance(old, dict):
        return not isinstance(old, defaultdict) or old.default_factory == new.default_factory
    return all(getattr(old, name, None) == getattr(new, name, None) for name in _TRAITS)


def _owns_its_elements(tensor: torch.Tensor) -> bool:
    """Whether a tensor is no view of something larger, such as a data set, which the load must not change."""
    is_plain = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_inference())
    return is_plain and tensor.untyped_storage().nbytes() == tensor.nbytes
