"""Where a Trainer is in its data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ckpt.interop.huggingface.prepared import Passes
from ckpt.interop.trainers import loaders
from ckpt.state.handler import Restore
from ckpt.state.handlers.data.tracked import go_on_after
from ckpt.state.handlers.data.tracker import track
from ckpt.state.live import StateContext
from ckpt.state.load_context import LoadContext
from ckpt.state.tree import PerRank


@dataclass(frozen=True)
class Place:
    epoch: int = 0
    batches: int = 0
    """How many of that epoch are done."""


class TrainingData:
    """Handles a `Place`, with the position of the training's loader.

    Args:
        batch: The samples in one batch of all ranks.
        accumulation: The batches in one step.
    """

    def __init__(self, loader: Any, batch: int, accumulation: int) -> None:
        self._loader, self._batch, self._accumulation = loader, batch, accumulation
        self._passes, self._is_tracked = Passes.of(loader), False
        if self._passes is None and loaders.can_track(loader):
            self._is_tracked = bool(track(loader))
        self._saved: dict[str, Any] | None = None
        self._is_exact = False
        self.place: Place | None = None
        """After a load, the saved place, unless the batches have changed so that it means nothing."""

    @property
    def can_skip(self) -> bool:
        """Whether `go_on_after` works, which leaves the random state as the unbroken run has it."""
        return self._passes is not None or self._is_tracked

    def export(self, place: Place, context: StateContext) -> PerRank[Any]:
        is_over, own = not place.batches, None
        if self._passes is not None:
            own = self._passes.position(self._loader, is_over)
        elif self._is_tracked:
            own = loaders.position(self._loader, is_over)
        kind = "prepared" if self._passes else "plain"
        return PerRank({"place": (place.epoch, place.batches), "sizes": self._sizes(), kind: own})

    def prepare(self, _: object, context: LoadContext) -> Restore | None:
        saved = context.value_of() if context.has_value() else None
        if not isinstance(saved, dict) or "place" not in saved:
            return None
        own, restore = saved.get("prepared" if self._passes else "plain"), None
        is_same_size = tuple(saved["sizes"]) == self._sizes()
        if own is not None and is_same_size:
            prepare = self._passes.prepare if self._passes else loaders.exact_restore
            restore = prepare(self._loader, own, context)

        def restore_all() -> None:
            self._saved, self.place = own, Place(*saved["place"]) if is_same_size else None
            if restore is not None:
                restore()
            self._is_exact = restore is not None and (self._passes is None or self._passes.resumed_at is not None)
            keeps_order = self._passes is not None and self._passes.keeps_order(self._loader, own)
            batch, accumulation, _, samples = saved["sizes"]
            before, now = batch * accumulation, self._batch * self._accumulation
            has_same_samples = before == now and (keeps_order or not saved["place"][1])
            is_kept = (context.same_ranks and is_same_size) or has_same_samples
            if not is_kept or samples != self._sizes()[3]:
                context.warn(loaders.inexact(before, now))

        return restore_all

    def go_on_after(self, batches: int) -> None:
        """Have the loader's next pass leave out so many batches."""
        if self._is_exact and self.place is not None and self.place.batches == batches:
            return
        if self._passes is not None:
            self._passes.go_on_after(batches, self._saved)
        else:
            go_on_after(self._loader, batches, self._saved)

    def _sizes(self) -> tuple[int, int, int | None, int | None]:
        return self._batch, self._accumulation, _length(self._loader), _length(getattr(self._loader, "dataset", None))


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except TypeError:
        return None
