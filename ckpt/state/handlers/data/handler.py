"""A loader, a sampler or a stream that stands anywhere in a state, as in a manager's `extra`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch.utils import data

from ckpt.core.compat import loaders
from ckpt.core.values import has_codec
from ckpt.state.handler import Restore
from ckpt.state.handlers.data.samplers import Samplers
from ckpt.state.handlers.data.tracked import TrackedPosition
from ckpt.state.handlers.data.tracker import tracker_of
from ckpt.state.handlers.stateful import StatefulHandler
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.sampler import ElasticSampler
from ckpt.state.tree import PerRank, is_stateful


class DataHandler(StatefulHandler):
    """Handles whatever can be iterated and has a state, which is then taken to be a position in a rank's own data.

    Equal states on all ranks prove nothing here: "14 samples are done" means other samples on another rank count.
    """

    def matches(self, obj: Any, context: StateContext) -> bool:
        if isinstance(obj, data.DataLoader):
            return is_stateful(obj) or not has_codec(type(obj))
        is_iterable = hasattr(type(obj), "__iter__") or hasattr(type(obj), "__next__")
        return is_iterable and is_stateful(obj) and not isinstance(obj, Collection)

    def export(self, obj: Any, context: StateContext) -> object:
        if _keeps_no_position(obj):
            return TrackedPosition().export(obj, context)
        state = super().export(obj, context)
        # Its tensors are the states of generators, which are not replicas of another rank's.
        return PerRank(state) if loaders.is_stateful_dataloader(obj) else state

    def prepare(self, obj: Any, context: LoadContext) -> Restore:
        if _keeps_no_position(obj):
            return TrackedPosition().prepare(obj, context) or (lambda: None)
        if context.saved.has(context.path) or context.has_value():
            self._warn(obj, context)
        return super().prepare(obj, context)

    def _warn(self, obj: Any, context: LoadContext) -> None:
        samplers = Samplers(obj) if loaders.is_stateful_dataloader(obj) else None
        if samplers is not None and samplers.forget_their_order:
            context.warn(
                f"{context.key!r} goes on in another order, since its {type(samplers.inner).__name__} keeps no state. "
                "Samples are repeated and skipped. Give it to a CheckpointManager as dataloader=, which keeps the order."
            )
        is_elastic = isinstance(obj, ElasticSampler) or (samplers is not None and samplers.elastic is not None)
        if not context.same_ranks and not is_elastic:
            context.warn(
                f"{context.key!r} is a position in the data of {context.saved.manifest.world_size} ranks, and is loaded "
                f"on {context.size}. If the ranks share the data out, samples are skipped or repeated. Resume on as "
                "many ranks, or use a ckpt.ElasticSampler from the start of a run."
            )


def _keeps_no_position(obj: object) -> bool:
    return isinstance(obj, data.DataLoader) and (tracker_of(obj) is not None or not is_stateful(obj))
