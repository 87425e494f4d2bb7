"""The position of a loader that Accelerate has prepared, which fetches one batch ahead of the training.

The batch that was fetched ahead may have drawn random numbers, as a masking collator does. So a resume goes on two
batches early and discards them, with the random state in which the second was taken.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import DataLoaderAdapter, DataLoaderShard, SeedableRandomSampler

from ckpt.core.compat.loaders import skip_restored_pass
from ckpt.interop.trainers import loaders
from ckpt.state.handler import Restore
from ckpt.state.handlers.data.generators import GLOBAL_GENERATORS, set_states, states_of, undoing_global_draws
from ckpt.state.handlers.data.samplers import Samplers
from ckpt.state.handlers.data.tracked import go_on_after
from ckpt.state.handlers.data.tracker import track
from ckpt.state.load_context import LoadContext

_ATTRIBUTE = "_ckpt_passes"
_DISCARDED = 2


class _Resumed(NamedTuple):
    taken: int
    saved: dict[str, Any] | None
    is_exact: bool


class Passes:
    """Follows the passes over one prepared loader, which holds this object and is given to each method."""

    def __init__(self, loader: Any, born: list[Any] | None) -> None:
        self.taken, self.is_over = 0, True
        """How many batches of the latest pass the training has got, and whether that pass has none left."""
        self.under_way = 0
        """How many passes have begun, and have neither ended nor been dropped, as by leaving their loop."""
        self._iteration = loader.iteration
        self._start: list[Any] = []
        self._before_last: list[Any] = []
        self._own_states: deque[Any] = deque(maxlen=_DISCARDED + 1)
        self._resumed: _Resumed | None = None
        self._born, self._is_early = born, loader.use_stateful_dataloader
        """A StatefulDataLoader begins its first pass early, as it is prepared, and not when the program asks for it."""
        self.is_asked_for = False
        """Whether the program has made an iterator since the last load."""
        base = loader.base_dataloader
        if isinstance(inner := Samplers(base).inner, SeedableRandomSampler) and inner.generator is None:
            inner.generator = torch.Generator(torch.get_default_device())  # It would make one at its first pass.
        self._is_tracked = (
            issubclass(type(loader), DataLoaderShard) and not loader.skip_batches and loaders.can_track(base)
        )
        if self._is_tracked:
            track(base)

    @staticmethod
    def of(loader: Any, born: list[Any] | None = None) -> Passes | None:
        """Begins to watch the loader, by making it an instance of a subclass. None if it is not one of Accelerate's.

        `born` has the states of the global generators from before it was prepared.
        """
        if not issubclass(type(loader), DataLoaderAdapter):
            return None
        if _ATTRIBUTE not in vars(loader):
            vars(loader)[_ATTRIBUTE] = Passes(loader, born)
            kind: Any = type(loader)
            vars(object)["__class__"].__set__(loader, _watched(kind))  # Accelerate hides the real attribute.
        passes: Passes = vars(loader)[_ATTRIBUTE]
        return passes

    @property
    def resumed_at(self) -> int | None:
        """The number of batches after which the next pass goes on, if it is one that was restored."""
        return None if self._resumed is None else self._resumed.taken

    def position(self, loader: Any, is_over: bool) -> dict[str, Any]:
        if self._resumed and self._resumed.is_exact and self._resumed.saved and not is_over:
            return self._resumed.saved
        base, is_over = loader.base_dataloader, is_over or self.is_over or self._resumed is not None
        early = max(self.taken - _DISCARDED, 0)
        return {
            "taken": 0 if is_over else self.taken,
            "layout": _layout(loader),
            "iteration": max(loader.iteration, self._iteration + bool(self._start)) if is_over else self._iteration,
            "generators": states_of(Samplers(base).generators),
            "start": None if is_over else self._start,
            "is_early": self._is_early,
            "before_last": None if is_over else self._before_last,
            "own": self._own_states[0] if early and not is_over and len(self._own_states) > _DISCARDED else None,
            "tracked": loaders.position(base, is_over, early) if self._is_tracked else None,
        }

    def prepare(self, loader: Any, saved: dict[str, Any], context: LoadContext) -> Restore:
        """What restores a position. If it cannot be exact, it sets only the epoch, and leaves out `go_on_after`."""
        base = loader.base_dataloader
        restore_base = loaders.exact_restore(base, saved["tracked"], context) if self._is_tracked else None
        is_alike = context.same_ranks and saved["layout"] == _layout(loader)
        is_exact = is_alike and (restore_base is not None if self._is_tracked else saved["tracked"] is None)

        def restore() -> None:
            if is_exact and restore_base:
                restore_base()
            loader.iteration, self._iteration, self._start = saved["iteration"], saved["iteration"], []
            self.taken, self.is_over, self._is_early, self.is_asked_for = 0, True, False, False
            self._resumed = _Resumed(saved["taken"], saved, True) if is_exact and saved["taken"] else None
            # Accelerate's skip_first_batches draws the pass's order again, from the generators as they then are.
            states = saved["start"][len(GLOBAL_GENERATORS) :] if saved["taken"] else saved["generators"]
            if len(states) == len(generators := Samplers(base).generators):
                set_states(generators, states)
            if loader.use_stateful_dataloader and (saved["iteration"] or saved["taken"]):
                skip_restored_pass(base)

        return restore

    def go_on_after(self, batches: int, saved: dict[str, Any] | None) -> None:
        self._resumed = _Resumed(batches, saved, False)

    def keeps_order(self, loader: Any, saved: dict[str, Any] | None) -> bool:
        """Whether `go_on_after` would give the saved pass's samples in its order."""
        return (
            self._is_tracked and saved is not None and loaders.has_same_order(loader.base_dataloader, saved["tracked"])
        )

    def forget_restored(self, loader: Any) -> None:
        if self._resumed is not None and self._is_tracked:
            track(loader.base_dataloader).restore(None)
        self._resumed = None

    def iterate(self, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        """Make one pass, from the restored position if there is one. `batches` is Accelerate's unstarted generator."""
        if self._resumed and self._resumed.saved and self._resumed.saved["iteration"] != loader.iteration:
            self.forget_restored(loader)
        resumed, self._resumed = self._resumed, None
        self._is_early &= not self._start
        self._iteration, self._start = loader.iteration, states_of(self._generators(loader))
        if self._is_early and loader.num_workers and self._born:  # Its workers have had their indices since then.
            own = [_as_seeded(generator) for generator in Samplers(loader.base_dataloader).generators]
            self._start = [*self._born, *states_of(own)]
        self.taken, self.is_over = 0, False
        self._own_states.clear()
        if resumed is not None:
            with undoing_global_draws():
                self._catch_up(loader, batches, resumed)
        self.under_way += 1
        try:
            while (batch := self._take(loader, batches)) is not _END:
                yield batch
        finally:
            self.under_way -= 1

    def _take(self, loader: Any, batches: Iterator[Any]) -> Any:
        self._before_last = states_of(GLOBAL_GENERATORS)
        batch = next(batches, _END)
        self.taken += batch is not _END
        self.is_over = batch is _END or loader.end_of_dataloader
        if loader.use_stateful_dataloader and issubclass(type(loader), DataLoaderShard):
            self._own_states.append(loader.state_dict())
        return batch

    def _catch_up(self, loader: Any, batches: Iterator[Any], resumed: _Resumed) -> None:
        """Bring a new pass to the restored position, reading as few batches as the kind of loader allows."""
        base, (taken, saved, is_exact) = loader.base_dataloader, resumed
        loader.set_epoch(loader.iteration)
        if saved and saved["start"] and len(saved["start"]) == len(generators := self._generators(loader)):
            set_states(generators, start := saved["start"])
            self._start, self._is_early = start, saved["is_early"]
        if self._is_tracked and is_exact and taken == 1 and not base.num_workers:
            track(base).restore(None)  # Beginning the pass draws numbers too, before its first two batches.
        elif self._is_tracked:
            self.taken = max(taken - _DISCARDED, 0)
            if is_exact and saved:
                set_states(Samplers(base).generators, saved["generators"])
            else:
                go_on_after(base, self.taken, saved and saved["tracked"])
                loader.set_epoch(loader.iteration)
            track(base).accept_epochs()
        elif is_exact and saved and saved["own"] is not None:
            self.taken = taken - _DISCARDED
            loader.load_state_dict(saved["own"])
            self._own_states.append(saved["own"])
        seeder = base.generator
        if self._is_early and not base.num_workers:  # The seed for workers was not drawn at this point then.
            base.generator = torch.Generator()
        while self.taken < taken and not self.is_over:
            if is_exact and saved and self.taken == taken - 1 and (self.taken or not base.num_workers):
                set_states(GLOBAL_GENERATORS, saved["before_last"])
            self._take(loader, batches)
        base.generator = seeder

    @staticmethod
    def _generators(loader: Any) -> list[Any]:
        return [*GLOBAL_GENERATORS, *Samplers(loader.base_dataloader).generators]


_END = object()


def _as_seeded(generator: Any) -> Any:
    is_torchs = isinstance(generator, torch.Generator)
    return torch.Generator(generator.device).manual_seed(generator.initial_seed()) if is_torchs else generator


def batch_size_of(loader: Any) -> int | None:
    """The samples in one batch of all ranks, if the batches have a fixed size."""
    try:
        return int(loader.total_batch_size)
    except (AttributeError, TypeError):
        return None


def _layout(loader: Any) -> tuple[object, ...]:
    return batch_size_of(loader), loader.use_stateful_dataloader and loader.num_workers


@functools.cache
def _watched(base: Any) -> type:
    class Watched(base):
        def __iter__(self) -> Iterator[Any]:
            passes: Passes = vars(self)[_ATTRIBUTE]
            passes.is_asked_for = True
            return passes.iterate(self, super().__iter__())

        def __reduce__(self) -> Any:
            kept = {name: item for name, item in vars(self).items() if name != _ATTRIBUTE}
            return object.__new__, (base,), kept

    Watched.__name__, Watched.__qualname__ = base.__name__, base.__qualname__
    return Watched
