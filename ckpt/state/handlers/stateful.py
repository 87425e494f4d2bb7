"""Anything with `state_dict` and `load_state_dict`, and random generators."""

from __future__ import annotations

import inspect
from typing import Any

from ckpt.state.handler import Restore
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.tree import accessors, is_stateful


class StatefulHandler:
    def matches(self, obj: Any, context: StateContext) -> bool:
        return is_stateful(obj) and not (isinstance(obj, type) and _needs_an_instance(obj))

    def export(self, obj: Any, context: StateContext) -> object:
        return accessors(obj)[0]()

    def prepare(self, obj: Any, context: LoadContext) -> Restore:
        # An object that was saved as one value needs no template, and making one can have side effects.
        loaded = context.load(None if context.is_selected and context.has_value() else self.export(obj, context))

        def restore() -> None:
            saved = context.saved
            was_read = context.has_value() or any(map(context.is_loaded, saved.keys_under(context.path)))
            if was_read or (
                context.is_selected and any(at[: len(context.path)] == context.path for at in saved.emptied)
            ):
                self.set_state(obj, loaded())

        return restore

    def set_state(self, obj: Any, state: Any) -> None:
        accessors(obj)[1](state)


def _needs_an_instance(cls: Any) -> bool:
    """Whether a class has `state_dict` only for its instances, as `nn.ReLU` has when a configuration names it."""
    try:
        inspect.signature(cls.state_dict).bind()
    except TypeError:
        return True
    return False


def stages_of(obj: Any, context: StateContext, name: str, kind: type) -> list[Any]:
    """The object if it is a `kind`, or the items of a list of such that is called `name`. Otherwise nothing.

    Such a list holds a rank's pipeline stages, and is stored as one object.
    """
    parts = list(obj) if type(obj) in (list, tuple) and context.path[-1:] == (name,) else [obj]
    return parts if all(isinstance(part, kind) for part in parts) else []
