"""A save: describe the state, agree on it, elect the writers, and commit, now or from a snapshot."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch.distributed as dist

from ckpt.core.context import DEFAULT_TIMEOUT, Call, PendingSave, Timeout, context_for, seconds
from ckpt.core.errors import CheckpointError
from ckpt.pipeline.event import Event
from ckpt.pipeline.frozen import frozen_keys
from ckpt.pipeline.garbage import collection_paused
from ckpt.pipeline.overlap import Overlap
from ckpt.pipeline.picks import agree_on_contents
from ckpt.state.objects import Objects
from ckpt.storage import Location, Storage, StorageOptions, open_storage
from ckpt.strategies import FullyParallelSaveStrategyWrapper, SaveShardedStrategy
from ckpt.strategies.backends import save_strategy
from ckpt.strategies.commit import commit
from ckpt.strategies.safetensors.baseline import Baseline
from ckpt.strategies.safetensors.reuse import ReusingSaveStrategy


@dataclass(frozen=True, slots=True)
class SaveOptions:
    backend: str = "safetensors"
    strategy: SaveShardedStrategy | None = None
    group: dist.ProcessGroup | None = None
    timeout: Timeout = DEFAULT_TIMEOUT
    check_replicas: bool = False
    storage_options: StorageOptions = field(default=None, repr=False)
    reuse_unchanged: bool = False
    baseline: Baseline | None = None
    """What to reuse from, in place of the group's last save."""


@dataclass(frozen=True, slots=True)
class Annotations:
    """What the manager adds to a checkpoint. Rank 0's are stored."""

    step: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    attachments: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class NodeLocal:
    """A path that is another folder on each node."""

    storage: Storage
    keepers: Sequence[int]
    """One rank of each node."""
    name: str
    """What all ranks call it."""


class Save:
    """Building one does the part that needs the live state. Then call `now` or `in_background`, once."""

    def __init__(
        self,
        state: object,
        path: Location | NodeLocal,
        options: SaveOptions,
        annotate: Callable[[], Annotations] = Annotations,
    ) -> None:
        self._started = time.perf_counter()
        ranks = self._ranks = context_for(options.group).ranks("save")
        with collection_paused(), ranks.guard():
            ranks.timeout = seconds(options.timeout)
            ranks.context.wait()
            if not isinstance(path, NodeLocal):
                storage = open_storage(path, options.storage_options, ranks.timeout)
                path = NodeLocal(storage, (0,), storage.url)
            self._storage, self._keepers = path.storage, path.keepers
            self._reusing = _reusing(options, ranks) if options.reuse_unchanged else None
            self._strategy = FullyParallelSaveStrategyWrapper(self._reusing) if self._reusing else _strategy(options)
            ranks.call = f"save to {path.name}"
            annotations = annotate()
            self._step = annotations.step
            Objects(state).settle(ranks)
            self._contents = replace(
                agree_on_contents(state, ranks, self._strategy, options.strategy is None, options.check_replicas),
                step=annotations.step,
                metrics=annotations.metrics,
                attachments=annotations.attachments,
            )
            if self._reusing:
                self._reusing.frozen = frozen_keys(state, self._contents.shards)

    def now(self) -> Event:
        with collection_paused():
            return self._commit(None, lambda ranks: None)

    def in_background(
        self,
        tidy: Callable[[Call], object] = lambda ranks: None,
        then: Callable[[Event], object] = lambda event: None,
        overlap: Callable[[], Overlap] | None = None,
    ) -> PendingSave:
        """Take a snapshot and return. After the commit, every rank runs `tidy`, and once all have, `then`."""
        with collection_paused(), self._ranks.guard():
            later = None if overlap is None else overlap()
            copies = self._ranks.context.snapshot.capture(self._contents.shards, later.can_wait if later else None)
            if later is not None:
                later.guard(copies)
        stall = time.perf_counter() - self._started
        return self._ranks.context.in_background(self._ranks, lambda: then(self._commit(stall, tidy, later)))

    def _commit(self, stall: float | None, tidy: Callable[[Call], object], overlap: Overlap | None = None) -> Event:
        with self._ranks:
            if overlap is not None:
                overlap.finish(self._ranks.call)
            nbytes = commit(self._strategy, self._contents, self._storage, self._ranks, keepers=self._keepers)
            if self._reusing:
                self._reusing.baseline.advance(self._storage, self._reusing.written, self._ranks.rank)
            elapsed = time.perf_counter() - self._started
            tidy(self._ranks)
        event = Event("save", self._step, self._storage.url, nbytes, elapsed if stall is None else stall, elapsed)
        return event.logged(self._ranks.rank)


def check_can_reuse(options: SaveOptions) -> None:
    if options.backend != "safetensors" or options.strategy is not None:
        other = repr(options.backend) if options.strategy is None else "a strategy="
        raise CheckpointError(f"reuse_unchanged works with the safetensors backend, not with {other}. Drop one.")


def _reusing(options: SaveOptions, ranks: Call) -> ReusingSaveStrategy:
    check_can_reuse(options)
    of_group = ranks.context.plans["reuse"].derived.setdefault("baseline", Baseline())
    return ReusingSaveStrategy(options.baseline or of_group)


def _strategy(options: SaveOptions) -> SaveShardedStrategy:
    if options.strategy is None:
        return FullyParallelSaveStrategyWrapper(save_strategy(options.backend))
    if not isinstance(options.strategy, SaveShardedStrategy):
        raise CheckpointError(f"strategy must be a ckpt.strategies.SaveShardedStrategy, not {options.strategy!r}.")
    if options.backend not in ("safetensors", options.strategy.backend):
        raise CheckpointError(f"backend={options.backend!r} contradicts the strategy. Pass only one of the two.")
    return options.strategy
