"""Saves and restores the position of a DataLoader that keeps none itself."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils import data

from ckpt.core.errors import CheckpointError
from ckpt.state.handler import Restore
from ckpt.state.handlers.data import messages
from ckpt.state.handlers.data.draws import Draws
from ckpt.state.handlers.data.generators import GLOBAL_GENERATORS, set_states, states_of, undoing_global_draws
from ckpt.state.handlers.data.passes import Progress, prefetch_of
from ckpt.state.handlers.data.samplers import Samplers
from ckpt.state.handlers.data.tracker import is_spent, track, tracker_of
from ckpt.state.handlers.data.workers import pack, unpack
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.tree import PerRank, is_stateful

log = logging.getLogger("ckpt")

_TAG = "tracked_loader"
AFTER_BATCHES = "after_batches"
"""The one entry of a position that is known only as a number of batches."""


def is_tracked_position(saved: object) -> bool:
    return isinstance(saved, dict) and _TAG in saved


def is_alike(saved: dict[str, Any], loader: Any, context: LoadContext) -> bool:
    """Whether a position was saved with the ranks and the settings that the loader has now."""
    return bool(context.same_ranks and saved[_TAG] == _settings(loader))


def saved_settings(saved: dict[str, Any]) -> dict[str, Any]:
    return dict(saved[_TAG])


def check_trackable(loader: Any, key: str) -> None:
    kind = type(loader).__name__
    if isinstance(loader.dataset, data.IterableDataset):
        raise CheckpointError(
            f"{key!r} is a {kind} on an IterableDataset, whose position it cannot restore. Use torchdata's "
            "StatefulDataLoader (pip install torchdata), which takes the same arguments."
        )
    if tracker_of(loader) is None and not type(loader).__iter__.__module__.startswith(("torch.", "torchdata.")):
        raise CheckpointError(
            f"{key!r} is a {kind} with an __iter__ of its own, which may read ahead or leave batches out, so its "
            "position is unknown. Give the manager a plain DataLoader, and do that work in your loop over it."
        )
    if loader.num_workers and not loader.in_order:
        raise CheckpointError(f"{key!r} has in_order=False, and so has no position to restore. Pass in_order=True.")


def position(loader: Any, key: str, adjust: Callable[[Progress], Progress] = lambda same: same) -> dict[str, Any]:
    check_trackable(loader, key)
    if (tracker := tracker_of(loader)) is None:
        raise CheckpointError(
            f"{key!r} is a {type(loader).__name__}, which keeps no position. Give it to a CheckpointManager, as "
            "dataloader= or in extra=, when you build that. Or use torchdata's StatefulDataLoader."
        )
    progress, samplers = adjust(tracker.progress(loader) or Progress(is_over=True)), Samplers(loader)
    draws, elastic = progress.draws, None
    if samplers.elastic is not None:
        elastic = samplers.elastic.state_dict() if progress.is_over or not draws else draws.state_after(progress.taken)
    workers_go_on = loader.persistent_workers or not progress.is_over
    return {
        _TAG: _settings(loader),
        "taken": progress.taken,
        "is_over": progress.is_over,
        "is_spent": is_spent(loader, progress),
        "is_dropped": not progress.is_over and tracker.is_dropped(),
        "is_ambiguous": tracker.is_ambiguous(),
        "draws": draws.record() if draws and elastic is None else None,
        "elastic": elastic,
        "epochs": samplers.epochs(),
        "generators": states_of(samplers.generators),
        "dataset": loader.dataset.state_dict() if is_stateful(loader.dataset) else None,
        "num_workers": loader.num_workers,
        "seed": progress.seed if workers_go_on else None,
        "workers": {worker: unpack(report) for worker, report in progress.reports.items() if workers_go_on},
    }


def go_on_after(loader: Any, batches: int, saved: dict[str, Any] | None) -> None:
    """Begin a pass after so many batches, which are not read. It has the saved pass's order, where that can be."""
    samplers, record = Samplers(loader), saved and saved["draws"]
    generators = [*GLOBAL_GENERATORS, *samplers.generators]
    with undoing_global_draws():
        if record and len(states := record["at_first_draw"] or record["start"]["random"]) == len(generators):
            set_states(generators, states)
        draws = Draws(samplers, prefetch_of(loader))
        draws.begin()
        for _ in range(batches):
            next(draws, None)
    track(loader).restore(Progress(draws, taken=draws.count))


