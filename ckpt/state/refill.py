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

_TRAITS = ("maxlen", "shape", "dtype", "layout")
_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes})


class Refiller:
    """Serves one load. A container that stands at two places is filled at the first, and replaced at the second."""

    def __init__(self, targets: Callable[[], Container[int]]) -> None:
        """`targets` gives the storages that the load has read into, which nothing may overwrite."""
        self._targets = cache(targets)
        self._filled: dict[int, object] = {}

    def claim(self, container: object) -> bool:
        """Whether this container is still to be filled."""
        is_first = id(container) not in self._filled
        self._filled[id(container)] = container  # It is kept, so that no other object gets its id.
        return is_first

    def fill(self, old: Any, new: Any, key: str = "", kept: list[str] | None = None) -> Any:
        """`new`, at every depth in `old`'s own containers where they are of the same kind.

        With `kept`, the names that only `old` has in a plain dict or a namespace stay, and are listed there by `key`.
        """
        if type(new) in _IMMUTABLE or old is new or not _are_alike(old, new) or not self.claim(old):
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
        elif isinstance(old, list | deque | tuple):
            listed = [*map(self.fill, old, new), *list(new)[len(old) :]]
            if isinstance(old, tuple):
                return new._make(listed) if hasattr(new, "_make") else type(new)(listed)
            old.clear()
            old.extend(listed)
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
        return old

    def _fill_dataclass(self, old: Any, new: Any) -> Any:
        """A field that was added to the class since the save keeps its value."""
        before, result = attributes_of(old), new if old.__dataclass_params__.frozen else old
        loaded = getattr(new, "__dict__", None) or attributes_of(new)
        for name, item in (before | {name: self.fill(before.get(name), new) for name, new in loaded.items()}).items():
            set_attribute(result, name, item)
        return result


def _are_alike(old: Any, new: Any) -> bool:
    if type(old) is not type(new) and not (type(old) is torch.nn.Parameter and type(new) is torch.Tensor):
        return False
    if dataclasses.is_dataclass(old) or isinstance(old, argparse.Namespace | types.SimpleNamespace):
        return True
    if isinstance(old, dict):
        return not isinstance(old, defaultdict) or old.default_factory == new.default_factory
    return all(getattr(old, name, None) == getattr(new, name, None) for name in _TRAITS)


def _owns_its_elements(tensor: torch.Tensor) -> bool:
    """A view may be of something that the load is not meant to change, such as a data set."""
    is_plain = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_inference())
    return is_plain and tensor.untyped_storage().nbytes() == tensor.nbytes
