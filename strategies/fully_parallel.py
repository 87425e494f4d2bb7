"""Wrappers that make any strategy fully parallel: every rank writes, or reads, an even share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch.distributed as dist

from ckpt.core.box import Box
from ckpt.core.errors import CheckpointError
from ckpt.core.manifest import StoredFile, TensorEntry
from ckpt.core.shard import ShardedTensor
from ckpt.distributed.context import DEFAULT_TIMEOUT, Timeout, context_for
from ckpt.distributed.coordinator import Coordinator
from ckpt.distributed.plan_cache import PlanCache
from ckpt.distributed.transport.host import host_name
from ckpt.planning.balance import ShardDistribution, WriterShare, plan_writers
from ckpt.planning.exchange import Exchange, Topology
from ckpt.planning.load import ON_DEVICE, LoadPlan, plan_load
from ckpt.planning.metadata import PackedMetadata, RankMetadata
from ckpt.strategies.base import (
    Destination,
    LoadShardedStrategy,
    SaveShardedStrategy,
    ShardedStateDict,
    describe_shards,
    load_with,
    map_shards,
    shards_in,
)
from ckpt.strategies.checkpoint import Checkpoint, ShardReader
from ckpt.strategies.parallel_read import ParallelRead, round_bytes


class _Distributing:
    """What the two wrappers share: a group to spread the work over, and the plan for it."""

    def __init__(self, group: dist.ProcessGroup | None, do_cache_distribution: bool, timeout: Timeout) -> None:
        self.parallelization_group = group
        self.do_cache_distribution = do_cache_distribution
        self.cached_distribution: ShardDistribution | None = None
        """The whole group's plan. It grows with the group, so ranks receive it only with `do_cache_distribution`."""
        self._timeout = timeout
        self._cache = PlanCache()

    @contextlib.contextmanager
    def _within_group(self, ranks: Coordinator) -> Iterator[Coordinator]:
        if self.parallelization_group is None or self.parallelization_group is ranks.context.group:
            yield ranks
        else:
            ranks.barrier("entering the group")  # Either all ranks start the group's call, or none does.
            with context_for(self.parallelization_group).ranks(ranks.call, ranks.timeout) as members:
                yield members


