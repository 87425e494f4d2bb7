"""The position of a data loader, restored without touching the random streams that the training uses."""

from __future__ import annotations

import contextlib
import gc
import logging
import warnings
import weakref
from functools import partial
from typing import Any

import torch
from torch.utils import data

from ckpt.core.compat import loaders
from ckpt.core.errors import CheckpointError, CheckpointWarning
from ckpt.core.values import encode_value, has_codec
from ckpt.state.handler import Handled, Restore
from ckpt.state.handlers.data import messages, streams
from ckpt.state.handlers.data.samplers import Samplers
from ckpt.state.handlers.data.tracked import TrackedPosition, check_trackable, is_tracked_position, position
from ckpt.state.handlers.data.tracker import track, tracker_of, untrack
from ckpt.state.handlers.rng import get_rng_state, set_rng_state
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.sampler import STATE_TAG, ElasticSampler
from ckpt.state.tree import PerRank, is_stateful, leaves_of

log = logging.getLogger("ckpt")

_REPLAYABLE = (data.SequentialSampler, data.DistributedSampler, list, tuple, range)


def position_of(loader: Any) -> Handled:
    """What stands for a loader in a state. Raises now, and not at the resume, if its position cannot be restored."""
    if tracker_of(loader) is not None:
        return Handled(loader, ReplacedPosition() if is_stateful(loader) else TrackedPosition())
    if not is_stateful(loader):
        raise CheckpointError(
            f"dataloader= cannot restore the position of a {type(loader).__name__}. Pass the DataLoader itself, and "
            "any further ones in extra=, or give this object state_dict() and load_state_dict()."
        )
    return Handled(loader, LoaderPosition(loader) if loaders.is_stateful_dataloader(loader) else OwnPosition())


def track_loaders(loader: Any, extra: Any) -> dict[str, Any]:
    """Begin to keep the positions of a manager's loaders that cannot keep their own. Returns those, by key."""
    given = {key: value for _, key, value in leaves_of({"dataloader": loader, "extra": extra})}
    found = {
        key: value
        for key, value in given.items()
        if isinstance(value, data.DataLoader) and not is_stateful(value) and not has_codec(type(value))
    }
    if loaders.is_stateful_dataloader(loader) and Samplers(loader).forget_their_order:
        found["dataloader"] = loader
    _check_read_ahead(given)
    for key, value in found.items():
        check_trackable(value, key)
    for value in found.values():
        track(value)
    for value in given.values():
        streams.adopt(value)
    return found


def _check_read_ahead(given: dict[str, Any]) -> None:
    """Warn of a sampler that the manager was given without the loader whose workers draw from it."""
    samplers = {key: value for key, value in given.items() if isinstance(value, data.Sampler) and is_stateful(value)}
    for loader in (one for one in gc.get_objects() if issubclass(type(one), data.DataLoader)) if samplers else ():
        if getattr(loader, "num_workers", 0) and not any(loader is value for value in given.values()):
            for key in (key for key, sampler in samplers.items() if sampler is Samplers(loader).stateful):
                message = f"{key!r} is ahead of the training by what its loader's workers prefetch, so a resume skips"
                warnings.warn(f"{message} samples. Pass the loader as dataloader=.", CheckpointWarning, stacklevel=4)


def check_positions(tracked: dict[str, Any]) -> None:
    """Raise what a save of these loaders' positions would raise."""
    for key, loader in tracked.items():
        if tracker_of(loader) is not None:
            encode_value(position(loader, key), key)


class ReplacedPosition(TrackedPosition):
    """Handles a StatefulDataLoader that is tracked because of its sampler. It can still load a state of its own."""

    def prepare(self, loader: Any, context: LoadContext) -> Restore | None:
        if not context.has_value() or is_tracked_position(context.value_of()):
            return super().prepare(loader, context)
        restore = LoaderPosition(loader).prepare(loader, context)
        return lambda: (untrack(loader), restore and restore())  # type: ignore[func-returns-value]


class OwnPosition:
    """Handles a loader of which nothing is known but that it has a state."""

    def export(self, loader: Any, context: StateContext) -> PerRank[Any]:
        return PerRank(loader.state_dict())

    def prepare(self, loader: Any, context: LoadContext) -> Restore | None:
        if not context.has_value():
            context.report_missing()
            return None
        return self._prepare(loader, context, context.value_of())

    def _prepare(self, loader: Any, context: LoadContext, saved: Any) -> Restore:
        if not context.same_ranks and not (isinstance(saved, dict) and STATE_TAG in saved):
            raise messages.other_rank_count(context)
        streams.warn_of_losses(loader, saved, context)
        return partial(streams.load, loader, saved)


