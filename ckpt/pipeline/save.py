"""A save from end to end: describe, plan, stage, write, commit."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch.distributed as dist

from ckpt.core.compat.runtime import devices_in_use
from ckpt.core.devices import wait_for_transfers
from ckpt.core.dtypes import ITEMSIZE
from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Path
from ckpt.core.memory import aligned
from ckpt.core.shard import is_main_replica
from ckpt.distributed.background import BackgroundTask
from ckpt.distributed.context import DEFAULT_TIMEOUT, Context, Timeout, context_for
from ckpt.distributed.coordinator import Coordinator
from ckpt.distributed.plan_cache import PlanCache
from ckpt.distributed.stager import Stager
from ckpt.pipeline.event import Event
from ckpt.pipeline.gc_pause import gc_paused
from ckpt.pipeline.overlap import Overlap
from ckpt.pipeline.plan import agree_on_plan, contents_of
from ckpt.pipeline.pretrained import model_files
from ckpt.planning.save import own_plan, plan_save
from ckpt.state.flatten import flatten
from ckpt.state.live import LiveState
from ckpt.storage import Location, Storage, StorageOptions, open_storage
from ckpt.strategies.attempt import Attempt
from ckpt.strategies.base import SaveShardedStrategy
from ckpt.strategies.commit import Annotations, Commit, NewAttempt, agree_on_layout
from ckpt.strategies.fully_parallel import FullyParallelSaveStrategyWrapper
from ckpt.strategies.registry import save_strategy
from ckpt.strategies.safetensors.baseline import Baseline
from ckpt.strategies.safetensors.reuse import ReusingSaveStrategy

_last_saves: WeakKeyDictionary[PlanCache, Baseline] = WeakKeyDictionary()
"""What `reuse_unchanged` takes from in a save outside a run. Like a group's plans, it lasts until `release`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SaveOptions:
    """The keywords of `ckpt.save`."""

    backend: str = "safetensors"
    strategy: SaveShardedStrategy | None = None
    group: dist.ProcessGroup | None = None
    timeout: Timeout = DEFAULT_TIMEOUT
    check_replicas: bool = False
    reuse_unchanged: bool = False
    storage_options: StorageOptions = field(default=None, repr=False)
    is_last: bool = False
    """Not a keyword: the job is about to stop, so replicas that differ are no reason to refuse this save."""
    may_share: bool = False
    """Not a keyword: rather than wait for a running save whose snapshot has the same values, write from that."""

    def check_reuse(self) -> None:
        if self.reuse_unchanged and (self.backend != "safetensors" or self.strategy is not None):
            other = repr(self.backend) if self.strategy is None else "a strategy="
            raise CheckpointError(f"reuse_unchanged works with the safetensors backend, not with {other}. Drop one.")


class SaveTarget(NamedTuple):
    """Where a save goes."""

    storage: Storage
    name: str
    """What all ranks call it. Their `storage` may be another folder on each node."""
    run: Storage | None = None
    """The folder of its run, if it has one. A run takes one save at a time."""
    node_leaders: Sequence[int] = (0,)
    new_attempt: NewAttempt = Attempt
    planned: Callable[[int, Coordinator], object] | None = None
    """Is told, on all ranks, how many bytes of tensors this rank is about to write."""