class TrackedPosition:
    """Handles a DataLoader on a map-style dataset. A resume draws the pass's indices again, and reads no sample."""

    def export(self, loader: Any, context: StateContext) -> PerRank[Any]:
        return PerRank(position(loader, context.key))

    def prepare(self, loader: Any, context: LoadContext) -> Restore | None:
        check_trackable(loader, context.key)
        if not context.has_value():
            context.report_missing()
            return None
        if isinstance(saved := context.value_of(), dict) and AFTER_BATCHES in saved:
            return partial(go_on_after, loader, saved[AFTER_BATCHES], None)
        if not is_tracked_position(saved):
            raise messages.other_loader(context, loader)
        samplers, settings = Samplers(loader), _settings(loader)
        fits = is_alike(saved, loader, context)
        if samplers.elastic is not None and saved["elastic"] is not None:
            samplers.elastic.check_state(saved["elastic"])
        elif not fits and not _fits_any_layout(saved, samplers, context):
            raise messages.other_settings(context, saved[_TAG], settings)
        if saved["is_ambiguous"]:
            context.warn(
                f"Two passes over {context.key!r} had begun when it was saved. It goes on after the one that was used "
                "last, and the rest of the other is skipped. Use a second DataLoader to evaluate in mid-pass."
            )
        return partial(self._restore, loader, context, saved, fits)

    def _restore(self, loader: Any, context: LoadContext, saved: dict[str, Any], is_alike: bool) -> None:
        samplers = Samplers(loader)
        if saved["dataset"] is not None and is_stateful(loader.dataset):
            loader.dataset.load_state_dict(saved["dataset"])
        progress = Progress(taken=saved["taken"] if is_alike else 0, is_over=saved["is_over"])
        with undoing_global_draws():
            if samplers.elastic is not None:
                samplers.elastic.load_state_dict(saved["elastic"])
                if progress.is_over:
                    samplers.elastic.end_restored_pass()
                else:
                    progress.draws = Draws(samplers, prefetch_of(loader), progress.taken)
                    progress.draws.begin()
            elif is_alike and saved["draws"] is not None and not (progress.is_over and samplers.are_torchs):
                progress.draws = Draws(samplers, prefetch_of(loader))
                if not progress.draws.replay(saved["draws"], progress.taken):
                    context.warn(
                        f"The {type(samplers.unbatched).__name__} of {context.key!r} did not give the order again that "
                        "it gave before the save, so samples may be repeated or skipped. Build it as it was then, or "
                        "give it a state_dict() and load_state_dict() that hold its order and its place in it."
                    )
            elif not is_alike and not progress.is_over:  # Its last batch was taken, so the rest is empty in any layout.
                progress.taken = len(loader)
                progress.draws = Draws(samplers, prefetch_of(loader), progress.taken)
            if samplers.elastic is None and samplers.epochs() != saved["epochs"]:
                samplers.set_epochs(saved["epochs"])
            if context.same_ranks and len(saved["generators"]) == len(samplers.generators):
                set_states(samplers.generators, saved["generators"])
        if progress.draws is not None:
            progress.draws.accept_epochs()
        progress.seed = saved["seed"] if context.same_ranks else None
        if is_alike and saved["num_workers"] == loader.num_workers:
            progress.reports = {worker: pack(state) for worker, state in saved["workers"].items()}
        elif any(state["dataset"] is not None for state in saved["workers"].values()):
            context.warn(f"The workers of {context.key!r} have changed, so their datasets' states are not restored.")
        elif saved["workers"]:
            log.warning("The workers of %r have changed, so they get new random streams.", context.key)
        if saved.get("is_dropped") and not any(epoch is not None for epoch in saved["epochs"]):
            messages.log_dropped_pass(context)
        elif not progress.is_over and is_spent(loader, progress):
            messages.log_spent_pass()
        track(loader).restore(progress)


def _fits_any_layout(saved: dict[str, Any], samplers: Samplers, context: LoadContext) -> bool:
    """Whether a position holds on other ranks and batch sizes too.

    It does between two passes of torch's samplers, whose position is then only their epoch and their generators.
    """
    return bool(
        (saved["is_over"] or saved.get("is_spent"))
        and samplers.are_torchs
        and saved[_TAG]["the sampler"] == samplers.settings()["the sampler"]
        and len(saved["generators"]) == len(samplers.generators)
        and (context.same_ranks or not samplers.generators)
    )


def _settings(loader: Any) -> dict[str, object]:
    samples = len(loader.dataset) if hasattr(loader.dataset, "__len__") else None
    return {"the number of samples": samples, **Samplers(loader).settings()}