class LoaderPosition(OwnPosition):
    """Handles one StatefulDataLoader."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        batches = loader.batch_sampler
        self._sampler = loader.sampler if batches is None else getattr(batches, "sampler", batches)
        self._counts_epochs = loader.dataset if streams.kind_of(loader) else self._sampler
        if loader.num_workers and not getattr(loader, "in_order", True):
            raise CheckpointError("A dataloader with in_order=False has no position to restore. Pass in_order=True.")

    def export(self, loader: Any, context: StateContext) -> PerRank[Any]:
        begun = loaders.has_begun(loader)
        return PerRank(
            {
                "loader": self._loader.state_dict() if begun else self._loader.next_iter_state,
                "settings": self._settings(),
                "generators": [generator.get_state() for generator in self._generators()],
                "epoch": getattr(self._counts_epochs, "epoch", None),
                "sampler": self._sampler.state_dict() if isinstance(self._sampler, ElasticSampler) else None,
            }
        )

    def _prepare(self, loader: Any, context: LoadContext, saved: Any) -> Restore:
        if not isinstance(saved, dict) or "loader" not in saved:
            raise messages.other_loader(context, loader)
        state, settings = saved["loader"], self._settings()
        if loaders.has_begun(loader):
            log.warning("The dataloader's position applies to its next iter(). An iterator made earlier ignores it.")
        elastic = None
        if isinstance(self._sampler, ElasticSampler) and saved["sampler"] is not None:
            # A loader with workers remembers the sampler as of its last batch, which is before a dropped remainder.
            in_pass = state is not None and not loaders.has_finished(state)
            elastic = (_sampler_state_in(state) if in_pass else None) or saved["sampler"]
            self._sampler.check_state(elastic)
        if context.same_ranks and saved["settings"] == settings:
            if state is not None and not self._knows_its_place():
                context.warn(
                    f"The dataloader's {type(self._sampler).__name__} has no state_dict, so it is replayed up to the "
                    "saved position. That is right only if it gives the same order again."
                )
            streams.warn_of_losses(loader, state, context)
            return partial(self._continue, saved, elastic)
        if elastic is not None and not (state and loaders.batches_to_replay(state)):
            return partial(self._deal_again, elastic, state is None or loaders.has_finished(state))
        if elastic is not None:
            raise CheckpointError(
                "The dataloader was saved between two of its snapshots, so it can only go on with the same ranks and "
                f"settings. Use snapshot_every_n_steps=1, {messages.afresh(context)}."
            )
        raise messages.other_settings(context, saved["settings"], settings)

    def _continue(self, saved: Any, elastic: dict[str, Any] | None) -> None:
        loader, sampler, state = self._loader, self._sampler, saved["loader"]
        if isinstance(sampler, ElasticSampler):
            if state is None and elastic is not None:
                # Not begun since it was built or dealt again. At the very start there is no pass to go on with.
                self._deal_again(elastic, finished=elastic["position"] == elastic["first"])
            # A loader in a reference cycle is collected queues first, and then waits 5 s for each of its workers.
            sampler.when_leaving_restored_pass(partial(_skip_restored_pass, weakref.ref(loader)))
        elif saved["epoch"] is not None and hasattr(self._counts_epochs, "set_epoch"):
            self._counts_epochs.set_epoch(saved["epoch"])
        else:
            streams.restore_epoch(loader, state)
        loader.load_state_dict(state or {})
        if state is not None:
            # Making an iterator draws a seed, which the unbroken run does not do here. So it is made now, for the
            # next `iter` to return, and the draw is undone.
            random_state = get_rng_state()
            loader.state_dict()
            set_rng_state(random_state)
            if self._is_spent(state):
                messages.log_spent_pass()
            if isinstance(sampler, ElasticSampler) and loaders.has_finished(state):
                sampler.end_restored_pass()
        for generator, generator_state in zip(self._generators(), saved["generators"], strict=True):
            generator.set_state(generator_state)

    def _deal_again(self, elastic: dict[str, Any], finished: bool) -> None:
        """Begin a new iterator at the saved position, with whatever ranks, workers and batch size there are now."""
        self._loader.load_state_dict({})
        self._sampler.load_state_dict(elastic)
        if finished:
            self._sampler.end_restored_pass()

    def _is_spent(self, state: dict[str, Any]) -> bool:
        if isinstance(self._loader.dataset, data.IterableDataset) or loaders.has_finished(state):
            return False
        with contextlib.suppress(TypeError):  # A sampler need not have a length.
            return loaders.batches_taken(self._loader) >= len(self._loader)
        return False

    def _knows_its_place(self) -> bool:
        kind = type(self._sampler)
        return (
            isinstance(self._loader.dataset, data.IterableDataset)  # torchdata warns if it has to replay one.
            or isinstance(self._sampler, _REPLAYABLE)
            or is_stateful(self._sampler)
            or is_stateful(self._loader.batch_sampler)
            or kind.__module__.startswith("torchdata.")
        )

    def _generators(self) -> list[torch.Generator]:
        candidates = self._loader.generator, getattr(self._sampler, "generator", None)
        return [generator for generator in candidates if isinstance(generator, torch.Generator)]

    def _settings(self) -> dict[str, object]:
        loader, sampler = self._loader, self._sampler
        is_stream = isinstance(loader.dataset, data.IterableDataset)
        return {
            "the sampler": type(sampler).__name__,
            "the number of samples": None
            if is_stream or not hasattr(loader.dataset, "__len__")
            else len(loader.dataset),
            "batch_size": getattr(loader.batch_sampler, "batch_size", None),
            "num_workers": loader.num_workers,
            "the number of generators": len(self._generators()),
            **{f"the sampler's {name}": getattr(sampler, name, None) for name in ("num_replicas", "rank", "seed")},
        }


def _skip_restored_pass(reference: weakref.ref[Any]) -> None:
    if (loader := reference()) is not None:
        loaders.skip_restored_pass(loader)


def _sampler_state_in(state: object) -> dict[str, Any] | None:
    """The sampler's state as of the last batch that the training took. The sampler itself is ahead, by the prefetch."""
    if not isinstance(state, dict):
        return None
    return state if STATE_TAG in state else next(filter(None, map(_sampler_state_in, state.values())), None)