def save_state(
    state: object,
    where: Location | SaveTarget,
    options: SaveOptions,
    *,
    in_background: bool = False,
    annotate: Callable[[], Annotations] | None = None,
    baseline: Baseline | None = None,
    overlap: Callable[[], Overlap] | None = None,
    tidy: Callable[[], Any] = lambda: None,
    then: Callable[[Event, Any], object] = lambda event, tidied: None,
    tolerates: Callable[[CheckpointError], bool] | None = None,
) -> BackgroundTask | None:
    """Save on all ranks. In the background, this returns after the staging, with the task that does the rest.

    Args:
        annotate: Called once the earlier saves that this one must follow are done. Its failure fails all ranks.
        baseline: What `reuse_unchanged` takes from, in place of the group's last save.
        tidy: Rank 0 runs it once the save is committed everywhere. Then every rank runs `then` with its result.
        tolerates: Told of a failure in the background on every rank, and says whether the training goes on.
    """
    started, context = time.perf_counter(), context_for(options.group)
    may_share = in_background and options.may_share
    with context.turn() as turn:
        with context.preparing("save", options.timeout) as timeout:
            if not isinstance(where, SaveTarget):
                storage = open_storage(where, options.storage_options, timeout)
                where = SaveTarget(storage, storage.url)
            target, folder = where, (where.run or where.storage).identity()
            # A strategy may keep data on itself during a save, and so does the baseline that saves outside a run share.
            is_alone = (
                not in_background or options.strategy is not None or (options.reuse_unchanged and baseline is None)
            )
            context.wait(lambda pending: is_alone or pending.touches(folder) or pending.task.has_failed())
            strategy, balance = _choose_strategy(options)
            annotations = annotate() if annotate else Annotations(attachments=_files_of(state, context.rank))
        ranks = context.ranks(f"save to {target.name}", timeout)

        with gc_paused(), ranks.guard(), LiveState(state, ranks) as live:
            # 1. Describe: the state becomes keys, boxes on its own memory, and encoded values.
            flat = flatten(live)
            if devices_in_use():
                wait_for_transfers(flat.memory())
            idle_stager = partial(context.idle_stager, lambda used: used.may_have_staged(flat.memory))
            stager = idle_stager() if in_background and not may_share else None

            # 2. Plan: one pass over all ranks' descriptions says who writes what, unless the cache already does.
            flat, plan, differing = agree_on_plan(
                live, flat, ranks, balance=balance, check_replicas=options.check_replicas, is_last=options.is_last
            )
            contents = contents_of(flat, plan, differing, annotations)
            if getattr(strategy.elect, "__func__", None) is not SaveShardedStrategy.elect:  # It has the last word.
                shards = strategy.elect(contents.shards, ranks)
                layout = agree_on_layout(shards, contents.layout.outline if contents.layout else None, ranks)
                contents = replace(contents, shards=shards, layout=layout)
            if target.planned is not None:
                target.planned(sum(s.nbytes for s in contents.shards if is_main_replica(s.replica_id)), ranks)
            reused = (
                (baseline or _last_saves.setdefault(context.plans, Baseline())) if options.reuse_unchanged else None
            )
            if reused is not None:
                strategy = ReusingSaveStrategy(reused, live.frozen_keys(contents.shards))

            # 3. Stage: a background save copies this rank's share, so that training may change the state.
            shared = context.running_save(lambda used: used.holds(contents.shards)) if may_share else None
            stager = shared.stager if shared else idle_stager() if may_share else stager
            guard = overlap() if overlap and not shared else None
            if shared is not None:
                contents = replace(contents, shards=shared.stager.as_staged(contents.shards), is_snapshot=True)
            elif stager is not None:
                shards, unfinished = stager.stage(contents.shards, guard.can_wait if guard else None)
                contents = replace(contents, shards=shards, is_snapshot=True)
                if guard is not None:
                    guard.watch(unfinished)
        stall = time.perf_counter() - started

        def write_and_commit() -> None:
            with ranks:
                if shared is not None and (failure := shared.task.outcome()):  # This one may refer to that one.
                    raise CheckpointError(f"The save before it failed: {failure}")
                if guard is not None:
                    guard.finish(ranks.call)
                with Commit(
                    strategy, contents, target.storage, ranks, target.node_leaders, target.new_attempt
                ) as commit:
                    # 4. Write: each rank makes its own files durable.
                    receipt = commit.write()
                    turn.check()
                    # 5. Commit: if all receipts match the plan, the manifest is written.
                    nbytes = commit.seal(receipt)
                tidied = ranks.finish("committing", None, lambda _: tidy())
            if reused is not None:
                reused.advance(target.storage, receipt.files, ranks.rank)
            seconds = time.perf_counter() - started
            event = Event("save", annotations.step, target.storage.url, nbytes, stall if stager else seconds, seconds)
            then(event.logged(ranks.rank), tidied)

        def try_to_commit() -> None:
            ranks.allow_late_ranks()
            try:
                write_and_commit()
            except CheckpointError as error:
                if not (tolerates and tolerates(error)):
                    raise

        if stager is not None:
            work = try_to_commit if tolerates else write_and_commit
            return context.in_background(ranks, folder, target.run is not None, stager, work)
        with gc_paused():
            write_and_commit()
        return None


def reserve_snapshot(state: object, context: Context, timeout: float) -> Stager | None:
    """Plan a save on all ranks, only to begin setting up the buffer for this rank's share. Returns its stager."""
    itemized: frozenset[Path] = frozenset()
    with (
        gc_paused(),
        context.ranks("planning of the snapshot", timeout) as ranks,
        LiveState(state, ranks, is_trial=True) as live,
    ):
        while True:
            description = (flat := flatten(live, itemized)).describe()
            answer = ranks.scatter("planning", description.packed(), lambda reports: plan_save(reports, True))
            if (plan := own_plan(description, *answer)).itemize <= itemized:
                break
            itemized |= plan.itemize
    if (stager := context.spare_stager(lambda used: used.may_have_staged(flat.memory))) is not None:
        mine = (item for item in plan.items if item.replica_id == 0)
        stager.reserve(sum(aligned(item.box.numel * ITEMSIZE[item.dtype]) for item in mine), flat.memory())
    return stager


def _files_of(state: object, rank: int) -> dict[str, bytes]:
    if rank != 0:
        return {}
    return model_files(state.get("model"), is_whole_state=False) if isinstance(state, dict) else model_files(state)


def _choose_strategy(options: SaveOptions) -> tuple[SaveShardedStrategy, bool]:
    """The strategy that writes, and whether the plan is to spread the writing of replicas for it."""
    options.check_reuse()
    if (strategy := options.strategy) is None:
        return save_strategy(options.backend), True
    if not isinstance(strategy, SaveShardedStrategy):
        raise CheckpointError(f"strategy must be a ckpt.strategies.SaveShardedStrategy, not {strategy!r}.")
    if options.backend not in ("safetensors", strategy.backend):
        raise CheckpointError(f"backend={options.backend!r} contradicts the strategy. Pass only one of the two.")
    if isinstance(strategy, FullyParallelSaveStrategyWrapper) and strategy.is_like_the_default():
        return strategy.base_strategy, True
    return strategy, False
