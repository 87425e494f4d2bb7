"""Keeps the position of a DataLoader, which itself neither knows its iterators nor can begin in the middle of a pass.

So a loader that is tracked becomes an instance of a subclass, as a module does under `fully_shard`. The subclass
overrides `__iter__`, and gives the same batches and the same random streams. No class or function is changed.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from dataclasses import replace
from typing import Any

from ckpt.core.compat import loaders
from ckpt.core.errors import CheckpointError, CheckpointWarning
from ckpt.state.handlers.data.passes import Pass, Progress
from ckpt.state.handlers.data.samplers import Samplers
from ckpt.state.tree import is_stateful

_TRACKER = "_ckpt_tracker"


class Tracker:
    """The passes over one loader. It does not refer to the loader, whose workers would else outlive it."""

    def __init__(self, loader: Any) -> None:
        self.loader_class: Any = type(loader)
        self.loads = 0
        self._latest: Progress | None = None
        self._restored: Progress | None = None
        self._resumed: tuple[Progress, int] | None = None
        """The pass that went on from a restored one, and how many batches it had given by then."""
        self._persistent: Pass | None = None
        self._iterators: weakref.WeakSet[Batches] = weakref.WeakSet()
        self._unseen = [(weakref.ref(one), loaders.batches_given(one)) for one in loaders.iterators_over(loader)]

    def begin(self, loader: Any) -> Pass:
        """What `iter(loader)` does: go on with the restored pass, or begin one."""
        restored, self._restored = self._restored, None
        if self._resumed is not None and not self._is_left(loader, self._resumed[0]):
            _warn_of_peek(loader, *self._resumed)
        if restored is not None and self._is_left(loader, restored):
            _warn_of_dropped_rest(loader, restored)
            restored = replace(restored, is_over=True)
        if self._persistent is not None:
            (current := self._persistent).begin_again()
        else:
            goes_on = restored is not None and (not restored.is_over or (loader.persistent_workers and restored.seed))
            current = Pass(loader, restored if goes_on else None)
            self._persistent = current if loader.persistent_workers else None
        self._latest = current.progress
        self._resumed = (current.progress, restored.taken) if restored and not restored.is_over else None
        return current

    def note_use(self, iterator: Batches) -> None:
        self._iterators.add(iterator)
        self._latest = iterator.progress

    def progress(self, loader: Any) -> Progress | None:
        """The pass that was used last, or None before the first."""
        if any((one := seen()) is not None and loaders.batches_given(one) != given for seen, given in self._unseen):
            raise CheckpointError(
                "The training uses an iterator that was made before the manager got its DataLoader, so the position "
                "is unknown. Build the manager first, and call iter(loader) after that."
            )
        if self._latest is not None and self._is_left(loader, self._latest):
            return replace(self._latest, is_over=True)
        return self._latest

    def is_ambiguous(self) -> bool:
        """Whether the latest pass has ended while an earlier one is still open, as after an evaluation in mid-pass."""
        still_open = self._still_open()
        return bool(still_open) and self._latest not in still_open

    def is_dropped(self) -> bool:
        """Whether the program has let go of the latest pass before its end, as `break`, `zip` and `islice` do."""
        return self._latest is not self._restored and self._latest not in self._still_open()

    def restore(self, progress: Progress | None) -> None:
        self._latest = self._restored = progress
        self._persistent = self._resumed = None
        self._iterators.clear()
        self.loads += 1

    def accept_epochs(self) -> None:
        """Take the samplers' epochs as the restored pass's own, after a trainer has set them for that pass."""
        if self._restored is not None and self._restored.draws is not None:
            self._restored.draws.accept_epochs()

    def _still_open(self) -> list[Progress]:
        return [iterator.progress for iterator in self._iterators if not iterator.progress.is_over]

    def _is_left(self, loader: Any, progress: Progress) -> bool:
        """Whether the program has no iterator over this pass, and has set another epoch."""
        if progress.is_over or progress.draws is None or progress in self._still_open():
            return False
        return progress.draws.epochs != Samplers(loader).epochs()


class Batches:
    """What `iter(loader)` returns. After a load it goes on from the loaded position."""

    def __init__(self, loader: Any, tracker: Tracker) -> None:
        self._loader, self._tracker = loader, tracker
        self._pass, self._loads = tracker.begin(loader), tracker.loads
        tracker.note_use(self)

    @property
    def progress(self) -> Progress:
        return self._pass.progress

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Any:
        if self._loads != self._tracker.loads:
            self._pass, self._loads = self._tracker.begin(self._loader), self._tracker.loads
        self._tracker.note_use(self)
        return next(self._pass)

    def __len__(self) -> int:
        return len(self._loader)


def track(loader: Any) -> Tracker:
    """Keep the loader's position from now on, and for as long as it lives."""
    if (tracker := tracker_of(loader)) is None:
        tracker = vars(loader)[_TRACKER] = Tracker(loader)
        loader.__class__ = _tracked_class(tracker.loader_class)
    return tracker


def untrack(loader: Any) -> None:
    loader.__class__ = vars(loader).pop(_TRACKER).loader_class


def tracker_of(loader: object) -> Tracker | None:
    tracker: Tracker | None = getattr(loader, "__dict__", {}).get(_TRACKER)
    return tracker


@functools.cache
def _tracked_class(base: Any) -> type:
    class Tracked(base):  # type: ignore[misc]
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            """Some frameworks rebuild a loader from its type. The new one is of the class that the user chose."""
            return base(*args, **kwargs)

        def __iter__(self) -> Batches:
            return Batches(self, vars(self)[_TRACKER])

        def __reduce_ex__(self, protocol: object) -> Any:
            """Make a copy or a pickle of the loader an instance of the user's class, without the tracker."""
            return object.__new__, (base,), {name: item for name, item in vars(self).items() if name != _TRACKER}

        if is_stateful(base):

            def state_dict(self, *_: object) -> Any:
                raise CheckpointError(
                    f"A {base.__name__} cannot restore the order of torch's random samplers, so the manager keeps this "
                    "one's position in its place. Save and load it through the manager alone."
                )

            load_state_dict = state_dict

    Tracked.__name__, Tracked.__qualname__ = base.__name__, base.__qualname__
    return Tracked


def _warn_of_dropped_rest(loader: Any, progress: Progress) -> None:
    if Samplers(loader).elastic is None and not is_spent(loader, progress):  # An ElasticSampler has warned already.
        message = "The sampler was set to another epoch, which drops the rest of the pass that was restored."
        warnings.warn(f"{message} Count epochs from sampler.epoch.", CheckpointWarning, stacklevel=5)


def _warn_of_peek(loader: Any, resumed: Progress, taken: int) -> None:
    if resumed.taken == taken + 1 and not resumed.is_over and not is_spent(loader, resumed):
        message = "A new pass begins after one batch of the restored one, whose rest is dropped."
        warnings.warn(f"{message} To look at a batch, do so before resume().", CheckpointWarning, stacklevel=5)


def is_spent(loader: Any, progress: Progress) -> bool:
    """Whether the training has got the last batch of a pass."""
    try:
        return progress.taken >= len(loader)
    except TypeError:  # A sampler need not have a length.
        return False
