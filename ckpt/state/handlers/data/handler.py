"""A loader, a sampler or a stream that stands anywhere in a state, as in a manager's `extra`."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any

from torch.utils import data

from ckpt.core.compat import loaders
from ckpt.core.values import has_codec
from ckpt.state.handler import Restore
from ckpt.state.handlers.data import messages, streams
from ckpt.state.handlers.data.generators import undoing_global_draws
from ckpt.state.handlers.data.samplers import Samplers
from ckpt.state.handlers.data.tracked import TrackedPosition, is_tracked_position
from ckpt.state.handlers.data.tracker import tracker_of
from ckpt.state.handlers.stateful import StatefulHandler
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.sampler import ElasticSampler
from ckpt.state.tree import PerRank, is_stateful

_STATEFUL = StatefulHandler()


class DataHandler:
    """Handles whatever can be iterated and has a state, which is then taken to be a position in a rank's own data.

    Equal states on all ranks prove nothing here: "14 samples are done" means other samples on another rank count.
    """

    def matches(self, obj: Any, context: StateContext) -> bool:
        if isinstance(obj, data.DataLoader):
            return is_stateful(obj) or not has_codec(type(obj))
        is_iterable = hasattr(type(obj), "__iter__") or hasattr(type(obj), "__next__")
        return is_iterable and is_stateful(obj) and not isinstance(obj, Collection)

    def export(self, obj: Any, context: StateContext) -> object:
        if context.is_trial and isinstance(obj, data.DataLoader):
            return None  # Asking for its state may start its workers, and draw a seed.
        if _keeps_no_position(obj):
            return TrackedPosition().export(obj, context)
        state = _STATEFUL.export(obj, context)
        # Its tensors are the states of generators, which are not replicas of another rank's.
        return PerRank(state) if context.path and loaders.is_stateful_dataloader(obj) else state

    def prepare(self, obj: Any, context: LoadContext) -> Restore | None:
        if _keeps_no_position(obj):
            return TrackedPosition().prepare(obj, context)
        if not (context.is_selected and context.has_value()):
            if context.saved.has(context.path):
                self._warn(obj, None, context)
            return _STATEFUL.prepare(obj, context)
        saved, kind = context.value_of(), streams.kind_of(obj)
        if is_tracked_position(saved):
            raise messages.other_loader(context, obj)
        if type(obj) is ElasticSampler:
            obj.check_state(saved)
        if kind is not None and not context.same_ranks and kind.is_split(streams.dataset_of(obj)):
            context.warn(
                f"{context.key!r} was split among {context.saved.manifest.world_size} ranks, and its position would "
                f"skip samples on {context.size}. So it begins its epoch again, and repeats what was done of it. To go "
                "on exactly, resume on as many ranks."
            )
            return partial(streams.restore_epoch, obj, saved)
        self._warn(obj, saved, context)
        restore = _STATEFUL.prepare(obj, context) if kind is None else partial(streams.load, obj, saved)
        return partial(_begin_unseen, obj, restore) if restore and loaders.is_stateful_dataloader(obj) else restore

    def _warn(self, obj: Any, saved: Any, context: LoadContext) -> None:
        streams.warn_of_losses(obj, saved, context)
        is_elastic = isinstance(obj, ElasticSampler)
        if loaders.is_stateful_dataloader(obj):
            samplers = Samplers(obj)
            is_elastic = samplers.elastic is not None and not (saved and loaders.batches_to_replay(saved))
            if samplers.forget_their_order:
                context.warn(
                    f"{context.key!r} goes on in another order, since its {type(samplers.inner).__name__} keeps no "
                    "state. Samples are repeated and skipped. Give it to a CheckpointManager as dataloader=, or put a "
                    "plain DataLoader in its extra=."
                )
        if not context.same_ranks and not is_elastic:
            context.warn(
                f"{context.key!r} is a position in the data of {context.saved.manifest.world_size} ranks, and is "
                f"loaded on {context.size}. If the ranks share the data out, samples are skipped or repeated. Resume "
                "on as many ranks, or use a ckpt.ElasticSampler from the start of a run."
            )


def _begin_unseen(loader: Any, restore: Restore) -> None:
    """Restore a StatefulDataLoader, and make the iterator that its next `iter` returns.

    Making an iterator draws a seed, which the unbroken run does not do here, so the draw is undone.
    """
    restore()
    with undoing_global_draws():
        loader.state_dict()


def _keeps_no_position(obj: object) -> bool:
    """Whether this is a loader whose position ckpt has to keep for it."""
    return isinstance(obj, data.DataLoader) and (tracker_of(obj) is not None or not is_stateful(obj))