class FullyParallelSaveStrategyWrapper(_Distributing, SaveShardedStrategy):
    """A save strategy that spreads the writing of replicated shards evenly over the ranks that hold them.

    It chooses one writer for each shard whose main replica is in the group, and sends no tensor data. The wrapped
    strategy sees `replica_id` 0 on the chosen rank and 1 on the others. The caller's shards are not changed.

    Args:
        strategy: The save strategy that writes the shards.
        parallelization_group: The ranks to spread the work over. By default they are all that take part in the call.
        do_cache_distribution: Keep the plan in this wrapper, and show it as `cached_distribution`. Its
            `main_rank_for_shard` maps each shard id, `(key, offset, shape)`, to a rank in the group, and its
            `shards_in_this_group` is the set of ids. A plan is reused only while no rank's shards change.
        timeout: How long a rank waits for the others in a direct call of `save`, in seconds or as a timedelta.

    Attributes:
        fixed_names: That of the wrapped strategy.

    Raises:
        CheckpointError: If `strategy` is one of Megatron's, whose save would ignore this wrapper.
    """

    def __init__(
        self,
        strategy: SaveShardedStrategy,
        parallelization_group: dist.ProcessGroup | None = None,
        do_cache_distribution: bool = False,
        *,
        timeout: Timeout = DEFAULT_TIMEOUT,
    ) -> None:
        if any(base.__module__.startswith("megatron.") for base in type(strategy).__mro__):
            raise CheckpointError(
                "Megatron's save would ignore this wrapper. Pass it the strategy itself, or inside Megatron's own "
                "FullyParallelSaveStrategyWrapper."
            )
        _Distributing.__init__(self, parallelization_group, do_cache_distribution, timeout)
        SaveShardedStrategy.__init__(self, strategy.backend, strategy.version)
        self.base_strategy = strategy
        self.fixed_names = strategy.fixed_names

    def save(self, sharded_state_dict: ShardedStateDict, checkpoint_dir: Any) -> None:
        """Choose the writers, and call the wrapped strategy's `save` with the same arguments. Every rank calls it."""
        with context_for().ranks(f"save to {checkpoint_dir}", self._timeout) as ranks:
            elected = iter(self._distribute(shards_in(sharded_state_dict), ranks))
            ranks.barrier("distributing")
            self.base_strategy.save(map_shards(lambda _: next(elected), sharded_state_dict), checkpoint_dir)

    def elect(self, shards: Sequence[ShardedTensor], ranks: Coordinator) -> Sequence[ShardedTensor]:
        """Choose one writer for each shard, and pass the result through the wrapped strategy's `elect`."""
        return self.base_strategy.elect(self._distribute(shards, ranks), ranks)

    def folders(self, tensors: Mapping[str, TensorEntry]) -> Sequence[str]:
        """Return the wrapped strategy's `folders`."""
        return self.base_strategy.folders(tensors)

    def write(self, shards: Sequence[ShardedTensor], destination: Destination) -> list[StoredFile]:
        """Call the wrapped strategy's `write`, and return its files."""
        return self.base_strategy.write(shards, destination)

    def is_like_the_default(self) -> bool:
        """Whether a save may skip this wrapper: its own plan chooses the same writers, and no caller sees them."""
        traits = [(own.backend, own.version, own.fixed_names) for own in (self, self.base_strategy)]
        is_stock = type(self) is FullyParallelSaveStrategyWrapper and traits[0] == traits[1]
        return is_stock and self.parallelization_group is None and not self.do_cache_distribution

    def _distribute(self, shards: Sequence[ShardedTensor], ranks: Coordinator) -> list[ShardedTensor]:
        def plan(reports: list[PackedMetadata]) -> tuple[ShardDistribution | None, list[WriterShare]]:
            distribution, shares = plan_writers(reports)
            return distribution if self.do_cache_distribution else None, shares

        with self._within_group(ranks) as members:
            metadata = describe_shards(shards)
            cache = self._cache if self.do_cache_distribution else members.context.plans
            self.cached_distribution, share = cache.get(members, "distributing", metadata, metadata.packed, plan)
        unclaimed: dict[Box, set[str]] = {}
        for keys, box in share:
            unclaimed.setdefault(box, set()).update(keys)
        elected = []
        for shard in shards:
            mine = unclaimed.get(shard.box, set())
            elected.append(shard.with_data(shard.data, 0 if shard.key in mine else 1))
            mine.discard(shard.key)  # A rank may hold one shard twice.
        return elected


