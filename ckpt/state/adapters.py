"""How an object with a state of its own takes part in a save and a load."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ckpt.core.manifest import Path

if TYPE_CHECKING:
    from ckpt.state.target import Place, Target

Restore = Callable[[], Any]
"""Runs once all data has been read, and returns what belongs at its place in the tree."""


class Adapter(ABC):
    @abstractmethod
    def export(self, path: Path) -> object:
        """The tree that stands for the object in a checkpoint."""

    @abstractmethod
    def prepare(self, target: Target, place: Place) -> Restore:
        """Tell `target` what to read, without changing the object yet."""


class StatefulAdapter(Adapter):
    """Anything with `state_dict` and `load_state_dict`, and random generators."""

    def __init__(self, owner: Any) -> None:
        self._get, self._set = accessors(owner)

    def export(self, path: Path) -> object:
        return self._get()

    def prepare(self, target: Target, place: Place) -> Restore:
        # An object that was saved as one value needs no template, and making one can have side effects.
        whole = place.chosen and target.has_value(place)
        restore = target.visit(None if whole else self._get(), place.inside("object"))
        return lambda: self._set(restore()) if whole or target.found_anything_under(place) else None


def accessors(owner: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    if isinstance(owner, torch.Generator):
        return owner.get_state, owner.set_state
    return owner.state_dict, owner.load_state_dict
