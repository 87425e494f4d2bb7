"""Handlers: how an object becomes shards and values, and takes them back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from ckpt.core.errors import CheckpointError
from ckpt.core.plugins import Registry

if TYPE_CHECKING:
    from ckpt.state.live import StateContext
    from ckpt.state.load_context import LoadContext

Restore = Callable[[], Any]
"""The last step of loading one part of a state. It runs once all data has been read."""


class Handling(Protocol):
    """How to save and load an object that is given with its handler, in a `Handled`."""

    def export(self, obj: Any, context: StateContext) -> object:
        """The tree of tensors, values and other objects that stands for the object in a checkpoint."""

    def prepare(self, obj: Any, context: LoadContext) -> Restore | None:
        """Tell the context what to read, without changing the object yet. None if there is nothing to restore."""


class Handler(Handling, Protocol):
    """Saves and loads one kind of object. One handler serves all calls, so what it learns belongs in the context.

    Two members are optional. A true `has_own_keys` says that its objects choose their own keys, so it is asked even
    at places that `select` does not name. `before_walk(context)` is called before any object of a state is looked at.
    """

    def matches(self, obj: Any, context: StateContext) -> bool: ...


@dataclass(frozen=True, slots=True)
class Handled:
    """An object in a state, with the handler that it is to go through."""

    obj: object
    handler: Handling


HANDLERS = Registry[Handler]("handlers")


def register_handler(handler: Handler) -> None:
    """Teach ckpt to save and load a kind of object. Call it on every rank, before a save or a load.

    An object with `state_dict` and `load_state_dict` needs no handler. Your handlers are asked before ckpt's own, and
    a later one before an earlier one.

    Args:
        handler: An instance with three methods. `matches(obj, context)` says whether it handles an object.
            `export(obj, context)` returns what to store for the object, which is anything that a state may hold.
            `prepare(obj, context)` tells the context what to read, without changing the object, and returns a function
            that restores the object once all data has been read, or `None`.

    Raises:
        CheckpointError: If `handler` is a class rather than an instance, or lacks one of the three methods.
    """
    if isinstance(handler, type):
        raise CheckpointError(f"register_handler takes an instance. Pass {handler.__name__}(), not the class.")
    if lacking := [name for name in ("matches", "export", "prepare") if not callable(getattr(handler, name, None))]:
        raise CheckpointError(f"A handler has matches, export and prepare, and {handler!r:.80} lacks {lacking[0]}.")
    HANDLERS.add(handler)