class FullyParallelLoadStrategyWrapper(_Distributing, LoadShardedStrategy):
    """A load strategy in which one rank reads what several ranks need, and passes it on to the others.

    The wrapped strategy sees only what this rank reads. It may be called several times, equally often on all ranks.

    Args:
        strategy: The load strategy that reads the shards.
        parallelization_group: The ranks to spread the work over. By default they are all that take part in the call.
        do_cache_distribution: Keep the plan in this wrapper, and show it as `cached_distribution`. Its
            `main_rank_for_shard` maps each shard id, `(key, offset, shape)`, to a rank in the group, and its
            `shards_in_this_group` is the set of ids. A plan is reused only while no rank's shards change.
        exchange_algo: With "buckets", each piece is sent only to the hosts that need it. With "broadcast", each
            shard that several ranks need is broadcast to the whole group.
        timeout: How long a rank waits for the others in a direct call of `load`, in seconds or as a timedelta.
    """

    _keeps_its_group = False

    def __init__(
        self,
        strategy: LoadShardedStrategy,
        parallelization_group: dist.ProcessGroup | None = None,
        do_cache_distribution: bool = False,
        exchange_algo: Literal["buckets", "broadcast"] = "buckets",
        *,
        timeout: Timeout = DEFAULT_TIMEOUT,
    ) -> None:
        if exchange_algo not in ("buckets", "broadcast"):
            raise CheckpointError(f"exchange_algo must be 'buckets' or 'broadcast', not {exchange_algo!r}.")
        super().__init__(parallelization_group, do_cache_distribution, timeout)
        self.base_strategy, self.exchange_algo = strategy, exchange_algo

    def load(self, sharded_state_dict: ShardedStateDict, checkpoint_dir: Any) -> Any:
        """Read this rank's share, and exchange the rest with the other ranks. Every rank calls it.

        Returns:
            The nesting of `sharded_state_dict`, with a loaded tensor in the place of each shard.
        """
        with context_for().ranks(f"load from {checkpoint_dir}", self._timeout) as ranks:
            return load_with(self.reader(checkpoint_dir, ranks), sharded_state_dict)

    def load_tensors_metadata(self, checkpoint_dir: Any) -> Mapping[str, ShardedTensor]:
        """Return the wrapped strategy's list of the stored tensors."""
        return self.base_strategy.load_tensors_metadata(checkpoint_dir)

    def check_backend_compatibility(self, loaded_backend: str) -> None:
        """Raise if the wrapped strategy cannot read what that backend wrote."""
        self.base_strategy.check_backend_compatibility(loaded_backend)

    def check_version_compatibility(self, loaded_version: int) -> None:
        """Raise if the wrapped strategy cannot read that version of its backend."""
        self.base_strategy.check_version_compatibility(loaded_version)

    def reader(self, checkpoint_dir: Any, ranks: Coordinator, opened: Checkpoint | None = None) -> ShardReader:
        return _ParallelReader(self, self.base_strategy.reader(checkpoint_dir, ranks, opened), ranks)

    def _plan_read(
        self, shards: Sequence[ShardedTensor], source: ShardReader, ranks: Coordinator
    ) -> Callable[[], None]:
        broadcast = self.exchange_algo == "broadcast"
        # Tied tensors may be wanted in two dtypes. A plan has one for each key, so the other is read apart.
        dtypes = {shard.key: shard.dtype for shard in shards}
        odd = [shard for shard in shards if shard.dtype != dtypes[shard.key]]
        usual = [shard for shard in shards if shard.dtype == dtypes[shard.key]]
        metadata = _describe_wanted(usual)

        def decide(
            reports: list[tuple[PackedMetadata, str | None]],
        ) -> tuple[tuple[ShardDistribution | None, Exchange], list[LoadPlan]]:
            described, hosts = zip(*reports, strict=True)
            topology = Topology(hosts if all(hosts) else None, round_bytes(source), isinstance(source, Checkpoint))
            distribution, plans, exchange = plan_load(
                described, source.blocks, broadcast=broadcast, readers_of=source.readers, topology=topology
            )
            return (distribution if self.do_cache_distribution else None, exchange), plans

        def plan(members: Coordinator, host: str | None) -> tuple[Exchange, LoadPlan]:
            # A load is seldom repeated, so its plan would only push those of the saves out of the group's cache.
            cache = self._cache if self.do_cache_distribution else PlanCache()
            description = metadata, source.fingerprint(), broadcast, host
            (self.cached_distribution, exchange), own = cache.get(
                members, "distributing", description, lambda: (metadata.packed(), host), decide
            )
            return exchange, own

        def read() -> None:
            if odd:
                source.read(odd)
            with self._within_group(ranks) as members:
                reading = ParallelRead(usual, source, members, broadcast, self._keeps_its_group)
                if not reading.run(*planned):
                    reading.run(*plan(members, None))

        with self._within_group(ranks) as members:
            planned = plan(members, host_name())
        return read


def _describe_wanted(shards: Sequence[ShardedTensor]) -> RankMetadata:
    on_device = {shard.key for shard in shards if shard.data is not None and not shard.data.is_cpu}
    if not on_device:
        return describe_shards(shards)
    kinds = (
        describe_shards((shard for shard in shards if shard.key in on_device), ON_DEVICE),
        describe_shards(shard for shard in shards if shard.key not in on_device),
    )
    return RankMetadata.of({key: of.layouts[i] for of in kinds for key, i in zip(of.keys, of.layout_of, strict=True)})


class RepeatedLoadWrapper(FullyParallelLoadStrategyWrapper):
    """The load wrapper for a caller that reads in many parts. Its ranks stay connected until `ckpt.release`."""

    _keeps_its_group = True


@dataclass(frozen=True)
class _ParallelReader(ShardReader):
    wrapper: FullyParallelLoadStrategyWrapper
    source: ShardReader
    ranks: Coordinator

    def blocks(self, key: str) -> Sequence[Box] | None:
        return self.source.blocks(key)

    def plan_read(self, shards: Sequence[ShardedTensor]) -> Callable[[], None]:
        return self.wrapper._plan_read(shards, self.source, self.ranks)

    def read(self, shards: Sequence[ShardedTensor]) -> None:
        self.plan_read(shards)()
