"""The position of a host's DataLoader. With other ranks or batches, it is kept as a number of samples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.utils import data

from ckpt.core.errors import CheckpointError
from ckpt.state.handler import Restore
from ckpt.state.handlers.data import tracked
from ckpt.state.handlers.data.passes import Progress
from ckpt.state.handlers.data.samplers import Samplers
from ckpt.state.load_context import LoadContext
from ckpt.state.tree import is_stateful

Position = dict[str, Any]


def can_track(loader: object) -> bool:
    """Whether this is a DataLoader on a map-style dataset, which keeps no position of its own."""
    if not isinstance(loader, data.DataLoader) or is_stateful(loader):
        return False
    try:
        tracked.check_trackable(loader, "")
    except CheckpointError:
        return False
    return True


def position(loader: Any, is_over: bool, taken: int | None = None) -> Position:
    """A tracked loader's position, corrected by the host: whether the pass `is_over`, or the batches `taken`."""

    def adjust(progress: Progress) -> Progress:
        return replace(progress, is_over=True) if is_over else progress if taken is None else progress.back_to(taken)

    return tracked.position(loader, "dataloader", adjust)


def exact_restore(loader: Any, saved: Position | None, context: LoadContext) -> Restore | None:
    """What restores the saved position exactly, or None if the loader, the ranks or the batches have changed."""
    if saved is None or not tracked.is_alike(saved, loader, context):
        return None
    return tracked.TrackedPosition().prepare(loader, context.child("position", given=saved))


def has_same_order(loader: Any, saved: Position | None) -> bool:
    """Whether the ranks' batches would together be the saved pass's samples, in its order."""
    if saved is None or saved["draws"] is None:
        return False
    settings, samplers = tracked.saved_settings(saved), Samplers(loader)
    same: Callable[[str], bool] = lambda name: settings.get(name) == samplers.settings().get(name)  # noqa: E731
    return bool(
        settings["the number of samples"] == len(loader.dataset)
        and settings["the sampler"].endswith(f" {type(samplers.inner).__name__}")
        and type(samplers.inner).__module__.startswith(("torch.", "accelerate.", "lightning."))
        and all(map(same, ("the number of generators", "the sampler's shuffle")))
    )


def inexact(saved_batch: int | None, batch: int | None) -> str:
    """The warning for a position that could not be kept."""
    sizes = f"A batch had {saved_batch} samples over all ranks, and has {batch} now. " if saved_batch != batch else ""
    return (
        f"The dataloader cannot keep its position, since its ranks or settings have changed. {sizes}So some samples "
        "are repeated or skipped. To go on exactly, resume with the ranks and the batch size that saved."
    )
