"""A save: describe the state, agree on it, elect the writers, and commit, now or from a snapshot."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist

from ckpt.core.box import Box
from ckpt.core.context import DEFAULT_TIMEOUT, Call, PendingSave, Timeout, context_for, seconds
from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import Path
from ckpt.core.shard import ShardedTensor
from ckpt.core.values import Encoded, encode_value
from ckpt.pipeline.census import Roles, Verdict, describe, take_census
from ckpt.pipeline.event import Event
from ckpt.pipeline.garbage import collection_paused
from ckpt.pipeline.replicas import ReplicaCheck
from ckpt.state.flatten import FlatState, flatten
from ckpt.state.objects import Objects
from ckpt.storage import Location, Storage, StorageOptions, open_storage
from ckpt.strategies import FullyParallelSaveStrategyWrapper, SaveShardedStrategy
from ckpt.strategies.backends import save_strategy
from ckpt.strategies.commit import Contents, Outline, commit


@dataclass(frozen=True, slots=True)
class SaveOptions:
    backend: str = "safetensors"
    strategy: SaveShardedStrategy | None = None
    group: dist.ProcessGroup | None = None
    timeout: Timeout = DEFAULT_TIMEOUT
    check_replicas: bool = False
    storage_options: StorageOptions = field(default=None, repr=False)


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
            self._strategy = _strategy(options)
            ranks.call = f"save to {path.name}"
            annotations = annotate()
            self._step = annotations.step
            Objects(state).settle(ranks)
            contents = _agree_on_contents(state, ranks, options.check_replicas)
            self._contents = replace(
                contents,
                shards=self._strategy.elect(contents.shards, ranks),
                step=annotations.step,
                metrics=annotations.metrics,
                attachments=annotations.attachments,
            )

    def now(self) -> Event:
        return self._commit(None, lambda ranks: None)

    def in_background(
        self, tidy: Callable[[Call], object] = lambda ranks: None, then: Callable[[Event], object] = lambda event: None
    ) -> PendingSave:
        """Take a snapshot and return. After the commit, every rank runs `tidy`, and once all have, `then`."""
        with collection_paused(), self._ranks.guard():
            self._contents = replace(self._contents, shards=self._ranks.context.snapshot.capture(self._contents.shards))
        stall = time.perf_counter() - self._started
        return self._ranks.context.in_background(self._ranks, lambda: then(self._commit(stall, tidy)))

    def _commit(self, stall: float | None, tidy: Callable[[Call], object]) -> Event:
        with self._ranks:
            nbytes = commit(self._strategy, self._contents, self._storage, self._ranks, keepers=self._keepers)
            elapsed = time.perf_counter() - self._started
            tidy(self._ranks)
        event = Event("save", self._step, self._storage.url, nbytes, elapsed if stall is None else stall, elapsed)
        return event.logged(self._ranks.rank)


def _strategy(options: SaveOptions) -> SaveShardedStrategy:
    if options.strategy is None:
        return FullyParallelSaveStrategyWrapper(save_strategy(options.backend))
    if not isinstance(options.strategy, SaveShardedStrategy):
        raise CheckpointError(f"strategy must be a ckpt.strategies.SaveShardedStrategy, not {options.strategy!r}.")
    if options.backend not in ("safetensors", options.strategy.backend):
        raise CheckpointError(f"backend={options.backend!r} contradicts the strategy. Pass only one of the two.")
    return options.strategy


def _census(state: object, ranks: Call) -> tuple[FlatState, list[Verdict], Roles, Outline | None]:
    itemized: frozenset[Path] = frozenset()
    while True:
        flat = flatten(state, itemized)
        description = describe(flat)
        cache = ranks.context.plans[f"census {len(itemized)}"]
        census, (roles, outline) = cache.get(ranks, "planning", description, description.report, take_census)
        if census.itemize <= itemized and census.itemize:
            raise CheckpointError(f"The ranks hold different kinds of thing at {min(census.itemize, key=repr)}.")
        if not census.itemize:
            return flat, census.verdicts, roles, outline
        itemized |= census.itemize


def _agree_on_contents(state: object, ranks: Call, whole_replicas: bool) -> Contents:
    """This rank's shards, with one main replica each over all ranks, and the values that it writes."""
    flat, verdicts, roles, outline = _census(state, ranks)
    number_of = {key: number for number, verdict in enumerate(verdicts) for key in verdict.keys}
    check = ReplicaCheck(whole_replicas)
    shards: list[ShardedTensor] = []
    values: dict[str, Encoded] = {}
    for key in flat.paths:
        number = number_of[key]
        if verdicts[number].stored_as == "value":
            (role,) = roles[number].values()
            if role.cohort is not None:
                check.add_value(role.cohort, key, flat.values[key])
            if role.main:
                values[key] = flat.values[key]
        elif verdicts[number].stored_as == "tensor":
            local = flat.tensors.get(key)
            held = flat.shards[key] if local is None else local.shards(key)
            if local is not None and 0 in local.shape:
                held = [ShardedTensor(key, None, local.dtype, local.shape, Box.whole(local.shape))]
            seen = set()
            for shard in held:
                if 0 in shard.box.shape:
                    shard.init_data()
                    shards.append(shard)
                elif len(held) == 1 or shard.box not in seen:
                    seen.add(shard.box)
                    main, cohort, parts = roles[number][shard.box]
                    shard.replica_id = 0 if main else 1
                    if cohort is not None:
                        check.add_tensor(cohort, key, shard.box, shard.view(), local is not None and local.is_small)
                    shards += [shard] if parts == 1 else [shard.narrow(box) for box in shard.box.split(parts)]

    differing = check.differing(ranks)
    own_values = dict(flat.own_values)
    for verdict in verdicts:
        if differing or verdict.stored_as == "own":
            for key in verdict.keys:
                is_own = verdict.stored_as == "own" or key in differing or verdict.tied_to in differing
                if is_own and key in flat.paths and key not in own_values:
                    own_values[key] = flat.values.get(key) or encode_value(_whole_tensor(flat, key), key)
    if differing:
        shards = [shard for shard in shards if shard.key not in differing]
        values = {key: value for key, value in values.items() if key not in differing}
    return Contents(shards, values, own_values, outline or Outline())


def _whole_tensor(flat: FlatState, key: str) -> torch.Tensor:
    local = flat.tensors[key]
    return local.pieces[0][1] if local.pieces else torch.empty(local.shape, dtype=local.dtype, device="cpu")
